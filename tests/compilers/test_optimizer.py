"""Rounding survives the H100's compiler, which deletes a cast to 16 bits and back.

There is no device, so the optimised program is evaluated in NumPy.
"""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import mpjax
from tests.optimizer.helpers import apply, assert_same_bits, wide
from tests.optimizer.hlo_in_numpy import evaluate

each_storage = pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16], ids=["bf16", "f16"])


def arguments(dtype):
    """Weights from f16's smallest subnormal to 100, and updates far under their last place."""
    size = np.geomspace(2.0**-24, 100, 4096) * np.resize([1, -1], 4096)
    weights = size.astype(dtype)
    return weights, (0.3 * wide(np.spacing(weights))).astype(np.float32)


def on_h100(h100, fn, *args):
    results = evaluate(h100(jax.jit(fn, keep_unused=True), *args).as_text(), jax.tree.leaves(args))
    return jax.tree.structure(jax.eval_shape(fn, *args)).unflatten(results)


@each_storage
def test_the_obvious_residual_does_not_survive(h100, dtype):
    def obvious(weights, updates):
        exact = weights.astype(jnp.float32) + updates
        return exact.astype(dtype), exact - exact.astype(dtype).astype(jnp.float32)

    assert np.all(jax.jit(obvious)(*arguments(dtype))[1])
    assert not on_h100(h100, obvious, *arguments(dtype))[1].any()


@each_storage
@pytest.mark.parametrize("rounding", ["compensated", "stochastic"])
def test_rounding_gives_the_cpus_bits(h100, dtype, rounding):
    tx = mpjax.optimizer(optax.identity(), "f32", rounding=rounding, loss_scale=True)
    weights, updates = arguments(dtype)

    def three_steps(weights, state, updates):
        for _ in range(3):
            weights, state = apply(tx, weights, state, updates)
        return weights, state

    state = jax.device_get(tx.init(weights))
    new, new_state = on_h100(h100, three_steps, weights, state, updates)
    assert_same_bits((new, new_state), jax.jit(three_steps)(weights, state, updates))
    places_moved = (wide(new) - wide(weights)) / wide(np.spacing(weights))
    is_subnormal = np.abs(wide(weights)) < 2.0**-14
    for part in (is_subnormal, ~is_subnormal):
        assert 0.8 < places_moved[part].mean() < 1.01


@pytest.mark.parametrize("target", ["h100", "v5e"])
def test_the_lean_update_holds_no_wide_copy_and_takes_no_branch(request, target):
    tx = mpjax.optimizer(optax.adamw(1e-3), "bf16/bf16", state="int8", loss_scale=True)
    params = [jax.ShapeDtypeStruct((2048, 4096), jnp.bfloat16)] * 8
    grads = [jax.ShapeDtypeStruct((2048, 4096), jnp.float32)] * 8
    step = jax.jit(lambda *arguments: apply(tx, *arguments), donate_argnums=(0, 1))
    compiled = request.getfixturevalue(target)(step, params, jax.eval_shape(tx.init, params), grads)
    assert compiled.memory_analysis().temp_size_in_bytes / (8 * 2048 * 4096) < 3
    assert not re.search(r" conditional\(", compiled.as_text())
