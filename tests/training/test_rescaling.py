"""A `custom_vjp` rule gives the same gradient under a loss scale as without one."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import mpjax
from mpjax._training import rescaling
from tests.autocast.checks import AROUND, W, X, error, strict
from tests.devices import make_mesh

RULES = {
    "clip": lambda g: jnp.clip(g, -1e-4, 1e-4),
    "normalize": lambda g: g / jnp.linalg.norm(g) / 100,
    "sign": lambda g: jnp.sign(jnp.abs(g) - 1e9) / 1e3,
    "a term of its own": lambda g: g + 1e-3,
    "a constant": lambda g: jnp.full_like(g, 1e-3),
    "a threshold": lambda g: jnp.where(abs(g) < 1e-2, g, 0),
    "a callback": lambda g: jax.pure_callback(np.tanh, g, g),
}


def with_rule(rule):
    fn = jax.custom_vjp(lambda x: x)
    fn.defvjp(lambda x: (x, None), lambda _, g: (rule(g),))
    return fn


def scaled_gradient(loss, w):
    state = mpjax.optimizer(optax.sgd(1.0), "f16/f32").init(w)
    return strict(lambda w, state: mpjax.grad(loss, state)(w))(w, state)


def check(layer):
    def loss(w):
        return (layer(jnp.tanh(X @ w)) @ w).mean()

    expected = strict(jax.grad(loss))(W)
    assert error(scaled_gradient(mpjax.autocast(loss, "f16/f32"), W), expected) < 3e-3


@pytest.mark.parametrize("name", RULES)
def test_a_rule_is_handed_its_true_cotangent(name):
    check(with_rule(RULES[name]))


def in_a_shard_map(fn):
    mesh = make_mesh((2,), ("x",), jax.sharding.AxisType.Auto)
    return jax.shard_map(fn, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))


def carried(fn):
    return lambda x: jax.lax.scan(lambda x, _: (fn(x), None), x, length=2)[0]


@pytest.mark.parametrize("around", [*AROUND.values(), carried, in_a_shard_map])
def test_inside_any_container(around):
    check(around(with_rule(lambda g: RULES["clip"](g) + 1e-4)))


@pytest.mark.thorough
def test_a_loop_inside_a_rule():
    def halve_until_small(g):
        return jax.lax.while_loop(lambda g: abs(g).max() > 1e-4, lambda g: g / 2, g)

    check(with_rule(halve_until_small))


def in_own_f16(x, w):
    return (x.astype(jnp.float16) @ w.astype(jnp.float16)).astype(jnp.float32)


def test_a_term_that_alone_feeds_an_f16_layer_does_not_underflow():
    def loss(w):
        return with_rule(lambda g: jnp.full_like(g, 2e-8))(X @ w).sum()

    gradient = scaled_gradient(mpjax.autocast(loss, "f16/f32"), W)
    assert error(gradient, jax.grad(loss)(W)) < 3e-3


def test_an_eager_nnx_model_and_a_rule_outside_it():
    model = nnx.Dict(w=nnx.Param(jnp.ones(2)))
    state = mpjax.optimizer(optax.sgd(1.0), "f16/f32").init(jnp.ones(2))
    grads = mpjax.grad(lambda m: with_rule(lambda g: g * g + 1)(m["w"][...]).sum() / 2, state)(
        model
    )
    np.testing.assert_allclose(grads["w"][...], 1.25)


@pytest.mark.thorough
def test_jaxs_own_backward_pass_is_left_as_it_is(monkeypatch):
    def layer(x, w):
        x = x + jax.nn.softmax(x @ x.T) @ jax.nn.standardize(x) @ w
        return jax.nn.gelu(x[np.arange(48) // 2] @ w) + jax.nn.relu(x).max(0), None

    def loss(w):
        x = jax.lax.scan(jax.checkpoint(layer), X @ w, jnp.stack([w, w]))[0]
        return jax.nn.logsumexp(x @ w)

    monkeypatch.setattr(rescaling, "trace", None)  # Tracing it again would fail.
    state = mpjax.optimizer(optax.sgd(1.0), "f16/f32").init(W)
    assert jax.eval_shape(mpjax.grad(mpjax.autocast(loss, "f16/f32"), state), W).shape == W.shape


def test_where_the_scale_cannot_be_passed_in_the_call_runs_unscaled_with_a_warning():
    mesh = make_mesh((1,), ("x",), jax.sharding.AxisType.Auto)
    layer = mpjax.autocast(lambda g: in_own_f16(jnp.tanh(g), jnp.asarray(W)), "f16/f32")

    def loss(x):
        rule = jax.jit(layer, in_shardings=jax.NamedSharding(mesh, jax.P()))
        return with_rule(rule)(x).sum()

    with pytest.warns(UserWarning, match="custom_vjp rule.*unscaled"):
        assert error(scaled_gradient(loss, X), jax.grad(loss)(X)) < 1e-6
