"""Seeded random programs, beside their own f32 results."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import mpjax
from tests.autocast.checks import error, normal

# Each takes two earlier values and a weight. All are smooth, so that an error budget can hold.
STEPS = {
    "matmul": lambda a, b, w: a @ w,
    "biased": lambda a, b, w: a @ w + w[0],
    "pair": lambda a, b, w: a @ b.T / 8,
    "add": lambda a, b, w: a + b,
    "gate": lambda a, b, w: jax.nn.sigmoid(a) * b,
    "gelu": lambda a, b, w: jax.nn.gelu(a),
    "relu": lambda a, b, w: jax.nn.relu(jnp.tanh(a) + 1.5) @ w,
    "attend": lambda a, b, w: jax.nn.softmax(a, axis=0) @ b * 4,
    "norm": lambda a, b, w: a * lax.rsqrt((a**2).mean(1, keepdims=True) + 1e-2),
    "turn": lambda a, b, w: a.T,
    "halves": lambda a, b, w: jnp.concatenate([jnp.split(a, 2)[1], b[:16]]),
    "gather": lambda a, b, w: a[np.arange(32) // 2],
    "cumsum": lambda a, b, w: a.cumsum(0) / 4,
    "mask": lambda a, b, w: jnp.where(np.tri(32, dtype=bool), a, b),
}
CONTAINERS = {
    "plain": lambda f: f,
    "jit": jax.jit,
    "remat": jax.checkpoint,
    "scan": lambda f: lambda a, b, w: lax.scan(lambda a, _: (f(a, b, w), None), a, length=2)[0],
    "cond": lambda f: lambda a, b, w: lax.cond(w[0, 0] < 9, f, lambda a, b, w: b, a, b, w),
}
programs = st.lists(
    st.tuples(
        st.sampled_from(list(STEPS)),
        st.sampled_from(["plain"] * 4 + list(CONTAINERS)),
        st.integers(0, 99),
    ),
    min_size=3,
    max_size=6,
)


def check(program):
    def fn(x, w):
        values = [x, x @ w]
        for step, container, other in program:
            run = CONTAINERS[container](STEPS[step])
            values.append(run(values[-1], values[other % len(values)], w))
        return values[-1]

    def result_and_gradients(fn):
        def run(x, w):
            result, pullback = jax.vjp(fn, x, w)
            return result, pullback(normal(32, 32, seed=2))

        return jax.jit(run)(normal(32, 32), normal(32, 32, seed=1, scale=32**-0.5))

    expected = result_and_gradients(fn)
    same = result_and_gradients(mpjax.autocast(fn, "f32/f32"))
    jax.tree.map(np.testing.assert_array_equal, same, expected)
    for policy, budget in [("bf16/f32", 4e-2), ("f16/f32", 1e-2)]:
        actual = result_and_gradients(mpjax.autocast(fn, policy))
        assert jax.tree.map(jax.typeof, actual) == jax.tree.map(jax.typeof, expected)
        assert max(map(error, actual, expected)) < budget


@settings(max_examples=10)
@given(programs)
def test_random_programs(program):
    check(program)


@pytest.mark.slow
@settings(max_examples=150)
@given(programs)
def test_many_random_programs(program):
    check(program)
