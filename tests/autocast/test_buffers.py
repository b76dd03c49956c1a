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
