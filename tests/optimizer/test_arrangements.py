"""Chains and wrappers around the optimizer: each trains as it does in f32, or is refused."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from optax import contrib

import mpjax
from tests.optimizer.helpers import apply, full


def injected(**values):
    name = next(iter(values))
    factory = {
        "learning_rate": lambda wrap: lambda learning_rate: wrap(optax.adam(learning_rate)),
        "b2": lambda wrap: lambda b2: wrap(optax.adam(1e-3, b2=b2)),
    }[name]
    return lambda wrap: optax.inject_hyperparams(factory(wrap))(**values)


def before(link):
    return lambda wrap: optax.chain(link, wrap(optax.adam(1e-3)))


def rate_after(wrap):
    return optax.chain(wrap(optax.scale_by_adam()), optax.scale(-1e-3))


def named_rate_after(wrap):
    return optax.named_chain(("z", wrap(optax.scale_by_adam())), ("a", optax.scale(-1e-3)))


def accumulated(wrap):
    return optax.MultiSteps(wrap(optax.adam(1e-3)), 2)


Own = collections.namedtuple("Own", "total")


def own_link(state=Own):
    """A hand-written link, which keeps a float and scales the updates."""
    return optax.GradientTransformation(
        lambda _: state(total=jnp.zeros(())),
        lambda updates, kept, _=None: (optax.tree.scale(0.5, updates), kept),
    )


def built(make, policy):
    return make(lambda inner: mpjax.optimizer(inner, policy))


@pytest.mark.parametrize(
    ("make", "policy", "message"),
    [
        (rate_after, "bf16/bf16", "Something follows"),
        (rate_after, "f32/f16,rounding=stochastic", "Something follows"),
        (named_rate_after, "bf16/bf16", "Something follows"),
        (before(optax.trace(0.9)), "f16/f32", "TraceState comes before"),
        (before(optax.zero_nans()), "f16/f32", "ZeroNansState comes before.*Remove it"),
        (before(optax.masked(optax.zero_nans(), True)), "f16/f32", "ZeroNansState comes before"),
        (before(own_link()), "f16/f32", "Own comes before"),
        (lambda wrap: optax.chain(wrap(optax.sgd(1.0)), own_link()), "bf16/bf16", "follows"),
        (injected(b2=0.999), "bf16/bf16", "rounds b2.*hyperparam_dtype"),
        (injected(learning_rate=1e-8), "f32/f16", "rounds learning_rate"),
        (accumulated, "f16/f32", "MultiSteps is around"),
        (lambda wrap: optax.apply_if_finite(wrap(optax.sgd(1.0)), 2), "f16/f32", "hides each"),
    ],
)
def test_what_cannot_train_is_refused(make, policy, message):
    tx, model = built(make, policy), mpjax.wrap(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), policy)
    params = model.kernel[...]
    with pytest.raises(ValueError, match=message):
        mpjax.grad(jnp.sum, tx.init(params))(params)
    with pytest.raises(ValueError, match=message):
        mpjax.grad(lambda m: m.kernel[0, 0], nnx.Optimizer(model, tx, wrt=nnx.Param))(model)


@pytest.mark.parametrize(
    ("make", "policy"),
    [
        (rate_after, "f16/f32"),
        (lambda wrap: optax.chain(wrap(optax.adam(1e-3)), optax.zero_nans()), "bf16/bf16"),
        (before(optax.trace(0.9)), "bf16/f32"),
        (before(optax.inject_hyperparams(optax.clip)(1.0)), "f16/f32"),
        (before(contrib.reduce_on_plateau()), "f16/f32"),
        (before(optax.snapshot("norm", optax.tree.norm)), "f16/f32"),
        (injected(learning_rate=1e-3), "bf16/bf16"),
        (injected(b2=jnp.array(0.999, jnp.float32)), "bf16/bf16"),
        (accumulated, "bf16/f32"),
    ],
)
def test_what_can_train_follows_f32(make, policy):
    def train(tx, gradient, dtype):
        def step(carry, _):
            extra = {"value": carry[0].sum().astype(jnp.float32)}
            return apply(tx, *carry, gradient(carry[1])(carry[0]), **extra), None

        return jax.jit(lambda p: jax.lax.scan(step, (p, tx.init(p)), length=100)[0][0])(
            full(4, 1, dtype)
        )

    dtype = mpjax.get_policy(policy).param_dtype
    found = train(built(make, policy), lambda state: mpjax.grad(jnp.sum, state), dtype)
    expected = train(make(lambda inner: inner), lambda _: jax.grad(jnp.sum), jnp.float32)
    assert expected[0] < 0.96
    np.testing.assert_allclose(np.float32(found), expected, atol=4e-3)


def test_a_rate_may_follow_where_only_wide_adapters_train():
    params = {"base": full((4, 4), 1, jnp.bfloat16), "adapter": full((4, 1), 1)}
    trainable = {"base": False, "adapter": True}
    tx = rate_after(lambda inner: mpjax.optimizer(inner, "bf16/bf16", trainable=trainable))
    state = tx.init(params)
    after, _ = apply(tx, params, state, mpjax.grad(optax.tree.sum, state)(params))
    np.testing.assert_allclose(after["adapter"], 0.999, rtol=1e-6)


def test_a_users_own_tuple_is_no_chain():
    params = {"w": full(2, 1, jnp.float16)}
    tx = mpjax.optimizer(optax.sgd(1.0), "f16/f16")
    for own in (params, params["w"], collections.namedtuple("Params", "a")(params)):
        mpjax.grad(optax.tree.sum, (own, tx.init(params), own, 0))(params)
    net = collections.namedtuple("Net", "first")(params)
    mpjax.grad(optax.tree.sum, (net, tx.init(net)))(net)
    chained = optax.chain(own_link(dict), tx).init(params)
    with pytest.raises(ValueError, match="dict comes before"):
        mpjax.stats({"params": params, "opt_state": chained})


@pytest.mark.parametrize("make", [before(optax.trace(0.9)), accumulated])
def test_a_nan_kept_outside_with_no_scale_is_loud(make):
    tx, params = built(make, "bf16/f32"), full(4, 1)

    @jax.jit
    def step(params, state, batch):
        loss, grads = mpjax.value_and_grad(lambda p: (p * batch).sum(), state)(params)
        return *apply(tx, params, state, grads), loss

    state, losses = tx.init(params), []
    for batch in (1.0, 1.0, np.nan, 1.0, 1.0):
        params, state, loss = step(params, state, batch)
        losses.append(loss)
    assert np.isfinite(losses[:2]).all() and np.isnan(losses[-1]) and np.isfinite(params).all()
    with pytest.raises(ValueError, match="every step is skipped"):
        mpjax.stats(state)
