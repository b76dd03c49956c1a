"""A program may be far longer than Python's stack is deep, and may reuse each of its values."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest

import mpjax

LENGTH = 1100  # Python allows 1,000 frames.


def repeated(step, x, count=LENGTH):
    return functools.reduce(lambda x, _: step(x), range(count), x)


def normalized(x):
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)


CHAINS = {
    "biases": lambda h, w: normalized(repeated(lambda h, b=w[:1]: h + b, h @ w + w[0])),
    "moves of a result": lambda h, w: repeated(jnp.transpose, h @ w),
    "moves of an activation": lambda h, w: repeated(jnp.transpose, jnp.tanh(h)),
    "moves of a weight": lambda h, w: h @ repeated(jnp.transpose, w),
    "moves of a stack": lambda h, w: repeated(jnp.transpose, jax.lax.map(jnp.tanh, h)),
    "steps that read twice": lambda h, w: repeated(lambda y: y + 0.1 * y * y, h @ w, 60),
}
POLICIES = [
    "bf16/f32,stream=bf16,saved=int8",
    *(
        pytest.param(p, marks=pytest.mark.slow)
        for p in ("bf16/bf16", "f16/f32", "fp8/f32", "f32/f16")
    ),
]


@pytest.mark.thorough
@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("chain", CHAINS)
def test_a_long_chain_between_layers_can_be_trained(chain, policy):
    def model(w, x):
        h = x @ w
        h = h + CHAINS[chain](h, w) @ w
        return h + jnp.tanh(h) @ w

    w = jax.ShapeDtypeStruct((64, 64), mpjax.get_policy(policy).param_dtype)
    state = mpjax.optimizer(optax.sgd(1), policy).init(jnp.zeros(1, w.dtype))
    step = mpjax.grad(lambda w, x: mpjax.autocast(model, policy)(w, x).sum(), state)
    assert jax.eval_shape(step, w, jax.ShapeDtypeStruct((64, 64), jnp.float32)).shape == w.shape
