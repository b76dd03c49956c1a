"""Counting a tensor's values by exponent on its device, in memory that its size does not change."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mpjax._autocast.matmul import Product
from mpjax._autocast.scaled import quantize
from mpjax._autocast.scaled.axes import contraction_last, operand_axes
from mpjax._autocast.scaled.dot import MX_BLOCK
from mpjax._formats import Format, Precision

# A bin is f32's exponent field: the first holds zeros, and the last what is not finite.
BINS = 256
BIAS = 127
CHUNK = 2**17  # Values. XLA stores a scatter's indices, so a whole tensor's would be a copy of it.

# With half of f16's last place added, the bins from 2**16 hold just what f16 rounds to infinity.
_HALF_PLACE = 1 << 12


@jax.jit
def count_exponents(x: jax.Array) -> jax.Array:
    """How many values of `x` fall in each bin."""
    values = _replicated(x).ravel()
    empty = jnp.zeros_like(values, np.uint32, shape=(BINS,))
    if values.size <= CHUNK:
        return empty.at[_bin(values)].add(1)

    def add_chunk(index: jax.Array, counts: jax.Array) -> jax.Array:
        start = jnp.minimum(index * CHUNK, values.size - CHUNK)  # The last overlaps the one before.
        is_new = start + lax.iota(start.dtype, CHUNK) >= index * CHUNK
        bins = _bin(lax.dynamic_slice_in_dim(values, start, CHUNK))
        return counts.at[bins].add(is_new.astype(np.uint32))

    return lax.fori_loop(0, -(-values.size // CHUNK), add_chunk, empty)


def count_flushed(product: Product, slot: int, operands: list[jax.Array]) -> jax.Array:
    """How many values of an operand a scaled kind rounds to zero, beside larger neighbours."""
    precision, numbers = product.precision, product.params["dimension_numbers"]
    axes = operand_axes(operands[0].ndim, operands[1].ndim, numbers)[slot]
    x, shared = _replicated(operands[slot]).astype(jnp.bfloat16), axes.contracting
    element = Format.E5M2 if slot == product.gradient_operand else Format.E4M3
    if precision is Precision.FP8:
        shared += axes.free
    elif precision in (Precision.MXFP8, Precision.MXFP4):
        x, shared = contraction_last(x, axes, MX_BLOCK)[0].reshape(-1, MX_BLOCK), (1,)
        element = Format.FP4 if precision is Precision.MXFP4 else Format.E4M3
    if precision is Precision.INT8:
        rounded, _ = quantize.to_int8(x, shared)
    else:
        rounded, _ = quantize.to_float(x, shared, element)
    return ((rounded == 0) & (x != 0)).sum(dtype=np.uint32)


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
