"""The roles of a matmul's axes, and the rearrangements that scaling needs."""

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


def size_of(shape: Sequence[int], axes: Sequence[int]) -> int:
    """The product of some axes' sizes. It may be symbolic, under `jax.export`."""
    return math.prod(shape[axis] for axis in axes)


def merged(x: jax.Array, *groups: Sequence[int]) -> jax.Array:
    """`x` with one axis for each group of its axes."""
    shape = [size_of(x.shape, group) for group in groups]
    return x.transpose([axis for group in groups for axis in group]).reshape(shape)


def contraction_last(x: jax.Array, axes: Axes, multiple: int = 1) -> Operand:
    """Arranges `x` as (*batch, *free, contracting), the last padded with zeros to a multiple."""
    kept = len(axes.batch) + len(axes.free)
    x = merged(x, *([axis] for axis in (*axes.batch, *axes.free)), axes.contracting)
    size = x.shape[-1]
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


class Side(NamedTuple):
    """One operand's axes in a dot, a convolution or a ragged dot, as its scales see them.

    Attributes:
        free: Those that only it gives to the result.
        summed: Those along which its scale must be one, to be taken out of the sum.
        paired: Those that line up with the other operand's, one by one.
        kept: Those that the result has, each with its place there, counted from the end.
        window: Those of `summed` that are summed in its gradient too, or that pick an expert.
    """

    free: tuple[int, ...]
    summed: tuple[int, ...]
    paired: tuple[int, ...]
    kept: Mapping[int, int]
    window: tuple[int, ...] = ()
    is_convolved: bool = False


def sides_of(params: Mapping[str, Any], lhs_rank: int, rhs_rank: int) -> tuple[Side, Side]:
    """Those of the matmul of JAX's that has these parameters."""
    if "feature_group_count" in params:
        *operands, result = params["dimension_numbers"]
        left, right = (
            Side(
                (free,),
                (inner, *window),
                (inner,),
                {free: place - len(result)},
                tuple(window),
                True,
            )
            for (free, inner, *window), place in zip(operands, result, strict=False)
        )
        return left, right
    ragged = params.get("ragged_dot_dimension_numbers")
    groups = tuple(ragged.rhs_group_dimensions) if ragged else ()
    a, b = operand_axes(lhs_rank, rhs_rank, dot_numbers(params))
    columns = tuple(axis for axis in b.free if axis not in groups)
    places = range(-len((*a.batch, *a.free, *columns)), 0)
    batch, last = places[: len(a.batch)], places[len(places) - len(columns) :]
    left_kept = dict(zip((*a.batch, *a.free), places, strict=False))
    right_kept = dict(zip((*b.batch, *columns), (*batch, *last), strict=True))
    return (
        Side(a.free, a.contracting, (*a.batch, *a.contracting), left_kept),
        Side(columns, (*b.contracting, *groups), (*b.batch, *b.contracting), right_kept, groups),
    )


def moved(scale: jax.Array, axes: Sequence[int], places: Sequence[int], rank: int) -> jax.Array:
    """`scale` with `axes` at `places` of an array of this rank. Its other axes have size 1."""
    shape: list[Any] = [1] * rank
    for axis, place in zip(axes, places, strict=True):
        shape[place] = scale.shape[axis]
    order = [axis for _, axis in sorted(zip(places, axes, strict=True))]
    return scale.transpose(*order, *set(range(scale.ndim)).difference(order)).reshape(shape)
