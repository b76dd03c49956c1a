"""Weights that were rounded from f32 train as fast as f32 from the first step."""

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import NamedSharding

import mpjax
from tests.devices import make_mesh
from tests.optimizer.helpers import apply, assert_same_bits, full, init, normal, run, wide

WIDTH, KEY = 256, jax.random.key(0)
X, Y = normal(0, 64, WIDTH), normal(1, 64, WIDTH)
each_storage = pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16], ids=["bf16", "f16"])


def in_nnx(policy):
    graph, params = nnx.split(mpjax.wrap(nnx.Linear(WIDTH, WIDTH, rngs=nnx.Rngs(0)), policy))
    return params, lambda params: nnx.merge(graph, params)(X)


def in_equinox(policy):
    model = mpjax.wrap(eqx.nn.Linear(WIDTH, WIDTH, key=KEY), policy)
    return model, lambda model: jax.vmap(model)(X)


def in_linen(policy):
    params, _ = mpjax.convert(jax.jit(nn.Dense(WIDTH).init)(KEY, X), policy)
    return params, lambda params: mpjax.wrap(nn.Dense(WIDTH), policy).apply(params, X)


def in_haiku(policy):
    plain = hk.transform(lambda x: hk.Linear(WIDTH)(x))
    params, _ = mpjax.convert(jax.jit(plain.init)(KEY, X), policy)
    return params, lambda params: mpjax.wrap(plain, policy).apply(params, None, X)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("build", "policy"),
    [
        (in_nnx, "f32/bf16"),
        (in_equinox, "f32/bf16,state=int8"),
        (in_linen, "f32/f16"),
        (in_haiku, "f32/bf16"),
    ],
)
def test_a_fine_tune_gains_what_f32_gains(build, policy):
    """Each step is a tenth of a typical weight's last place, or less."""

    def gains(policy, rate):
        (params, model), tx = build(policy), mpjax.optimizer(optax.adam(rate), policy)

        def step(carry, _):
            loss_fn = mpjax.value_and_grad(lambda p: ((model(p) - Y) ** 2).mean(), carry[1])
            loss, grads = loss_fn(carry[0])
            return apply(tx, *carry, grads), loss

        losses = jax.jit(lambda p: jax.lax.scan(step, (p, tx.init(p)), length=4)[1])(params)
        return losses[0] - losses[1:]

    rate = 2e-6 if "/f16" in policy else 1e-5
    np.testing.assert_allclose(gains(policy, rate), gains("f32", rate), rtol=0.1)


@pytest.mark.thorough
@each_storage
def test_the_start_is_unbiased_and_moves_no_weight_by_itself(dtype):
    params = {"w": normal(0, 2**14, dtype=dtype).at[0].set(0), "ones": full(64, 1, dtype)}
    tx = mpjax.optimizer(optax.sgd(1.0), "f32")
    first = init(tx, params)
    master = mpjax.master_weights(params, first)
    assert master["w"][0] == 0 and (master["ones"] == 1).all()
    places = (wide(master["w"]) - wide(params["w"])) / wide(
        np.spacing(np.abs(np.asarray(params["w"])))
    )
    assert np.abs(places).max() <= 0.5 and abs(places.mean()) < 0.01
    assert places.std() == pytest.approx(12**-0.5, rel=0.02)
    after, state = run(tx, params, lambda p, _: optax.tree.zeros_like(p, jnp.float32), 3)
    assert_same_bits((after, state.residual), (params, first.residual))


def test_the_start_does_not_depend_on_the_mesh():
    params, tx = normal(0, 64, 64, dtype=jnp.bfloat16), mpjax.optimizer(optax.sgd(1.0), "f32")
    sharded = jax.device_put(params, NamedSharding(make_mesh((4,), ("x",)), jax.P("x")))
    assert_same_bits(tx.init(sharded), tx.init(params))


def test_the_inner_optimizer_starts_from_the_master_weights():
    tx, exact = mpjax.optimizer(optax.contrib.prodigy(), "f32"), {"w": normal(0, 64)}
    params, converted = mpjax.convert(exact, "f32/bf16", tx)
    assert_same_bits(converted.inner_state.params0, exact)
    state = init(tx, params)
    assert_same_bits(state.inner_state.params0, mpjax.master_weights(params, state))
