"""Counting a tensor's values by exponent on its device, in memory that its size does not change."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mpjax._ops.matmul import MatmulSpec
from mpjax._ops.quantized import count_lost
from mpjax._ops.quantized.axes import dot_numbers, operand_axes

# A bin is f32's exponent field: the first holds zeros, and the last what is not finite.
BINS = 256
BIAS = 127
CHUNK = 2**17  # Values. XLA stores a scatter's indices, so a whole tensor's would be a copy of it.

# With half of f16's last place added, the bins from 2**16 hold just what f16 rounds to infinity.
_HALF_PLACE = 1 << 12


@jax.jit
def count_exponents(x: jax.Array) -> jax.Array:
    """How many values of `x` fall in each bin."""
    x = _replicated(x)
    empty = jnp.zeros_like(x, np.uint32, shape=(BINS,))
    if x.size <= CHUNK:
        return empty.at[_bin(x).ravel()].add(1)
    # Chunks are cut along the axes that `x` has, since flattening it can cost a copy too.
    axis = next(a for a in range(x.ndim) if math.prod(x.shape[a + 1 :]) <= CHUNK)
    length, whole = x.shape[axis], x.shape[axis + 1 :]
    step = min(length, CHUNK // math.prod(whole))
    grid, window = (*x.shape[:axis], -(-length // step)), (*[1] * axis, step, *whole)

    def add_chunk(index: jax.Array, counts: jax.Array) -> jax.Array:
        *outer, block = jnp.unravel_index(index, grid)
        start = jnp.minimum(block * step, length - step)  # The last overlaps the one before.
        is_new = start + lax.broadcasted_iota(start.dtype, window, axis) >= block * step
        chunk = lax.dynamic_slice(x, (*outer, start, *[0] * len(whole)), window)
        return counts.at[_bin(chunk).ravel()].add(is_new.ravel().astype(np.uint32))

    return lax.fori_loop(0, math.prod(grid), add_chunk, empty)


def count_flushed(spec: MatmulSpec, slot: int, operands: list[jax.Array]) -> jax.Array:
    """How many values of an operand a quantized format rounds to zero, beside larger neighbours."""
    axes = operand_axes(operands[0].ndim, operands[1].ndim, dot_numbers(spec.params))[slot]
    x = _replicated(operands[slot]).astype(jnp.bfloat16)
    return count_lost(x, axes, spec.precision, slot, spec.gradient_operand)


def _bin(values: jax.Array) -> jax.Array:
    largest = np.finfo(np.float32).max
    magnitude = jnp.minimum(jnp.abs(values), largest).astype(np.float32)
    field = (lax.bitcast_convert_type(magnitude, np.int32) + _HALF_PLACE) >> 23
    return jnp.where(jnp.isfinite(values), jnp.minimum(field, BINS - 2), BINS - 1)


def _replicated(x: jax.Array) -> jax.Array:
    """An explicit mesh has no rule for flattening or scattering what it shards."""
    is_explicit = jax.typeof(x).sharding.mesh.explicit_axes
    return (
        jax.sharding.reshard(x, jax.typeof(x).sharding.update(spec=jax.P())) if is_explicit else x
    )
