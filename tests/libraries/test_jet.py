"""Taylor-mode derivatives through a policy, against nested forward mode in f32."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import jet

import mpjax
from tests.autocast.checks import error, matmuls, normal, strict
from tests.marks import slow_but
from tests.modules.helpers import KEY
from tests.reading import is_fused, static_report

ORDER = 4
X, DIRECTION = normal(48, 64, seed=1), normal(48, 64, seed=2, scale=0.5)
WEIGHTS = [normal(64, 64, seed=seed, scale=1 / 8) for seed in range(3)]
# A derivative of order k sums about k times the roundings that the value does.
BUDGET = {"bf16": 4e-2, "f16": 5e-3}


def by_jet(fn, x=X):
    series = [DIRECTION, *[np.zeros_like(X)] * (ORDER - 1)]
    value, terms = jet.jet(fn, (x,), (series,))
    return [value, *terms]


def by_forward_mode(fn, x=X):
    def along(fn):
        return lambda x: jax.jvp(fn, (x,), (DIRECTION,))[1]

    derivatives = [fn]
    for _ in range(ORDER):
        derivatives.append(along(derivatives[-1]))
    return [derivative(x) for derivative in derivatives]


def pinn(weights, x):
    return jnp.sin(jnp.tanh(x @ weights[0]) @ weights[1]) @ weights[2]


def normed(weights, x):
    h = x + x @ weights[0]
    h = h * jax.lax.rsqrt((h * h).mean(-1, keepdims=True) + 1e-6)
    return jax.nn.softmax(jax.nn.silu(h @ weights[1])) @ weights[2]


def attention(weights, x):
    q, k, v = (x @ w for w in weights)
    return jax.nn.softmax(jnp.where(np.tri(48, dtype=bool), q @ k.T / 8, -1e9)) @ v


def convolution(weights, x):
    h = jnp.tanh(x @ weights[0])[None]
    return jax.lax.conv(h, jnp.stack(weights, -1)[:, :48], (1,), "SAME")


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("fn", "policy"),
    [
        (pinn, "f16/f32"),
        pytest.param(pinn, "bf16/f32,saved=int8,grads=bf16", marks=pytest.mark.slow),
        pytest.param(normed, "f16/f32", marks=pytest.mark.slow),
        pytest.param(attention, "f16/f32", marks=pytest.mark.slow),
        pytest.param(convolution, "bf16/f32", marks=pytest.mark.slow),
    ],
)
def test_each_order_is_f32s(fn, policy):
    compute, narrow = policy.partition("/")[0], mpjax.autocast(fn, policy)
    report = static_report(lambda fn, *args: fn(*args).sum(), narrow, WEIGHTS, X)
    assert is_fused(report) == (fn is attention)
    run = strict(lambda weights, x: by_jet(lambda x: narrow(weights, x), x))
    assert set(matmuls(lambda x: by_jet(lambda x: narrow(WEIGHTS, x), x), X)) == {compute}
    exact = jax.jit(lambda: by_forward_mode(lambda x: fn(WEIGHTS, x)))()
    for found, wanted in zip(run(WEIGHTS, X), exact, strict=True):
        assert 1e-5 < error(found, wanted) < BUDGET[compute]


AROUND = {
    "vmap": lambda fn: lambda x: jax.vmap(fn)(x[None])[0],
    "grad": lambda fn: jax.grad(lambda x: fn(x).sum()),
    "autocast": lambda fn: mpjax.autocast(fn, "f32/f32"),
}


@pytest.mark.thorough
@pytest.mark.parametrize("fn", [pinn, pytest.param(attention, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", slow_but(["vmap"], AROUND))
def test_with_a_transformation_between(name, fn):
    narrow = AROUND[name](functools.partial(mpjax.autocast(fn, "f16/f32"), WEIGHTS))
    exact = jax.jit(lambda: by_forward_mode(AROUND[name](functools.partial(fn, WEIGHTS))))()
    assert 1e-5 < max(map(error, strict(lambda x: by_jet(narrow, x))(X), exact)) < BUDGET["f16"]


@pytest.mark.slow
def test_a_loss_on_the_fourth_derivative_has_f32s_gradient():
    def gradient(fn, derivatives):
        return jax.grad(lambda w: (derivatives(lambda x: fn(w, x))[ORDER] ** 2).mean())

    found = strict(gradient(mpjax.autocast(pinn, "bf16/f32"), by_jet))(WEIGHTS)
    assert error(found, jax.jit(gradient(pinn, by_forward_mode))(WEIGHTS)) < BUDGET["bf16"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("policy", "budget"), [("bf16/int8", 4e-2), ("bf16/nf4", 4e-2), ("int8/f32", 0.1)]
)
def test_a_wrapped_model_with_frozen_or_quantized_matrices(policy, budget):
    plain = nn.Sequential([nn.Dense(64), jnp.tanh, nn.Dense(64)])
    model = mpjax.wrap(plain, policy)
    variables = jax.jit(model.init)(KEY, X)
    wide = mpjax.master_weights(variables)
    found = strict(lambda v: by_jet(lambda x: model.apply(v, x)))(variables)
    exact = jax.jit(lambda: by_forward_mode(lambda x: plain.apply(wide, x)))()
    assert max(map(error, found, exact)) < budget
