"""Weights that an update has widened, and the wide ones that are none of its doing."""

import equinox as eqx
import jax
import jax.numpy as jnp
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
