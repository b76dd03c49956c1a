"""Rounding to bf16 and f16, in integers.

Number a 16-bit format's values in order, with zero at 0. A wide value's *position* is its place on
that line, in int32 fixed point with 16 fractional bits. The whole part is the stored weight and
the fraction is the compensation, so every kind of rounding is an addition and a mask. Subnormals
and powers of two need no special care, and there is no pair of casts for a compiler to delete, as
the GPU's does.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mpjax._formats.rounding import bits_of, from_bits
from mpjax._optimizer.noise import random_bits

FRACTION_BITS = 16

_MAGNITUDE = 0x7FFFFFFF
_SIGN = -(2**31)
_F16_SMALLEST_NORMAL = 2.0**-14
_F16_REBIAS = (127 - 15) << 23
_ONE_BINADE = 1 << 23
_F16_SPARE_BITS = 3  # f16 drops 13 bits of an f32, and a position has room for 16.


def is_16_bit(dtype: Any) -> bool:
    return dtype in (jnp.bfloat16, jnp.float16)


def position_of(value: jax.Array, dtype: Any) -> jax.Array:
    """The position of a wide value, held within the finite values of `dtype`."""
    bits = bits_of(value.astype(jnp.float32))
    largest = int(np.float32(jnp.finfo(dtype).max).view(np.int32))
    size = jnp.minimum(bits & _MAGNITUDE, largest)
    if dtype == jnp.float16:
        # The subnormals are spaced like the first normal binade, so count them there.
        lifted = bits_of(from_bits(size) + _F16_SMALLEST_NORMAL) - _ONE_BINADE
        size = jnp.where(size < _F16_REBIAS + _ONE_BINADE, lifted, size)
        size = (size - _F16_REBIAS) << _F16_SPARE_BITS
    return jnp.where(bits < 0, -size, size)


def value_at(position: jax.Array, dtype: Any) -> jax.Array:
    """The f32 value at a position."""
    size = jnp.abs(position)
    if dtype == jnp.float16:
        size = (size >> _F16_SPARE_BITS) + _F16_REBIAS
        lowered = bits_of(from_bits(size + _ONE_BINADE) - _F16_SMALLEST_NORMAL)
        size = jnp.where(size < _F16_REBIAS + _ONE_BINADE, lowered, size)
    return from_bits(size | (position & _SIGN))


def _dropped_bits(compensation_dtype: Any) -> int:
    return FRACTION_BITS - jnp.iinfo(compensation_dtype).bits


def join(weight: jax.Array, compensation: jax.Array) -> jax.Array:
    """The f32 value that a 16-bit weight and its compensation stand for."""
    bits = jax.lax.bitcast_convert_type(weight, jnp.int16).astype(jnp.int32)
    whole = jnp.where(bits < 0, -(bits & 0x7FFF), bits) << FRACTION_BITS
    fraction = compensation.astype(jnp.int32) << _dropped_bits(compensation.dtype)
    value = value_at(whole + fraction, weight.dtype)
    is_finite = (bits & 0x7FFF) < int(np.array(np.inf, weight.dtype).view(np.int16))
    wide = weight.astype(jnp.float32)
    return straight_through(jnp.where(is_finite, value, wide), wide)


def split(
    position: jax.Array, compensation_dtype: Any, key: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The nearest whole position and the rest, which is rounded stochastically if to 8 bits."""
    dropped = _dropped_bits(compensation_dtype)
    if dropped:
        position = (position + random_bits(key, position.shape, dropped)) >> dropped << dropped
    whole = _floor(position + (1 << FRACTION_BITS - 1))
    return whole, ((position - whole) >> dropped).astype(compensation_dtype)


def round_stochastically(position: jax.Array, key: jax.Array) -> jax.Array:
    return _floor(position + random_bits(key, position.shape, FRACTION_BITS))


def round_to_even(position: jax.Array) -> jax.Array:
    is_odd = (position >> FRACTION_BITS) & 1
    return _floor(position + ((1 << FRACTION_BITS - 1) - 1) + is_odd)


@jax.custom_jvp
def straight_through(rounded: jax.Array, source: jax.Array) -> jax.Array:
    """`rounded`, with the derivative of `source`, as a cast would have. Integer work has none."""
    return rounded


@straight_through.defjvp
def _straight_through_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return straight_through(*primals), tangents[1]


def _floor(position: jax.Array) -> jax.Array:
    return position & -(1 << FRACTION_BITS)
