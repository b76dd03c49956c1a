"""A backward pass starts from a rounded copy only if every step that reads it can bear that."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.ad_checkpoint import checkpoint_name

import mpjax
from mpjax._ops import thresholds
from tests.autocast.checks import AROUND, W, error, normal, strict
from tests.devices import make_mesh

X, TARGET = normal(128, 32, seed=1), normal(128, 32, seed=2)


def centred_norm(x):
    x = x - x.mean(-1, keepdims=True)
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)


def marked(marker):
    return np.where(normal(128, 32, seed=3) > 0, X, np.float32(marker))


def gradients(loss, policy, *args):
    return (strict(jax.grad(fn))(*args) for fn in (mpjax.autocast(loss, policy), loss))


LAYERS = {
    "zeros beside a norm": (lambda x, w: (x != 0) * (centred_norm(x) @ w), marked(0)),
    "a relu beside a norm": (lambda x, w: jax.nn.relu(x) * 1e3 * (centred_norm(x) @ w), marked(0)),
    "a marker": (lambda x, w: jnp.where(x == -999, 0, x) @ w, marked(-999)),
    "a large marker": (lambda x, w: jnp.where(marked(0) == 0, 0, x) @ w, marked(1e30)),
    "NaN": (lambda x, w: centred_norm(jnp.where(jnp.isnan(x), 0, x)) @ w, marked(np.nan)),
    "a threshold": (lambda x, w: (x > 300) * (x @ w), X + 300),
    "integers": (lambda x, w: (x.astype(int) % 2) * (x @ w), X + 300),
    "floor": (lambda x, w: (jnp.floor(64 * (n := centred_norm(x))) % 2) * (n @ w), X),
    "an offset that is added": (lambda x, w: (x + np.float32(-300)) @ w, X + 300),
    "scaled, then centred": (lambda x, w: (x * W[0] + -(x.mean(0) * W[0])) @ w, X + 300 * X[0]),
    "a fast sine": (lambda x, w: jnp.sin(300 * centred_norm(x)) @ w, X),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(
    "policy", ["bf16/f32", *(pytest.param(p, marks=pytest.mark.slow) for p in ("f16/f32",))]
)
def test_a_checkpoint_sees_what_its_forward_pass_saw(name, policy):
    layer, x = LAYERS[name]

    def loss(w, x):  # The first matmul makes the input an activation, and changes no value.
        return (jax.checkpoint(layer)(x + 0 * (X @ w), w) * TARGET).sum() / 1e3

    assert error(*gradients(loss, policy, W, x)) < 0.02


@pytest.mark.parametrize("policy", ["bf16/f32", "bf16/f32,saved=int8"])
def test_a_copy_varies_over_the_axes_of_a_shard_map(policy):
    mesh, rows = make_mesh((1,), ("data",), (jax.sharding.AxisType.Auto,)), jax.P("data")
    layer = jax.shard_map(
        jax.checkpoint(lambda x, w: jnp.tanh(x @ w)),
        mesh=mesh,
        in_specs=(rows, jax.P()),
        out_specs=rows,
    )
    assert error(*gradients(lambda w: (layer(X + X @ w, w) * TARGET).sum(), policy, W)) < 0.04


def covariance(x, w):
    moments = checkpoint_name(x.T @ x / len(x), "saved")
    return jnp.tile(moments + -x.mean(0)[:, None] * x.mean(0), (4, 1)) @ w


@pytest.mark.parametrize("around", ["scan", "cond"])
@pytest.mark.parametrize("policy", ["bf16/f32", "f32/f16,saved=int8"])
def test_what_a_policy_saves_from_inside_a_body_is_judged_there(around, policy):
    saved = jax.checkpoint_policies.save_only_these_names("saved")

    def loss(w, x):
        inside = AROUND[around](lambda x: covariance(x, w))
        return (jax.checkpoint(inside, policy=saved)(x) * TARGET).sum()

    with mock.patch.multiple(thresholds, RECOMPUTED_ELEMENTS=1, INT8_ELEMENTS=1):
        assert error(*gradients(loss, policy, W, X + 20)) < 0.02


@pytest.mark.parametrize("policy", ["bf16/f32", "f32/f16"])
def test_a_second_derivative_follows_what_an_authors_rule_computes(policy):
    spike = jax.custom_jvp(jnp.tanh)
    spike.defjvp(lambda xs, ts: (jnp.tanh(xs[0]), 5 * ts[0]))

    def layer(w, x):
        h = jnp.tanh(x @ w)
        return (h @ w * spike(h - 0.1) * x).sum()

    def penalty(layer):
        return strict(jax.grad(lambda x: jnp.square(jax.grad(layer, 1)(W, x)).sum()))

    with mock.patch.object(thresholds, "RECOMPUTED_ELEMENTS", 1):
        assert error(penalty(mpjax.autocast(layer, policy))(X), penalty(layer)(X)) < 0.01


@pytest.mark.parametrize("policy", ["bf16/f32", "f32/f16"])
@pytest.mark.parametrize("name", ["relu", "sigmoid"])
def test_a_rule_that_an_author_gives_to_a_function_of_jaxs_holds(name, policy):
    plain = getattr(jax.nn, name)
    surrogate = jax.custom_jvp(plain)
    surrogate.defjvp(lambda xs, ts: (plain(xs[0]), ts[0] / (1 + xs[0] ** 2)))

    def loss(w, x):
        return (surrogate(x @ w) @ W * TARGET).sum()

    with mock.patch.object(thresholds, "RECOMPUTED_ELEMENTS", 1):
        assert error(*gradients(loss, policy, W, X)) < 0.02


def test_a_comparison_after_a_norm_sees_what_the_forward_pass_saw():
    def loss(x, w):
        normed = centred_norm(x)
        return (jnp.where((normed * 64) % 2 > 1, normed, 0) @ w * TARGET).sum()

    assert error(*gradients(loss, "bf16/f32", X, W)) < 0.02


@pytest.mark.parametrize("activation", [jax.nn.relu, jax.nn.leaky_relu])
def test_a_quiet_unit_keeps_its_gradient_under_int8(activation):
    def loss(first, x):
        return (activation(x @ first) @ W * TARGET).sum()

    quiet = W * np.where(np.arange(32), 1, np.float32(1e-4))
    with jax.numpy_dtype_promotion("strict"):
        actual, expected = gradients(loss, "bf16/f32,saved=int8", quiet, X)
    assert error(actual[:, 0], expected[:, 0]) < 0.1
