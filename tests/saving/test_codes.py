"""The 8-bit form of a saved activation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mpjax._ops.copies import INT8, Copy
from tests.autocast.checks import error, normal, strict


def round_trip(x, axes=(1,), is_centred=False):
    copy = Copy(x.shape, axes, is_centred, INT8)
    return np.asarray(strict(lambda x: copy.restore(copy.save(x), jax.typeof(x)))(x))


def linear_codes(x):
    step = np.abs(x).max(-1, keepdims=True) / 127
    return np.round(x / step) * step


@pytest.mark.parametrize("scale", [1e-25, 1e-4, 1, 6e4, 1e30])
def test_any_magnitude_comes_back_within_a_percent(scale):
    x = normal(64, 256, scale=scale)
    assert error(round_trip(x), x) < 0.01


def test_each_row_has_its_own_scale():
    sizes = np.float32(10.0) ** np.arange(-16, 16)[:, None].astype(np.float32)
    x = normal(32, 256)
    assert error(round_trip(x * sizes) / sizes, x) < 0.01


@pytest.mark.parametrize("factor", [100, 1e4])
def test_an_outlier_channel_leaves_the_others_their_digits(factor):
    x = normal(64, 256)
    x[:, 7] *= factor
    others, restored = np.arange(256) != 7, round_trip(x)
    assert error(restored[:, others], x[:, others]) < 0.05
    assert error(restored[:, 7], x[:, 7]) < 0.03
    assert error(linear_codes(x)[:, others], x[:, others]) > 0.15


def test_rounding_is_unbiased():
    x = np.abs(normal(256, 256))
    assert abs(round_trip(x).mean() / x.mean() - 1) < 1e-3


@pytest.mark.parametrize("is_centred", [False, True])
def test_zeros_stay_zeros(is_centred):
    x = normal(4, 64)
    x[1] = 0
    assert not round_trip(x, is_centred=is_centred)[1].any()
    assert not round_trip(np.maximum(x, 0))[x <= 0].any()


def test_what_is_not_finite_stays_so_and_spoils_nothing_else():
    x = normal(4, 64)
    x[0, 0], x[1, 1], x[2, 2], x[3] = np.inf, -np.inf, np.nan, np.inf
    restored, is_finite = round_trip(x), np.isfinite(x)
    np.testing.assert_array_equal(restored[~is_finite], x[~is_finite])
    assert error(restored[is_finite], x[is_finite]) < 0.01


def test_a_norm_keeps_the_digits_of_an_offset_row_and_of_a_small_column():
    x = normal(64, 256)
    assert error(round_trip(x + 100, is_centred=True) - 100, x) < 0.01
    sizes = np.logspace(-4, 4, 256, dtype=np.float32)
    assert error(round_trip(x * sizes, axes=(0,), is_centred=True) / sizes, x) < 0.01


def test_a_row_of_256_takes_about_a_byte_a_value():
    saved = jax.eval_shape(Copy((64, 256), (1,), False, INT8).save, jnp.ones((64, 256)))
    assert sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(saved)) < 1.02 * 64 * 256
