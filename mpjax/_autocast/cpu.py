"""The form in which XLA's CPU back end gives a 16-bit product its fastest kernel."""

import math
from typing import Any

import jax
import numpy as np
from jax import lax

from mpjax._autocast.compat import CPU_WIDENS_NARROW_RESULTS
from mpjax._autocast.matmul import Product
from mpjax._autocast.scaled.axes import operand_axes
from mpjax._formats import Precision

_F32 = np.dtype(np.float32)


def multiply(product: Product, has_bf16: bool, lhs: Any, rhs: Any, *rest: Any) -> jax.Array:
    """`product` in 16 bits, for a CPU with or without bf16 instructions."""
    lhs, rhs = lhs.astype(product.operand_dtype), rhs.astype(product.operand_dtype)
    written = _F32
    if product.stock is lax.dot_general_p and product.precision is Precision.BF16:
        if has_bf16 and _can_be_flattened(lhs) and _can_be_flattened(rhs):
            return _native_dot(product, lhs, rhs).astype(product.out_dtype)
        if not has_bf16 and CPU_WIDENS_NARROW_RESULTS:
            written = product.operand_dtype  # XLA then runs f32's kernel, and not an emulation.
    result = product.bind_stock(lhs, rhs, *rest, preferred_element_type=written)
    return result.astype(product.out_dtype)


def _native_dot(product: Product, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    """The bf16 kernel takes a left operand whose contracting axis is last, and writes f32.

    The barriers stop XLA from folding a neighbouring transpose into the dot, which would move
    that axis again.
    """
    left, right = operand_axes(lhs.ndim, rhs.ndim, product.params["dimension_numbers"])
    batch, rows = ([lhs.shape[axis] for axis in axes] for axes in (left.batch, left.free))
    columns = [rhs.shape[axis] for axis in right.free]
    is_by_column = rhs.ndim - 1 in right.contracting  # The kernel takes either orientation.
    rhs_groups = (
        (right.free, right.contracting) if is_by_column else (right.contracting, right.free)
    )
    leading = (0,) if batch else ()
    first = len(leading)
    result = product.bind_stock(
        _matrices(lhs, left.batch, left.free, left.contracting),
        _matrices(rhs, right.batch, *rhs_groups),
        dimension_numbers=(((first + 1,), (first + is_by_column,)), (leading, leading)),
        preferred_element_type=_F32,
        out_sharding=None,
    )
    return lax.optimization_barrier(result).reshape(*batch, *rows, *columns)


def _matrices(x: jax.Array, batch: tuple[int, ...], *sides: tuple[int, ...]) -> jax.Array:
    """`x` as one matrix or one stack of them, behind a barrier."""
    groups = (batch, *sides) if batch else sides
    shape = [math.prod(x.shape[axis] for axis in group) for group in groups]
    return lax.optimization_barrier(x.transpose(*batch, *sides[0], *sides[1]).reshape(shape))


def _can_be_flattened(x: jax.Array) -> bool:
    """Under an explicit mesh, a reshape may not merge a sharded axis."""
    return not jax.typeof(x).sharding.mesh.explicit_axes
