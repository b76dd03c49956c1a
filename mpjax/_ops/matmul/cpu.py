"""The form in which XLA's CPU back end gives a 16-bit matmul its fastest kernel."""

from typing import Any

import jax
import numpy as np
from jax import lax

from mpjax._formats import Format, Precision
from mpjax._jaxpr.compat import CPU_TAKES_TRANSPOSED_BF16, CPU_WIDENS_NARROW_RESULTS
from mpjax._ops.dot_axes import Axes, merged, operand_axes
from mpjax._ops.matmul.spec import MatmulSpec

_F32 = np.dtype(np.float32)


def multiply(
    spec: MatmulSpec, lhs: Any, rhs: Any, *rest: Any, has_bf16: bool, is_sharded: bool
) -> jax.Array:
    """`spec` in 16 bits, for a CPU with or without bf16 instructions."""
    lhs, rhs = (x.astype(spec.precision.jax_dtype) for x in (lhs, rhs))
    written = _F32
    if spec.base is lax.dot_general_p and spec.precision is Precision.BF16:
        prefers_f32 = not has_bf16 and CPU_WIDENS_NARROW_RESULTS
        if prefers_f32 and spec.out_dtype == spec.operand_dtype:
            written = spec.operand_dtype  # XLA then runs f32's kernel, and not an emulation.
        # Merging a sharded axis into another would gather it. Left in bf16, the operands may end
        # in a form for which XLA has no kernel.
        elif prefers_f32 and is_sharded:
            lhs, rhs = (Format.BF16.round(x.astype(_F32)) for x in (lhs, rhs))
        elif (has_bf16 or prefers_f32) and _can_be_flattened(lhs) and _can_be_flattened(rhs):
            return _matrix_dot(spec, has_bf16, lhs, rhs).astype(spec.out_dtype)
    result = spec.bind_base(lhs, rhs, *rest, preferred_element_type=written)
    return result.astype(spec.out_dtype)


def _matrix_dot(spec: MatmulSpec, has_bf16: bool, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    """The bf16 kernel takes matrices and writes f32.

    An older one needs the left operand's contracting axis last, and barriers stop XLA from folding
    a neighbouring transpose into the dot, which would move that axis again. Where the kernel is an
    emulation, the axis goes first instead. XLA then widens the operands for f32's kernel, and only
    afterwards folds the transpose away.
    """
    left, right = operand_axes(lhs.ndim, rhs.ndim, spec.params["dimension_numbers"])
    batch, rows = ([lhs.shape[axis] for axis in axes] for axes in (left.batch, left.free))
    columns = [rhs.shape[axis] for axis in right.free]
    is_free = has_bf16 and CPU_TAKES_TRANSPOSED_BF16 and not batch  # Stacks gain nothing by it.
    is_by_row = not is_free or lhs.ndim - 1 in left.contracting
    is_by_column = rhs.ndim - 1 in right.contracting  # Every kernel takes either orientation.
    lhs, rhs = _matrices(lhs, left, is_by_row), _matrices(rhs, right, is_by_column)
    if not has_bf16:
        lhs, is_by_row = lhs.mT, False
    hold: Any = lax.optimization_barrier if has_bf16 and not is_free else lambda x: x
    leading = (0,) if batch else ()
    first = len(leading)
    result = spec.bind_base(
        hold(lhs),
        hold(rhs),
        dimension_numbers=(((first + is_by_row,), (first + is_by_column,)), (leading, leading)),
        preferred_element_type=_F32,
        out_sharding=None,
    )
    return hold(result).reshape((*batch, *rows, *columns))


def _matrices(x: jax.Array, axes: Axes, contracts_last: bool) -> jax.Array:
    """`x` as one matrix or one stack of them."""
    sides = (axes.free, axes.contracting) if contracts_last else (axes.contracting, axes.free)
    return merged(x, axes.batch, *sides) if axes.batch else merged(x, *sides)


def _can_be_flattened(x: jax.Array) -> bool:
    """Under an explicit mesh, a reshape may not merge a sharded axis."""
    return not jax.typeof(x).sharding.mesh.explicit_axes
