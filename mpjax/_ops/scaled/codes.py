"""Finding a power-of-two scale for wide values, and their f16 codes under it."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mpjax._formats.rounding import bits_of, from_bits

LARGEST_CODE = 2.0**15
_MANTISSA, _EXPONENT, _TWICE_THE_BIAS = 0x007FFFFF, 0x7F800000, 0x7F000000
_OCTAVE = _MANTISSA + 1
_MARGIN = 1 + 2.0**-8  # For the rounding of codes, and of the sum in a norm.


def amax(x: jax.Array, axes: Sequence[int]) -> jax.Array:
    """The largest finite magnitude over `axes`, which are kept. A NaN so spoils no other value."""
    return _finite_magnitude(x).max(tuple(sorted(axes)), keepdims=True, initial=0)


def norm_bound(x: jax.Array, axes: Sequence[int]) -> jax.Array:
    """An upper bound of the finite values' 2-norm over `axes`. A sum of squares could overflow."""
    magnitude, zero = _finite_magnitude(x), np.float32(0)
    largest, total = lax.reduce(
        (magnitude, magnitude), (zero, zero), _largest_and_total, sorted(axes)
    )
    return lax.expand_dims(jnp.sqrt(largest) * jnp.sqrt(total), sorted(axes))


def _largest_and_total(first: Any, second: Any) -> tuple[jax.Array, jax.Array]:
    return lax.max(first[0], second[0]), first[1] + second[1]


def scale_for(bound: jax.Array, limit: float = LARGEST_CODE) -> jax.Array:
    """The least power of two under which `bound` is below `limit`, within f32's range."""
    ratio = jnp.clip(bound * np.float32(_MARGIN / limit), np.float32(2**-126), np.float32(2**126))
    return from_bits((bits_of(ratio) + _MANTISSA) & _EXPONENT)


def inverse(scale: jax.Array) -> jax.Array:
    """The inverse of a power of two, exactly on any device."""
    return from_bits(_TWICE_THE_BIAS - bits_of(scale))


def encode(x: jax.Array, scale: jax.Array) -> jax.Array:
    """The f16 codes of `x`, which is about `codes * scale`."""
    return (x.astype(np.float32) * inverse(scale)).astype(np.float16)


def _finite_magnitude(x: jax.Array) -> jax.Array:
    """`abs(x)`, with zero for a NaN or an infinity, whose bits overflow into the sign here.

    With a comparison and a choice `x` is read twice, and a GPU's compiler then writes it out wide.
    """
    doubled = (bits_of(x.astype(np.float32)) & (_EXPONENT | _MANTISSA)) + _OCTAVE
    return from_bits(jnp.maximum(doubled, _OCTAVE) - _OCTAVE)
