"""f16 with f32's range: values are held as f16 codes under power-of-two scales.

A value of type f16 has a cotangent of type f16, with no scale. So a program keeps its values wide,
and codes exist only inside a lowering (`matmul/f16.py`) or in what is saved (`copies.py`).
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mpjax._formats.rounding import EXPONENT_MASK, OCTAVE, bits_of, from_bits, inverse

LARGEST_CODE = 2.0**15
_LEAST_SCALE = np.float32(2**-126)
_MARGIN = 1 + 2.0**-8  # For the rounding of codes, and of an amax to bf16.


def amax(x: jax.Array, axes: Sequence[int]) -> jax.Array:
    """The largest finite magnitude over `axes`, which are kept. A NaN so spoils no other value."""
    return _finite_magnitude(x).max(tuple(sorted(axes)), keepdims=True, initial=0)


def total(x: jax.Array, axes: Sequence[int]) -> jax.Array:
    """The sum of the finite magnitudes over `axes`, which are kept."""
    return _finite_magnitude(x).sum(tuple(sorted(axes)), keepdims=True)


def scale_for(bound: jax.Array, limit: float = LARGEST_CODE) -> jax.Array:
    """The least power of two under which `bound` is below `limit`, within f32's range."""
    ratio = jnp.clip(bound * np.float32(_MARGIN / limit), _LEAST_SCALE, np.float32(2**126))
    return from_bits((bits_of(ratio) + (OCTAVE - 1)) & EXPONENT_MASK)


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
    doubled = (bits_of(x.astype(np.float32)) & (2**31 - 1)) + OCTAVE
    return from_bits(jnp.maximum(doubled, OCTAVE) - OCTAVE)
