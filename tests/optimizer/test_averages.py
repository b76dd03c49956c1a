"""`master_weights`, the averages built on it, and the refusal of 16-bit ones."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization
from flax.training.train_state import TrainState
from optax import contrib

import mpjax
from tests.optimizer.helpers import apply, assert_same_bits, full, normal, run, wide

STEPS, RATE, TAU = 1000, 1e-4, 0.002


def average_in_numpy():
    """Of a weight that starts at 1 and gains `RATE` a step."""
    average = 1.0
    for step in range(1, STEPS + 1):
        average += TAU * (1 + RATE * step - average)
    return average


@pytest.mark.parametrize(
    ("policy", "budget"),
    [
        ("bf16/bf16", 1e-4),
        ("f32/f16", 1e-4),
        ("bf16/bf16,rounding=stochastic", 5e-3),
        ("f32", 1e-4),
    ],
)
def test_an_ema_follows_the_weights(policy, budget):
    tx = mpjax.optimizer(optax.sgd(RATE), policy)
    params = full(256, 1, mpjax.get_policy(policy).param_dtype)

    def step(_, carry):
        params, state = apply(tx, *carry[:2], full(256, -1))
        ema = optax.incremental_update(mpjax.master_weights(params, state), carry[2], TAU)
        return params, state, ema

    train = jax.jit(lambda carry: jax.lax.fori_loop(0, STEPS, step, carry), donate_argnums=0)
    *_, ema = train((params, jax.jit(tx.init)(params), mpjax.master_weights(params)))
    assert wide(ema).mean() == pytest.approx(average_in_numpy(), abs=budget)


def test_a_target_network_follows_an_nnx_model():
    ones = nnx.initializers.ones
    model = nnx.Linear(1, 1, use_bias=False, kernel_init=ones, rngs=nnx.Rngs(0))
    model = mpjax.wrap(model, "f32/bf16")
    optimizer = nnx.Optimizer(model, mpjax.optimizer(optax.sgd(RATE), "f32/bf16"), wrt=nnx.Param)
    target, x = mpjax.master_weights(model), jnp.ones(1)

    def step(_, carry):
        model, optimizer, target = carry
        optimizer.update(model, mpjax.grad(lambda model: -model(x).sum(), optimizer)(model))
        new = mpjax.master_weights(nnx.state(model, nnx.Param), optimizer)
        nnx.update(target, optax.incremental_update(new, nnx.state(target, nnx.Param), TAU))
        return carry

    nnx.fori_loop(0, STEPS, step, (model, optimizer, target))
    assert model.kernel.dtype == jnp.bfloat16
    assert target(x).item() == pytest.approx(average_in_numpy(), abs=1e-4)


def test_an_attribute_called_value_has_its_own_compensation():
    class Head(eqx.Module):
        value: dict
        weight: jax.Array

    exact = Head({"weight": normal(0, 8)}, normal(1, 8))
    params, state = mpjax.convert(exact, "bf16/bf16", mpjax.optimizer(optax.sgd(1.0), "bf16/bf16"))
    assert_same_bits(mpjax.master_weights(params, state), exact)


def test_a_state_that_is_not_the_weights_own_is_refused():
    params = {"w": full(2, 1, jnp.bfloat16)}
    state = mpjax.optimizer(optax.sgd(1.0), "bf16/bf16").init(params)
    with pytest.raises(ValueError, match="does not belong"):
        mpjax.master_weights({"v": params["w"]}, state)
    with pytest.raises(ValueError, match="not the 16-bit weight"):
        mpjax.master_weights(mpjax.master_weights(params), state)
    with pytest.raises(ValueError, match="as its template"):
        mpjax.master_weights(params, serialization.to_state_dict(state))


class WithAverage(TrainState):
    ema_params: Any


def test_a_16_bit_average_in_sight_is_refused():
    params, tx = {"w": full(2, 1, jnp.bfloat16)}, mpjax.optimizer(optax.sgd(1.0), "bf16/bf16")
    state = WithAverage.create(apply_fn=None, params=params, tx=tx, ema_params=params)
    beside = {"opt_state": state.opt_state, "target": params}
    for holder in (state, beside, contrib.schedule_free(tx, 1.0).init(params)):
        with pytest.raises(ValueError, match=r"\['w'\] is bfloat16.*master_weights"):
            mpjax.grad(jnp.sum, holder)
    mpjax.grad(jnp.sum, state.replace(ema_params=mpjax.master_weights(params)))
    mpjax.grad(jnp.sum, {**beside, "target": full((8, 3), 1, jnp.bfloat16)})  # A batch.


@pytest.mark.parametrize("graph", [True, False])
def test_an_nnx_ema_is_refused_or_follows(graph):
    layer = nnx.LoRALinear(1, 1, lora_rank=1, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    model = mpjax.wrap(layer, "f32/bf16", {nnx.LoRAParam: "f32/f32"})
    for holder in (model, nnx.Sequential(model)):
        with pytest.raises(ValueError, match="running average stalls"):
            nnx.EMA(holder, 1 - TAU, graph=graph)
    nnx.EMA(model, 1 - TAU, only=nnx.LoRAParam, graph=graph)
    ema = nnx.EMA(mpjax.master_weights(model), 1 - TAU, graph=graph)
    optimizer = nnx.Optimizer(model, mpjax.optimizer(optax.sgd(RATE), "f32/bf16"), wrt=nnx.Param)

    def step(_, carry):
        model, optimizer, ema = carry
        optimizer.update(model, mpjax.grad(lambda model: -model.kernel[0, 0], optimizer)(model))
        ema.update(mpjax.master_weights(model, optimizer))
        return carry

    nnx.fori_loop(0, STEPS, step, (model, optimizer, ema))
    assert ema.apply_to(model)(jnp.ones(1)).item() == pytest.approx(average_in_numpy(), abs=1e-4)


def test_a_models_own_names_are_no_averages():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Model:
        target: jax.Array

    tx = mpjax.optimizer(optax.adam(1.0), "bf16/bf16,state=bf16")
    params = Model(full(2048, 1, jnp.bfloat16))
    mpjax.grad(jnp.sum, TrainState(0, None, params, tx, tx.init(params)))


X = np.asarray(normal(0, 256, 64))
Y = X @ np.asarray(normal(1, 64, scale=0.3))


def regression(w):
    return ((X @ w.astype(jnp.float32) - Y) ** 2).mean()


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("inner", "rounding"),
    [(contrib.mechanize(optax.adam(1.0)), "stochastic"), (contrib.dog(), "nearest")],
    ids=["mechanize", "dog"],
)
def test_an_optimizer_that_reads_the_weights_path_works_or_is_refused(inner, rounding):
    start = normal(2, 64, scale=0.3, dtype=jnp.bfloat16)
    with pytest.raises(ValueError, match=f"which rounding={rounding} falsifies"):
        jax.eval_shape(mpjax.optimizer(inner, "bf16/bf16", rounding=rounding).init, start)

    def gradient(w, _):
        return jax.grad(regression)(jax.lax.reduce_precision(w.astype(jnp.float32), 8, 7))

    # The f32 run, too, takes its gradients at the rounded weights. Storing its end costs 2e-5.
    expected, _ = run(inner, start.astype(jnp.float32), gradient, 300)
    end, _ = run(mpjax.optimizer(inner, "bf16/bf16"), start, gradient, 300)
    assert regression(end) < 5 * regression(expected) + 1e-4 < 0.02 * regression(start)


def test_schedule_free_is_evaluated_at_the_master_weights():
    inner, start = contrib.schedule_free_sgd(1e-3), normal(2, 64, dtype=jnp.bfloat16)
    tx, gradient = mpjax.optimizer(inner, "bf16/bf16"), lambda *_: normal(3, 64)
    params, state = run(tx, start, gradient, 50)
    plain, plain_state = run(inner, mpjax.master_weights(start, tx.init(start)), gradient, 50)
    np.testing.assert_allclose(
        contrib.schedule_free_eval_params(state.inner_state, mpjax.master_weights(params, state)),
        contrib.schedule_free_eval_params(plain_state, plain),
        atol=1e-5,
    )


@pytest.mark.thorough
def test_lbfgs_reuses_its_gradient_at_the_master_weights():
    tx = mpjax.optimizer(optax.lbfgs(), "bf16/bf16")

    def step(_, carry):
        params, state = carry
        master = mpjax.master_weights(params, state)
        value, grad = optax.value_and_grad_from_state(regression)(master, state=state)
        return apply(tx, params, state, grad, value=value, grad=grad, value_fn=regression)

    start = full(64, 0, jnp.bfloat16)
    end = jax.jit(lambda p: jax.lax.fori_loop(0, 25, step, (p, tx.init(p))))(start)
    np.testing.assert_allclose(mpjax.master_weights(*end), np.linalg.lstsq(X, Y)[0], atol=1e-4)
