"""Weights that an update has widened, and the wide ones that are none of its doing."""

import chex
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import mpjax
from tests.optimizer.helpers import apply, full


@pytest.mark.parametrize("rounding", ["compensated", "stochastic", "nearest"])
def test_equinox_apply_updates_gets_the_cure(rounding):
    tx = mpjax.optimizer(optax.sgd(0.25), "bf16/bf16", rounding=rounding)
    model = eqx.nn.MLP(2, 2, 2, 0, dtype=jnp.bfloat16, key=jax.random.key(0))

    @eqx.filter_jit
    def update(model, state):
        params = eqx.filter(model, eqx.is_inexact_array)
        return tx.update(params, state, params)

    updates, state = update(model, tx.init(eqx.filter(model, eqx.is_inexact_array)))
    with pytest.raises(ValueError, match=r"Write optax\.apply_updates"):
        update(eqx.apply_updates(model, updates), state)
    cured = eqx.combine(
        optax.apply_updates(eqx.filter(model, eqx.is_inexact_array), updates), model
    )
    update(cured, state)
    assert cured.layers[0].weight.dtype == jnp.bfloat16


def test_other_wide_weights_still_train():
    tx = mpjax.optimizer(optax.sgd(0.25), "bf16/bf16,rounding=stochastic")
    narrow, wide = full(2, 1, jnp.bfloat16), full(2, 1)
    state = tx.init(narrow)
    apply(tx, wide, state, wide)  # Restored from an f32 checkpoint.
    apply(tx, narrow, state, wide)
    with pytest.warns(UserWarning, match=r"Write optax\.apply_updates"):
        assert apply(tx, wide, state, wide)[0][0] == 0.75
    assert apply(tx, *mpjax.convert(narrow, "f32", tx, state), wide)[0][0] == 0.75


@pytest.mark.cpu
def test_convolutions_widen_one_16_bit_kernel_at_a_time():
    plain = nn.Sequential([layer for _ in range(6) for layer in (nn.Conv(128, (3, 3)), nn.tanh)])
    model = mpjax.wrap(plain, "f32/f16,saved=wide")
    rng = np.random.default_rng(0)
    x = rng.standard_normal((1, 2, 2, 128), np.float32)
    shapes = jax.eval_shape(model.init, jax.random.key(0), x)
    variables = jax.tree.map(lambda s: (rng.standard_normal(s.shape) / 20).astype(s.dtype), shapes)
    state = mpjax.optimizer(optax.sgd(1.0), "f32/f16").init(np.ones(1, np.float16))
    gradient = mpjax.grad(lambda variables, x: model.apply(variables, x).var(), state)
    options = {"xla_allow_excess_precision": False}
    compiled = jax.jit(gradient).lower(variables, x).compile(options)
    assert (
        compiled.memory_analysis().temp_size_in_bytes
        < 3 * variables["params"]["layers_0"]["kernel"].size * 4
    )
    wide = jax.tree.map(lambda leaf: leaf.astype(np.float32), variables)
    expected = jax.jit(jax.grad(lambda variables: plain.apply(variables, x).var()))(wide)
    chex.assert_trees_all_close(compiled(variables, x), expected, atol=1e-6)
