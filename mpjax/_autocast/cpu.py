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
    batch, rows, inner = ([lhs.shape[axis] for axis in axes] for axes in left)
    columns = [rhs.shape[axis] for axis in right.free]
    flat = lhs.transpose(*left.batch, *left.free, *left.contracting)
    flat = lax.optimization_barrier(flat.reshape(*batch, math.prod(rows), math.prod(inner)))
    other = rhs.transpose(*right.batch, *right.contracting, *right.free)
    other = other.reshape(*batch, math.prod(inner), math.prod(columns))
    leading = tuple(range(len(batch)))
    numbers = (((len(batch) + 1,), (len(batch),)), (leading, leading))
    result = product.bind_stock(
        flat, other, dimension_numbers=numbers, preferred_element_type=_F32, out_sharding=None
    )
    return lax.optimization_barrier(result).reshape(*batch, *rows, *columns)


def _can_be_flattened(x: jax.Array) -> bool:
    """Under an explicit mesh, a reshape may not merge a sharded axis."""
    return not jax.typeof(x).sharding.mesh.explicit_axes
