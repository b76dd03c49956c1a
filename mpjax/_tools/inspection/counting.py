"""Counting a tensor's values by exponent on its device, in memory that its size does not change."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mpjax._ops.dot_axes import dot_numbers, operand_axes, sides_of
from mpjax._ops.matmul import RESULT, MatmulSpec
from mpjax._ops.quantized import count_lost
from mpjax._ops.scaled import amax

# A bin is f32's exponent field: the first holds zeros, and the last what is not finite.
BINS = 256
BIAS = 127
CHUNK = 2**17  # Values. XLA stores a scatter's indices, so a whole tensor's would be a copy of it.

# With half of f16's last place added, the bins from 2**16 hold just what f16 rounds to infinity.
_HALF_PLACE = 1 << 12
# A layer's largest code is under 2**15, and f16 rounds what is under 2**-25 to zero.
_OCTAVES = 40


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


@functools.partial(jax.jit, static_argnums=(0, 1))
def count_flushed_in_f16(
    spec: MatmulSpec, slot: int, operands: list[jax.Array], counts: jax.Array
) -> jax.Array:
    """The same for an f16 matmul, whose scales are for each row, or for a whole weight.

    `counts` are the operand's bins. A large activation is judged by evenly spaced tokens.
    """
    x, side = _replicated(operands[slot]), sides_of(spec.params, *map(jnp.ndim, operands[:2]))[slot]
    is_grouped = any(spec.params.get(f"{name}_group_count", 1) > 1 for name in ("feature", "batch"))
    is_balanced = spec.weight is None and spec.scores != RESULT
    if is_balanced or is_grouped or not x.size:
        return jnp.uint32(0)
    shared: dict[int | None, tuple[int, ...]] = {
        slot: (*side.free, *side.summed),
        RESULT: (*side.free, *side.window),
    }
    axes = shared.get(spec.weight, side.summed)
    tokens = () if slot == spec.weight else set(range(x.ndim)).difference(axes)

    def count(values: jax.Array) -> jax.Array:
        if tokens:
            axis = max(tokens, key=x.shape.__getitem__)
            values = lax.slice_in_dim(values, 0, None, max(x.size // CHUNK, 1), axis)
        is_flushed = (values != 0) & (jnp.abs(values) < amax(values, axes) * 2.0**-_OCTAVES)
        return jnp.round(is_flushed.mean(dtype=np.float32) * float(x.size)).astype(np.uint32)

    # The branch also keeps XLA from fusing the sample with what made `x`, and holding that longer.
    is_filled = counts[1:-1] > 0
    span = len(is_filled) - 1 - is_filled[::-1].argmax() - is_filled.argmax()
    return lax.cond(span >= _OCTAVES, count, lambda x: jnp.zeros_like(x, np.uint32, shape=()), x)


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
