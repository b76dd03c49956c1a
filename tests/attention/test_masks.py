"""Masks of every kind give f32's values and gradients, and are finite just where those are."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mpjax
from mpjax._ops.attention import primitive
from tests.attention.forms import distances, mix, operands, scores, with_gradients
from tests.autocast.checks import error, strict

CASES = {
    "infinite padding": lambda q, k, v, _, real: mix(
        jnp.where(real[:, None, None], scores(q, k), -jnp.inf), v
    ),
    "a term on the weights": lambda q, k, v, bias, _: mix(
        jnp.where(abs(distances(q, k)) < 4, scores(q, k), -1e9), v, lambda w: w + 0.1 * bias
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_in_blocks(name, monkeypatch):
    monkeypatch.setattr(primitive, "block_count", lambda *_: 3)
    fn = CASES[name]
    ours, exact = (
        jax.tree.leaves(strict(with_gradients(f))(*operands(45)))
        for f in (mpjax.autocast(fn, "bf16/f32"), fn)
    )
    for found, wanted in zip(ours, exact, strict=True):
        assert error(found, wanted) < 0.02 if np.any(wanted) else not np.any(found)
