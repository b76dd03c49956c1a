"""The roles of an operand's axes in a dot, a convolution or a ragged dot, to place its scales."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax

from mpjax._ops.dot_axes import dot_numbers, operand_axes


class Side(NamedTuple):
    """One operand's axes.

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
