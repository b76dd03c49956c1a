"""The roles of a `dot_general`'s axes, and the rearrangements that scaling needs."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from mpjax._formats.quantizers import Quantizer


class Axes(NamedTuple):
    """One operand's axes by role."""

    batch: tuple[int, ...]
    free: tuple[int, ...]
    contracting: tuple[int, ...]

    def scaled_by(self, quantizer: Quantizer) -> tuple[int, ...]:
        """Those that share a scale. In order, so that a compiler sees two searches to be one."""
        return tuple(sorted(self.contracting + (() if quantizer.by_row else self.free)))


Operand = tuple[jax.Array, Axes]


def dot_numbers(params: Mapping[str, Any]) -> lax.DotDimensionNumbers:
    """Those of a dot or a ragged dot, from its primitive's parameters."""
    ragged = params.get("ragged_dot_dimension_numbers")
    return ragged.dot_dimension_numbers if ragged else params["dimension_numbers"]


def operand_axes(
    lhs_rank: int, rhs_rank: int, dimension_numbers: lax.DotDimensionNumbers
) -> tuple[Axes, Axes]:
    """Sorts both operands' axes by role."""
    left, right = (
        Axes(tuple(batch), tuple(a for a in range(rank) if a not in (*batch, *over)), tuple(over))
        for rank, over, batch in zip((lhs_rank, rhs_rank), *dimension_numbers, strict=True)
    )
    return left, right


def contract(
    lhs: Operand,
    rhs: Operand,
    dtype: DTypeLike,
    precision: lax.PrecisionLike = lax.Precision.DEFAULT,
) -> jax.Array:
    """`lax.dot_general` with a result of `dtype`, whatever JAX's default precision is."""
    (a, left), (b, right) = lhs, rhs
    numbers = (left.contracting, right.contracting), (left.batch, right.batch)
    return lax.dot_general(a, b, numbers, precision=precision, preferred_element_type=dtype)


def size_of(shape: Sequence[int], axes: tuple[int, ...]) -> int:
    """The product of some axes' sizes. It may be symbolic, under `jax.export`."""
    return math.prod(shape[axis] for axis in axes)


def contraction_last(x: jax.Array, axes: Axes, multiple: int = 1) -> Operand:
    """Arranges `x` as (*batch, *free, contracting), the last padded with zeros to a multiple."""
    kept = len(axes.batch) + len(axes.free)
    x = x.transpose(*axes.batch, *axes.free, *axes.contracting)
    size = math.prod(x.shape[kept:])
    x = x.reshape(*x.shape[:kept], size)
    if multiple > 1:
        padding = (size + multiple - 1) // multiple * multiple - size
        x = lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0)] * kept + [(0, padding, 0)])
    return x, Axes(tuple(range(len(axes.batch))), tuple(range(len(axes.batch), kept)), (kept,))


def spread_over_result(
    lhs_scale: jax.Array, rhs_scale: jax.Array, left: Axes, right: Axes
) -> tuple[jax.Array, jax.Array]:
    """Lines up scales, whose contracting axes have size 1, with the result's axes."""

    def arranged(scale: jax.Array, axes: Axes) -> jax.Array:
        scale = scale.transpose(*axes.batch, *axes.free, *axes.contracting)
        return scale.reshape(scale.shape[: len(axes.batch) + len(axes.free)])

    start = len(left.batch)
    middle = start + len(left.free)
    return (
        jnp.expand_dims(arranged(lhs_scale, left), tuple(range(middle, middle + len(right.free)))),
        jnp.expand_dims(arranged(rhs_scale, right), tuple(range(start, middle))),
    )
