"""The int8 matmul."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mpjax._formats.quantizers import INT8_MAX
from mpjax._ops.dot_axes import Axes, Operand, contract, contraction_last, size_of

INT32_TERMS = (2**31 - 1) // INT8_MAX**2  # A longer sum of int8 products can overflow.


def int8_dot(lhs: Operand, rhs: Operand, platform: str | None) -> jax.Array:
    """The product of int8 operands as f32, however long the sum."""
    terms = size_of(lhs[0].shape, lhs[1].contracting)
    if not isinstance(terms, int):  # A symbolic size has no bound.
        lhs, rhs = ((x.astype(jnp.bfloat16), axes) for x, axes in (lhs, rhs))
        return contract(lhs, rhs, np.float32)
    if terms > INT32_TERMS:
        parts = 2 ** math.ceil(math.log2(terms / INT32_TERMS))
        return int8_dot(_split(*lhs, parts), _split(*rhs, parts), platform).sum(0)
    if platform == "cpu":
        # The int8 kernel takes only these layouts, and XLA multiplies any other in int32. Fixing
        # the layout before a transpose too keeps the quantizer out of its slow loop.
        lhs, rhs = _row_major(*lhs), _row_major(*rhs)
        lhs = _row_major(*contraction_last(*lhs))
        if len(rhs[1].contracting) != 1:
            rhs = _row_major(*contraction_last(*rhs))
    return contract(lhs, rhs, np.int32).astype(np.float32)


def _row_major(x: jax.Array, axes: Axes) -> Operand:
    """A reshape resets the layout. `with_layout_constraint` would too, but cannot be exported."""
    return lax.optimization_barrier(x[None])[0], axes


def _split(x: jax.Array, axes: Axes, parts: int) -> Operand:
    """Cuts the contraction into parts, which become the first batch axis."""
    x, axes = contraction_last(x, axes, parts)
    x = x.reshape(*x.shape[:-1], parts, x.shape[-1] // parts)
    return x, Axes((x.ndim - 2, *axes.batch), axes.free, (x.ndim - 1,))
