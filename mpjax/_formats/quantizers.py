"""Splitting a bf16 tensor into narrow values and the scales that bring them back.

The scale is f32, and keeps the `shared` axes at size 1.
`shared` may also be a function, which gives for each magnitude the largest that shares its scale.
What is not finite shows as NaN in the values or as infinity in the scale, so it reaches the result.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mpjax._formats.rounding import EXPONENT_MASK, OCTAVE, bits_of, from_bits, inverse

Shared = tuple[int, ...] | Callable[[jax.Array], jax.Array]

INT8_MAX = 127
_F32 = np.finfo(np.float32)
_F32_MANTISSA = 23
_BF16_MAGNITUDE, _BF16_INFINITY = 0x7FFF, 0x7F80


class Quantized(NamedTuple):
    """A tensor as the product of its fields. Floats are held as f32."""

    values: jax.Array
    scale: jax.Array
    block_scales: Any = None


class Quantizer(NamedTuple):
    """How one operand of a matmul is quantized.

    Attributes:
        function: One of this module's.
        dtype: That of the values.
        by_row: Whether each row has a scale, and not the whole tensor one.
        block: If set, so many values of a row share a block scale, and are `function`'s last axis.
        scale_dtype: What holds a block's scale, or else the scale.
        rotation: How many values of a row a Hadamard matrix mixes first.
    """

    function: Callable[[jax.Array, Shared, Any], Quantized]
    dtype: Any
    by_row: bool = False
    block: int = 0
    scale_dtype: Any = jnp.float8_e8m0fnu
    rotation: int = 1

    def __call__(self, x: jax.Array, shared: Shared) -> Quantized:
        return self.function(x, shared, self.dtype)

    def amax(self, x: jax.Array, shared: tuple[int, ...]) -> jax.Array:
        """The largest magnitudes, from which a format with no blocks takes its scales."""
        return _amax(x, shared, self.dtype)


def to_int8(x: jax.Array, shared: Shared, dtype: Any) -> Quantized:
    """Scales each largest magnitude to 127, and rounds to whole numbers."""
    largest = _amax(x, shared, dtype)
    scale = jnp.maximum(largest * (1 / INT8_MAX), _F32.smallest_normal)
    # Ratios of bf16 values often tie. The nudge sends them away from zero, where otherwise each
    # platform's error in division would choose, and is too small to move any other.
    return Quantized(jnp.rint(widen(x) * ((1 + 2**-19) / scale)).astype(dtype), scale)


def to_float(x: jax.Array, shared: Shared, dtype: Any) -> Quantized:
    """Scales by the smallest power of two that clips nothing, and rounds to `dtype`.

    A power of two costs a float format no precision, and multiplying by it is exact in any dtype
    and any order. So every platform gets the same values, wherever it applies the scale.
    """
    largest = _amax(x, shared, dtype)
    one, limit = (int(np.float32(value).view(np.int32)) for value in (1, jnp.finfo(dtype).max))
    exponent = (bits_of(largest) - limit + OCTAVE - 1) >> _F32_MANTISSA
    exponent = jnp.maximum(exponent, -126) << _F32_MANTISSA
    scale = jnp.where(largest == np.inf, largest, from_bits(one + exponent))
    return Quantized(_round_in_range(widen(x) * from_bits(one - exponent), dtype), scale)


def to_mx(x: jax.Array, shared: Shared, dtype: Any) -> Quantized:
    """`to_float` for each block. The tensor's own scale is 1."""
    values, block_scales, _ = to_float(x, (-1,), dtype)
    return Quantized(values, jnp.ones((1,) * x.ndim, np.float32), block_scales)


def to_closest_mx(x: jax.Array, shared: Shared, dtype: Any) -> Quantized:
    """`to_mx`, but with half the scale wherever that, for all its clipping, errs less."""
    values, one, scale = to_mx(x, shared, dtype)
    scaled = widen(x) * inverse(scale)
    limit = np.float32(jnp.finfo(dtype).max)
    finer = _round_in_range(jnp.clip(2 * scaled, -limit, limit), dtype)
    gain = jnp.square(values - scaled) - jnp.square(finer / 2 - scaled)
    is_closer = (gain.sum(-1, keepdims=True) > 0) & (scale > _F32.smallest_normal)
    values = jnp.where(is_closer, finer, values)
    return Quantized(values, one, jnp.where(is_closer, scale / 2, scale))


def to_nvfp4(x: jax.Array, shared: Shared, dtype: Any) -> Quantized:
    """A block's e4m3 scale takes its amax to 6, and the tensor's takes the largest of those to 448.

    The tensor's scale is no power of two, so it multiplies the matmul's result.
    """
    limit, scale_limit = (np.float32(jnp.finfo(each).max) for each in (dtype, jnp.float8_e4m3fn))
    amaxes = _largest_magnitude(x, (-1,), if_not_finite=np.inf)
    amax = _largest_magnitude(x, shared, if_not_finite=0.0)
    least = _F32.smallest_normal * 2**9  # Times any block scale, it is still normal.
    scale = jnp.maximum(amax * (1 / float(limit * scale_limit)), least)
    block_scales = _round_in_range(_ratio(amaxes, limit * scale), jnp.float8_e4m3fn)
    ratios = _ratio(widen(x), jnp.where(block_scales > 0, block_scales, np.float32(1)) * scale)
    values = _round_in_range(jnp.clip(ratios, -limit, limit), dtype)
    return Quantized(values, scale, jnp.where(amaxes == np.inf, np.float32(np.nan), block_scales))


def _ratio(x: jax.Array, scale: jax.Array) -> jax.Array:
    """Ratios of bf16 values often tie, and otherwise miss a tie by 2**-15 or more.

    Without its last bits, a ratio is the same whatever a platform's error in division.
    """
    return lax.reduce_precision(x / scale, exponent_bits=8, mantissa_bits=18)


def _amax(x: jax.Array, shared: Shared, dtype: Any) -> jax.Array:
    """One bad example should not spoil the others that share its scale, if `dtype` has a NaN."""
    return _largest_magnitude(x, shared, np.inf if dtype in (jnp.int8, jnp.float4_e2m1fn) else 0.0)


def _largest_magnitude(x: jax.Array, shared: Shared, if_not_finite: float) -> jax.Array:
    # The CPU's maximum drops NaN in some releases. It stores `magnitude`, so that stays narrow.
    bits = lax.bitcast_convert_type(x, np.uint16) & _BF16_MAGNITUDE
    instead = np.array(if_not_finite, jnp.bfloat16).view(np.uint16)
    bits = jnp.where(bits < _BF16_INFINITY, bits, instead)
    magnitude = lax.bitcast_convert_type(bits, jnp.bfloat16)
    if callable(shared):
        return shared(magnitude.astype(np.float32))
    return magnitude.max(shared, keepdims=True, initial=0).astype(np.float32)


def clipped(x: jax.Array, limit: jax.Array) -> jax.Array:
    """bf16 values, with those that are finite held within `limit`. On the bits, as `widen` is."""
    bits, most = (lax.bitcast_convert_type(v.astype(x.dtype), np.uint16) for v in (x, limit))
    size = bits & _BF16_MAGNITUDE
    is_past = (size > most) & (size < _BF16_INFINITY)
    return lax.bitcast_convert_type(jnp.where(is_past, bits - size + most, bits), x.dtype)


def widen(x: jax.Array) -> jax.Array:
    """bf16 as f32. Given a cast, the GPU compiler would drop the one to bf16 and store f32."""
    return from_bits(lax.bitcast_convert_type(x, np.uint16).astype(np.int32) << 16)


def _round_in_range(x: jax.Array, dtype: Any) -> jax.Array:
    """`Format.round` in a third of the operations, for values that cannot overflow.

    Adding a number whose last place is the format's step pushes the rest out of the f32.
    """
    info = jnp.finfo(dtype)
    binade = jnp.maximum(from_bits(bits_of(x) & EXPONENT_MASK), float(info.smallest_normal))
    offset = binade * (1.5 * float(info.eps) / float(_F32.eps))
    return (x + offset) - offset
