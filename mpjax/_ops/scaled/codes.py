"""Finding a power-of-two scale for wide values, and their f16 codes under it."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from mpjax._formats.rounding import bits_of, from_bits

LARGEST_CODE = 2.0**15
_MANTISSA, _EXPONENT, _TWICE_THE_BIAS = 0x007FFFFF, 0x7F800000, 0x7F000000
_MARGIN = 1 + 2.0**-8  # For the rounding of codes, and of the sum in a norm.


def amax(x: jax.Array, axes: Sequence[int]) -> jax.Array:
    """The largest finite magnitude over `axes`, which are kept. A NaN so spoils no other value."""
    return _finite_magnitude(x).max(tuple(sorted(axes)), keepdims=True, initial=0)


def norm_bound(x: jax.Array, axes: Sequence[int]) -> jax.Array:
    """An upper bound of the finite values' 2-norm over `axes`. A sum of squares could overflow."""
    total = _finite_magnitude(x).sum(tuple(sorted(axes)), keepdims=True)
    return jnp.sqrt(amax(x, axes)) * jnp.sqrt(total)


def scale_for(bound: jax.Array, limit: float = LARGEST_CODE) -> jax.Array:
    """The least power of two under which `bound` is below `limit`. It and its inverse are normal."""
    ratio = jnp.clip(bound * np.float32(_MARGIN / limit), np.float32(2**-126), np.float32(2**126))
    return from_bits((bits_of(ratio) + _MANTISSA) & _EXPONENT)


def inverse(scale: jax.Array) -> jax.Array:
    """The inverse of a power of two, exactly on any device."""
    return from_bits(_TWICE_THE_BIAS - bits_of(scale))


def encode(x: jax.Array, scale: jax.Array) -> jax.Array:
    """The f16 codes of `x`, which is about `codes * scale`."""
    return (x.astype(np.float32) * inverse(scale)).astype(np.float16)


def _finite_magnitude(x: jax.Array) -> jax.Array:
    magnitude = jnp.abs(x.astype(np.float32))
    return jnp.where(magnitude < np.float32(np.inf), magnitude, np.float32(0))
