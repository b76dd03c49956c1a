"""Finding a power-of-two scale for wide values, and their f16 codes under it."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mpjax._formats.rounding import bits_of, from_bits

LARGEST_CODE = 2.0**15
_MANTISSA, _EXPONENT, _TWICE_THE_BIAS = 0x007FFFFF, 0x7F800000, 0x7F000000
_OCTAVE = _MANTISSA + 1
_LEAST_SCALE = np.float32(2**-126)
_MARGIN = 1 + 2.0**-8  # For the rounding of codes, and of a peak to bf16.


def amax(x: jax.Array, axes: Sequence[int]) -> jax.Array:
    """The largest finite magnitude over `axes`, which are kept. A NaN so spoils no other value."""
    return _finite_magnitude(x).max(tuple(sorted(axes)), keepdims=True, initial=0)


def total(x: jax.Array, axes: Sequence[int]) -> jax.Array:
    """The sum of the finite magnitudes over `axes`, which are kept."""
    return _finite_magnitude(x).sum(tuple(sorted(axes)), keepdims=True)


def scale_for(bound: jax.Array, limit: float = LARGEST_CODE) -> jax.Array:
    """The least power of two under which `bound` is below `limit`, within f32's range."""
    ratio = jnp.clip(bound * np.float32(_MARGIN / limit), _LEAST_SCALE, np.float32(2**126))
    return from_bits((bits_of(ratio) + _MANTISSA) & _EXPONENT)


def inverse(scale: jax.Array) -> jax.Array:
    """The inverse of a power of two, exactly on any device."""
    return from_bits(_TWICE_THE_BIAS - bits_of(scale))


def divided(x: jax.Array, scale: jax.Array) -> jax.Array:
    """`x / scale` in f32, or zero under the least scale, which is that of zeros.

    XLA may multiply a constant factor of `x` with the inverse first, and that one would overflow.
    """
    return x.astype(np.float32) * jnp.where(scale > _LEAST_SCALE, inverse(scale), np.float32(0))


def encode(x: jax.Array, scale: jax.Array) -> jax.Array:
    """The f16 codes of `x`, which is about `codes * scale`. Only a NaN or an infinity gives NaN.

    A compiler may compute a value once for the search and once for this, with other roundings. A
    row that cancels to zero in the first then need not in the second.
    """
    x, limit = divided(x, scale), np.float32(LARGEST_CODE)
    return (lax.clamp(-limit, x, limit) + 0 * x).astype(np.float16)


def _finite_magnitude(x: jax.Array) -> jax.Array:
    """`abs(x)`, with zero for a NaN or an infinity, whose bits overflow into the sign here.

    With a comparison and a choice `x` is read twice, and a GPU's compiler then writes it out wide.
    """
    doubled = (bits_of(x.astype(np.float32)) & (_EXPONENT | _MANTISSA)) + _OCTAVE
    return from_bits(jnp.maximum(doubled, _OCTAVE) - _OCTAVE)
