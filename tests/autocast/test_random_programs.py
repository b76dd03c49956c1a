"""Seeded random programs, beside their own f32 results, with every rounding really done."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from jax import lax
from jax.extend import core

import mpjax
from tests.autocast.checks import AROUND, error, normal, strict
from tests.autocast.test_precision_rules import NEAR_MISSES, SOFTMAXES, centred, inverse_deviation


def norm(a):
    return a * lax.rsqrt((a**2).mean(1, keepdims=True) + 1e-2)


def square_only(fn):
    """For a step that mixes the rows with the columns."""
    return lambda a, b, w: fn(a, b, w) if len(a) == len(w) else a


# Each takes two earlier values and a weight. All are smooth, so that an error budget can hold.
STEPS = {
    "matmul": lambda a, b, w: a @ w,
    "biased": lambda a, b, w: a @ w + w[0],
    "pair": square_only(lambda a, b, w: a @ b.T / 8),
    "add": lambda a, b, w: a + b,
    "gate": lambda a, b, w: jax.nn.sigmoid(a) * b,
    "gelu": lambda a, b, w: jax.nn.gelu(a),
    "relu": lambda a, b, w: jax.nn.relu(jnp.tanh(a) + 1.5) @ w,
    "attend": lambda a, b, w: jax.nn.softmax(jnp.tanh(a) @ jnp.tanh(b).T / 4) @ b,
    "norm": lambda a, b, w: norm(a),
    "turn": square_only(lambda a, b, w: a.T),
    "halves": lambda a, b, w: jnp.concatenate([jnp.split(a, 2, 1)[1], b[:, :16]], 1),
    "gather": lambda a, b, w: a[np.arange(len(a)) // 2],
    "cumsum": lambda a, b, w: a.cumsum(0) / 4,
    "mask": lambda a, b, w: jnp.where(np.tri(*a.shape, dtype=bool), a, b),
    "stop_gradient": lambda a, b, w: a + lax.stop_gradient(b),
    "offset norm": lambda a, b, w: centred(a + 100) * inverse_deviation(a + 100) @ w,
    "offset scaled first": lambda a, b, w: centred((a + 100) * inverse_deviation(a + 100)) @ w,
    "offset logits": lambda a, b, w: 4 * jax.nn.softmax(jnp.tanh(a) @ w - 90) @ w,
    "peaked": lambda a, b, w: b + jax.nn.softmax(jnp.tanh(a) + 10 * np.eye(*a.shape)) @ w,
    **{
        f"softmax, {name}": lambda a, b, w, fn=fn: 4 * fn(jnp.tanh(a)) @ w
        for name, fn in SOFTMAXES.items()
    },
    **{
        name: square_only(lambda a, b, w, fn=fn: fn(jnp.tanh(a)) @ w)
        for name, fn in NEAR_MISSES.items()
    },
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
row_counts = st.sampled_from([32, 32, 3, 80])


def traced_first(fn):
    return lambda *args: core.jaxpr_as_fun(jax.make_jaxpr(fn)(*args))(*args)[0]


def check(program, rows, containers, policies):
    def fn(x, w):
        values = [x, x @ w]
        for step, container, other in program:
            run = CONTAINERS[container](STEPS[step])
            values.append(run(values[-1], values[other % len(values)], w))
        return values[-1]

    def result_and_gradients(fn):
        def run(x, w):
            result, pullback = jax.vjp(fn, x, w)
            return result, pullback(normal(rows, 32, seed=2))

        return strict(run)(normal(rows, 32), normal(32, 32, seed=1, scale=32**-0.5))

    # Traced first, as autocast traces it. Otherwise JAX sums some cotangents in another order.
    expected = result_and_gradients(traced_first(fn))
    for policy in policies:
        actual = result_and_gradients(mpjax.autocast(fn, policy))
        assert jax.tree.map(jax.typeof, actual) == jax.tree.map(jax.typeof, expected)
        assert max(map(error, actual, expected)) <= BUDGETS[policy]
    # The last policy again, with the whole program inside each container. Only a change in the
    # order of f32's sums may tip a rounding.
    for around in map(AROUND.get, containers):
        inside = mpjax.autocast(lambda x, w, around=around: around(lambda x: fn(x, w))(x), policy)
        assert max(map(error, result_and_gradients(inside), actual)) <= BUDGETS[policy] / 10


BUDGETS = {"f32/f32": 0, "bf16/f32": 4e-2, "f16/f32": 1e-2}


@settings(max_examples=8, phases=[Phase.generate])  # Shrinking would compile for minutes.
@given(programs, row_counts, st.sampled_from(["checkpoint", "scan", "cond"]))
def test_random_programs(program, rows, container):
    check(program, rows, [container], ["f32/f32", "f16/f32", "bf16/f32"])


@pytest.mark.parametrize("step", [("biased", "jit", 0), ("offset norm", "plain", 0)])
def test_f32_changes_no_bit(step):
    check([("matmul", "plain", 0), step, ("matmul", "plain", 0)], 32, [], ["f32/f32"])


@pytest.mark.slow
@settings(max_examples=100, phases=[Phase.generate])
@given(programs, row_counts)
def test_many_random_programs(program, rows):
    check(program, rows, ["checkpoint", "scan", "cond"], ["f32/f32", "f16/f32", "bf16/f32"])
