"""Splitting a bf16 tensor into narrow values and the scales that bring them back.

Each function returns `(values, scale)`. The scale is f32, and keeps the `shared` axes at size 1.
`shared` may also be a function, which gives for each magnitude the largest that shares its scale.
What is not finite shows as NaN in the values or as infinity in the scale, so it reaches the result.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mpjax._formats import Format

Shared = tuple[int, ...] | Callable[[jax.Array], jax.Array]

INT8_MAX = 127
_F32_MANTISSA = 23
_F32_EXPONENT_MASK = 0xFF << _F32_MANTISSA


def to_int8(x: jax.Array, shared: Shared) -> tuple[jax.Array, jax.Array]:
    """Scales each largest magnitude to 127, and rounds to whole numbers."""
    largest = _largest_magnitude(x, shared, if_not_finite=np.inf)
    scale = jnp.maximum(largest * (1 / INT8_MAX), Format.FP32.smallest_normal)
    # Ratios of bf16 values often tie. The nudge sends them away from zero, where otherwise each
    # platform's error in division would choose, and is too small to move any other.
    return jnp.rint(widen(x) * ((1 + 2**-19) / scale)).astype(np.int8), scale


def to_float(x: jax.Array, shared: Shared, fmt: Format) -> tuple[jax.Array, jax.Array]:
    """Scales by the smallest power of two that clips nothing, and rounds to `fmt`, held as f32.

    A power of two costs a float format no precision, and multiplying by it is exact in any dtype
    and any order. So every platform gets the same values, wherever it applies the scale.
    """
    # One bad example should not spoil the others that share its scale, but fp4 has no NaN.
    largest = _largest_magnitude(x, shared, if_not_finite=np.inf if fmt is Format.FP4 else 0.0)
    one, limit = (int(np.float32(value).view(np.int32)) for value in (1, fmt.max))
    exponent = (_bits(largest) - limit + (1 << _F32_MANTISSA) - 1) >> _F32_MANTISSA
    exponent = jnp.maximum(exponent, -126) << _F32_MANTISSA
    scale = jnp.where(largest == np.inf, largest, _float(one + exponent))
    return _round_in_range(widen(x) * _float(one - exponent), fmt), scale


def to_closest_float(
    x: jax.Array, shared: tuple[int, ...], fmt: Format
) -> tuple[jax.Array, jax.Array]:
    """`to_float`, but with half the scale wherever that, for all its clipping, errs less."""
    values, scale = to_float(x, shared, fmt)
    scaled = widen(x) * _float((2 * 127 << _F32_MANTISSA) - _bits(scale))  # Exactly 1 / scale.
    limit = np.float32(fmt.max)
    finer = _round_in_range(jnp.clip(2 * scaled, -limit, limit), fmt)
    gain = jnp.square(values - scaled) - jnp.square(finer / 2 - scaled)
    is_closer = (gain.sum(shared, keepdims=True) > 0) & (scale > Format.FP32.smallest_normal)
    return jnp.where(is_closer, finer, values), jnp.where(is_closer, scale / 2, scale)


def to_e8m0(scale: jax.Array) -> jax.Array:
    """A power of two as e8m0, which is f32's exponent field. Infinity becomes NaN."""
    field = (_bits(scale) >> _F32_MANTISSA).astype(np.uint8)
    return lax.bitcast_convert_type(field, Format.E8M0.dtype)


def carrier(platform: str | None) -> np.dtype:
    """The dtype that multiplies fastest where a format is emulated. Either holds it exactly."""
    return np.dtype(np.float32 if platform in ("cpu", None) else jnp.bfloat16)


def _largest_magnitude(x: jax.Array, shared: Shared, if_not_finite: float) -> jax.Array:
    # The CPU's maximum drops NaN in some releases. It stores `magnitude`, so that stays narrow.
    bits = lax.bitcast_convert_type(x, np.uint16) & 0x7FFF
    infinity, instead = (np.array(v, jnp.bfloat16).view(np.uint16) for v in (np.inf, if_not_finite))
    magnitude = lax.bitcast_convert_type(jnp.where(bits < infinity, bits, instead), jnp.bfloat16)
    if callable(shared):
        return shared(magnitude.astype(np.float32))
    return magnitude.max(shared, keepdims=True, initial=0).astype(np.float32)


def widen(x: jax.Array) -> jax.Array:
    """bf16 as f32. Given a cast, the GPU compiler would drop the one to bf16 and store f32."""
    return _float(lax.bitcast_convert_type(x, np.uint16).astype(np.int32) << 16)


def _round_in_range(x: jax.Array, fmt: Format) -> jax.Array:
    """`fmt.round` in a third of the operations, for values that cannot overflow.

    Adding a number whose last place is the format's step pushes the rest out of the f32.
    """
    binade = jnp.maximum(_float(_bits(x) & _F32_EXPONENT_MASK), fmt.smallest_normal)
    offset = binade * (1.5 * fmt.eps / Format.FP32.eps)
    return (x + offset) - offset


def _bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, np.int32)


def _float(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, np.float32)
