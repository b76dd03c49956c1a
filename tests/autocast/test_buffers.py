"""What runs unwrapped runs wrapped, and a 16-bit cache stays one."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax import lax

import mpjax
from tests.autocast.checks import W, X, error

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
        return x @ w, UPDATES[update](state.astype(jnp.float32), x @ w)

    def train(call):
        args = jnp.eye(32, dtype=BF16), jnp.zeros(32, dtype), 3 * jnp.ones((2, 32))
        y, first = call(*args)
        return y, lax.fori_loop(0, 600, lambda _, state: call(args[0], state, args[2])[1], first)

    run = jax.jit(train, static_argnums=0, compiler_options={"xla_allow_excess_precision": False})
    y, state = run(mpjax.autocast(layer, "f32/bf16"))
    assert y.dtype == BF16 and error(state, run(layer)[1]) < 1e-5


def test_stacked_averages_that_the_layers_read_stay_wide():
    def layer(x, mean):
        return (x - mean) @ W, 0.99 * mean + 0.01 * x.mean(0)

    stack = mpjax.autocast(lambda x, means: lax.scan(layer, x, means), "bf16/bf16")
    y, means = jax.eval_shape(stack, X, jnp.zeros((2, 32)))
    assert (y.dtype, means.dtype) == (BF16, jnp.float32)


def test_a_running_product_does_not_stall():
    layer = mpjax.autocast(lambda x, wealth: (x @ W, wealth * (1 + x[0] / 1024)), "bf16/bf16")
    y, wealth = layer(jnp.ones((2, 32)), jnp.ones(32))
    assert y.dtype == BF16 and wealth.dtype == jnp.float32 and (wealth == 1 + 1 / 1024).all()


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
