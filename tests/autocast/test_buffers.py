"""What runs unwrapped runs wrapped, and a 16-bit cache stays one."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import mpjax
from tests.autocast.checks import W, X, error, strict

BF16 = jnp.bfloat16
WRITES = {
    "slice": lambda cache, k, i: lax.dynamic_update_slice(cache, k, (i, 0)),
    "index": lambda cache, k, i: cache.at[i].set(k[0]),
    "mask": lambda cache, k, i: jnp.where(jnp.arange(8)[:, None] == i, k, cache),
    "window": lambda cache, k, i: jnp.concatenate([cache[1:], k]),
    "branch": lambda cache, k, i: lax.cond(i < 3, lambda: cache.at[i].set(k[0]), lambda: cache),
}


class Decoder(nnx.Module):
    def __init__(self, write, dtype):
        self.key, self.write = nnx.Linear(32, 32, dtype=dtype, rngs=nnx.Rngs(0)), write

    def init_cache(self):
        return {"keys": jnp.zeros((8, 32), BF16), "encoded": jnp.ones((8, 32), BF16)}

    def __call__(self, x, cache, i):
        k = self.key(x)
        k = k if self.key.dtype else k.astype(cache["keys"].dtype)
        cache = {**cache, "keys": self.write(cache["keys"], k, i)}
        return (cache["keys"] @ x[0]).astype(k.dtype), cache


@pytest.mark.parametrize(("policy", "dtype"), [("bf16/f32", BF16), ("bf16/bf16", None)])
@pytest.mark.parametrize("write", WRITES)
def test_a_decoding_loop(write, policy, dtype):
    @nnx.jit
    def decode(model):
        def step(i, carry):
            logits, cache = model(X[:1].astype(BF16), carry[1], i)
            return carry[0].at[i].set(logits), cache

        return lax.fori_loop(0, 4, step, (jnp.zeros((4, 8), BF16), model.init_cache()))

    plain = Decoder(WRITES[write], dtype)
    assert error(decode(mpjax.wrap(plain, policy)), decode(plain)) < 0.02


def test_the_other_results_and_arguments_of_a_step_stay_wide():
    def step(x, cache):
        return (x * 300 + 1) - x * 300, cache.at[0].set((x @ W).astype(BF16)[0])

    result, cache = mpjax.autocast(step, "bf16/f32")(*[jnp.ones((2, 32), BF16)] * 2)
    assert (result.dtype, cache.dtype, result[0, 0]) == (jnp.float32, BF16, 1)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x,
        lambda x: jnp.where(x > 0, x, 0.1 * x),
        lambda x: jnp.concatenate([x, x @ W]),  # Unwrapped, f32 weights promote it.
        lambda x: jnp.where(x > 0, (x @ W).astype(BF16), 0),
    ],
)
def test_arithmetic_on_a_16_bit_argument_is_no_buffer(fn):
    assert jax.eval_shape(mpjax.autocast(fn, "bf16/f32"), X.astype(BF16)).dtype == jnp.float32


def test_linen_initialises_around_a_fixed_dtype():
    class Step(nn.Module):
        @nn.compact
        def __call__(self, x, cache):
            return lax.dynamic_update_slice(cache, nn.Dense(32, dtype=BF16)(x), (0, 0))

    args = jax.random.key(0), X[:1], jnp.zeros((8, 32), BF16)
    ours, plain = (
        jax.jit(m.init_with_output)(*args) for m in (mpjax.wrap(Step(), "bf16/f32"), Step())
    )
    assert ours[0].dtype == BF16
    assert error(ours, plain) < 1e-2


def test_a_result_whose_class_reads_its_children():
    @jax.tree_util.register_pytree_node_class
    class State:
        def __init__(self, layers):
            self.layers = list(layers)

        def tree_flatten(self):
            return (self.layers,), None

        @classmethod
        def tree_unflatten(cls, _, children):
            return cls(*children)

    class Step(nnx.Module):
        def __call__(self, state):
            return State([*state.layers, 2 * state.layers[0]])

    assert mpjax.wrap(Step(), "bf16/f32")(State([jnp.ones(2)])).layers[1][0] == 2


UPDATES = {
    "sum": lambda total, y: total + y.sum(0),
    "average": lambda mean, y: 0.99 * mean + 0.01 * y.mean(0),
    "step": lambda mean, y: mean - 0.01 * (mean - y.mean(0)),
    "phase": lambda phase, y: (phase + y[0] / 1024) % 1,
    "branch": lambda total, y: lax.cond(y.sum() > 0, lambda: total + y[0], lambda: total),
    "stacked": lambda total, y: jnp.concatenate([total[None], y]).sum(0),
    "maximum": lambda peak, y: jnp.maximum(peak, y[0] + 0.001),
    "loop": lambda total, y: lax.scan(lambda total, row: (total + row, None), total, y)[0],
}


@pytest.mark.parametrize("dtype", [jnp.float32, BF16])
@pytest.mark.parametrize("update", UPDATES)
def test_running_statistics_do_not_stall(update, dtype):
    def layer(w, state, x):
        y = x.astype(jnp.float32) @ w
        return y, UPDATES[update](state.astype(jnp.float32), y)

    def train(call):
        args = jnp.eye(32, dtype=BF16), jnp.zeros(32, dtype), jnp.full((2, 32), 3, BF16)
        y, first = call(*args)
        return y, lax.fori_loop(0, 600, lambda _, state: call(args[0], state, args[2])[1], first)

    run = jax.jit(train, static_argnums=0, compiler_options={"xla_allow_excess_precision": False})
    y, state = run(mpjax.autocast(layer, "f32/bf16"))
    assert y.dtype == BF16 and error(state, run(layer)[1]) < 1e-5


def test_stacked_averages_that_the_layers_read_stay_wide():
    def layer(x, mean):
        return (x - mean) @ W, 0.99 * mean + 0.01 * x.mean(0)

    stack = mpjax.autocast(lambda x, means: lax.scan(layer, x, means), "bf16/bf16")
    y, means = jax.eval_shape(stack, X.astype(BF16), jnp.zeros((2, 32)))
    assert (y.dtype, means.dtype) == (BF16, jnp.float32)


def test_a_running_product_does_not_stall():
    layer = mpjax.autocast(lambda x, wealth: (x @ W, wealth * (1 + x[0] / 1024)), "bf16/bf16")
    y, wealth = layer(jnp.ones((2, 32), BF16), jnp.ones(32))
    assert y.dtype == BF16 and wealth.dtype == jnp.float32 and (wealth == 1 + 1 / 1024).all()


STEPS = {
    "decay": lambda s: s * 0.999,
    "residual": lambda s: s + (2 - s) @ (jnp.eye(32) / 1000),
    "rotation": lambda s: jnp.dot(s, jnp.eye(32) * 0.999, precision="highest"),
    "spectral": lambda s: jnp.fft.irfft(jnp.fft.rfft(s) * 0.999),
    "counter": lambda s: (s.astype(int) + 1).astype(s.dtype),
    "loop": lambda s: lax.fori_loop(0, 2, lambda _, s: s - jnp.sin(s) / 2000, s),
}


@pytest.mark.parametrize("step", STEPS)
def test_wide_state_does_not_stall(step):
    def run(step):
        return strict(lambda s: lax.fori_loop(0, 500, lambda _, s: step(s), s))(
            np.ones((4, 32), "f")
        )

    assert error(run(mpjax.autocast(STEPS[step], "bf16/bf16")), run(STEPS[step])) < 5e-3


@pytest.mark.parametrize(
    ("policy", "given", "returned"),
    [("bf16/f32", "f8", "f8"), ("f64/f16", "f4", "f4"), ("f64/f64", "f4", "f8")],
)
def test_state_is_as_wide_as_it_came(policy, given, returned):
    with jax.enable_x64():
        step = mpjax.autocast(STEPS["decay"], policy)
        assert jax.eval_shape(step, np.ones(4, given)).dtype == returned


@pytest.mark.parametrize(
    "fn",
    [
        lambda u, wide: wide @ W[:, :8],
        lambda u, wide: jnp.where(wide > 0, u + 1, 0),
        lambda u, wide: jnp.take_along_axis(2 * u, wide.astype(int), 1),
        lambda u, wide: (u + wide).astype(BF16),
    ],
    ids=["another shape", "a mask", "an index", "the author's cast"],
)
def test_what_is_no_wide_state_has_the_output_dtype(fn):
    assert jax.eval_shape(mpjax.autocast(fn, "bf16/bf16"), X.astype(BF16), X).dtype == BF16


def test_a_third_part_rounds_layers_and_a_models_trunk_but_no_carry():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, *carry):
            y = nn.Dense(32)(x)
            return (y, carry[0] + y) if carry else x + y

    def dtypes(fn, *args):
        return [x.dtype.name for x in jax.tree.leaves(jax.eval_shape(fn, *args))]

    policy = "bf16/f32/bf16"
    model = mpjax.wrap(Block(), policy)
    variables = jax.eval_shape(model.init, jax.random.key(0), X)
    assert dtypes(model.apply, variables, X) == ["bfloat16"]
    assert dtypes(model.apply, variables, X, X) == ["bfloat16", "float32"]
    assert dtypes(mpjax.autocast(lambda x: jnp.tanh(x @ W), policy), X) == ["bfloat16"]
    assert dtypes(mpjax.autocast(STEPS["residual"], policy), X) == ["float32"]


def test_wide_state_beside_a_buffer_is_not_weakly_typed():
    def step(total, cache):
        return total + 1, cache.at[0].set((X @ W)[0].astype(BF16))

    total, _ = mpjax.autocast(step, "bf16/f32")(jnp.full(4, 1000, "f"), X.astype(BF16))
    assert (total + jnp.zeros(4, BF16) == 1001).all()


@pytest.mark.parametrize("policy", ["bf16/bf16", "bf16/f32/bf16"])
def test_momentum_and_what_passes_beside_it_stay_wide(policy):
    def step(w, momentum, unused):
        momentum = 0.9 * momentum + jax.grad(lambda w: jnp.tanh(X @ w).sum())(w)
        return w - 1e-3 * momentum, momentum, unused

    results = jax.eval_shape(mpjax.autocast(step, policy), W, W, X)
    assert [x.dtype for x in results] == [jnp.float32] * 3


@pytest.mark.parametrize(
    "fn",
    [
        lambda u, v: u + 0.1 * (jnp.roll(u, 1) - u),
        lambda u, v: (u + X[0] * v, v - X[0] * jnp.sin(u)),
        lambda u, v: W @ v + u,
        lambda u, v: u + v,
    ],
    ids=["stencil", "pendulum", "bias", "all in 16 bits"],
)
def test_16_bit_values_that_are_no_statistics_keep_the_output_dtype(fn):
    results = jax.eval_shape(mpjax.autocast(fn, "f32/bf16"), *[X[0].astype(BF16)] * 2)
    assert all(x.dtype == BF16 for x in jax.tree.leaves(results))


def test_a_write_that_adds_to_the_old_value_is_no_buffer():
    add = mpjax.autocast(lambda total, x: total.at[0].set(total[0] + x), "bf16/f32")
    assert add(jnp.full((2, 4), 256, BF16), jnp.ones(4, BF16))[0, 0] == 257


def test_a_cache_that_shares_a_branch_with_one_that_is_read_wide():
    def attend(first, second, k):
        first, second = (lax.dynamic_update_slice(c, k @ W, (0, 0)) for c in (first, second))
        return lax.cond(k.sum() > 0, lambda: first, lambda: second) @ W, jnp.sin(second)

    cache = X.astype(BF16)
    exact = attend(*[cache.astype(jnp.float32)] * 2, X[:1])
    assert error(jax.jit(mpjax.autocast(attend, "bf16/f32"))(cache, cache, X[:1]), exact) < 0.02
