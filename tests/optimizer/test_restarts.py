import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import mpjax
from tests.optimizer.helpers import apply, assert_same_bits, init, normal, stepper

SCALE = mpjax.LossScale(growth_interval=7, hysteresis=2)


def start(dtype):
    return {"w": normal(0, 128, 128, dtype=dtype), "b": normal(1, 5, dtype=dtype)}


@pytest.mark.thorough
def test_orbax_restores_in_the_middle_of_a_growth_interval(tmp_path):
    options = {"state": "int8", "loss_scale": SCALE, "trainable": {"w": True, "b": False}}
    tx = optax.chain(optax.clip(1.0), mpjax.optimizer(optax.adamw(1e-3), "f16/f16", **options))
    step, params = stepper(tx), start(np.float16)

    def advance(run, steps):
        for _ in range(steps):
            run = step(*run, start(np.float32))
        return run

    run = advance((params, init(tx, params)), 4)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", run)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "run", (params, init(tx, params)))
    assert_same_bits(advance(restored, 5), advance(run, 5))
    assert mpjax.stats(advance(restored, 3)).scale == 2**16


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("policy", "options"),
    [
        ("f16/f16", {"state": "int8"}),
        pytest.param("f16/f16", {}, marks=pytest.mark.slow),
        pytest.param("f16/f32", {"state": "bf16"}, marks=pytest.mark.slow),
        pytest.param(
            "bf16/bf16", {"state": "int8", "rounding": "stochastic"}, marks=pytest.mark.slow
        ),
    ],
    ids=str,
)
def test_soak(policy, options):
    """10,000 steps with infs and NaNs, alone and in bursts, and 25 restarts."""
    steps, rng = 10_000, np.random.default_rng(0)
    is_bad = (rng.random(steps) < 0.03) | (np.arange(steps) % 2500 > 2460)
    faults = jnp.asarray(
        np.where(is_bad, rng.choice([np.nan, np.inf, -np.inf], steps), 0), "float32"
    )
    places = jnp.asarray(rng.integers(0, 128, (steps, 2)))
    inner = optax.adamw(optax.cosine_decay_schedule(1e-2, steps))
    tx = mpjax.optimizer(inner, policy, loss_scale=SCALE, **options)
    goal = normal(2, 128, 128)

    def step(index, carry):
        (params, state), was_finite = carry
        row, column = places[index]

        def loss(params):
            error = (params["w"] - goal).astype(jnp.float16).astype(jnp.float32)
            hit = jnp.where(index % 2, params["w"][row, column], params["b"][row % 5])
            return (error**2).mean() + (params["b"] ** 2).sum() + faults[index] * hit

        run = apply(tx, params, state, mpjax.grad(loss, state)(params))
        is_finite = jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(run)]).all()
        return run, was_finite & is_finite

    advance = jax.jit(lambda run, first, last: jax.lax.fori_loop(first, last, step, (run, True)))
    params = start(mpjax.get_policy(policy).param_dtype)
    run = fresh = params, init(tx, params)
    stops = [0, *sorted(rng.choice(steps - 30, 25, replace=False).tolist()), steps]
    for first, last in itertools.pairwise(stops):
        restored = serialization.from_bytes(fresh, serialization.to_bytes(run))
        assert_same_bits(advance(restored, first, first + 30), advance(run, first, first + 30))
        run, stayed_finite = advance(restored, first, last)
        assert stayed_finite
    assert is_bad.sum() <= mpjax.stats(run).skipped_total < 0.3 * steps
    assert jnp.abs(run[0]["w"] - goal).max() < 0.05
