"""Following a head's rows through one node, from an operand or from a result."""

from collections.abc import Sequence

import numpy as np

from mpjax._jaxpr.axes import dot_numbers, regrouping, same_axes, window
from mpjax._jaxpr.graph import Node, shape_of
from mpjax._ops.chunked import Rows, View

Followed = list[Rows | None]  # For each operand and then each result. None is for no rows.


def follow(node: Node, position: int, rows: Rows, known: Sequence[View]) -> Followed | None:
    """The rows of all values of `node`, if each row of its results needs only that row.

    Args:
        node: It may also be a sum over all rows, whose result then has none.
        position: That of the value with `rows`, among the operands and then the results.
        rows: They are not broadcast.
        known: The views that padding may lead back to.
    """
    if node.has_effects:
        return None
    if node.name in ("reshape", "slice", "pad"):
        is_forward = position == 0
        if node.name == "reshape":
            other = _reshaped(node, rows, is_forward)
        else:
            other = _windowed(node, rows, is_forward, known)
        fill = [None] * (len(node.inputs) - 1)
        if other is None:
            return None
        return [rows, *fill, other] if is_forward else [other, *fill, rows]

    if (places := same_axes(node, position)) is None:
        return None
    held = (tuple(own[axis] for axis in rows.axes) for own in places)
    found = [Rows(rows.view, axes) if set(axes) != {None} else None for axes in held]
    operands, results = found[: len(node.inputs)], found[len(node.inputs) :]
    is_sum = node.name == "reduce_sum" or dot_numbers(node) is not None
    complete = operands if is_sum and results == [None] else results
    return found if all(map(is_complete, complete)) else None


def is_complete(rows: Rows | None) -> bool:
    return rows is not None and None not in rows.axes


def _reshaped(node: Node, rows: Rows, is_forward: bool) -> Rows | None:
    old, new = (
        shape_of(atom) for atom in (node.inputs[0], node.result)[:: 1 if is_forward else -1]
    )
    if node.params["dimensions"] is not None:
        return None
    runs = [run for run in regrouping(old, new) if not set(run[0]).isdisjoint(rows.axes)]
    before, after = (tuple(axis for run in runs for axis in run[side]) for side in (0, 1))
    if len(runs) == len(before) == len(after):
        return Rows(rows.view, tuple(after[before.index(axis)] for axis in rows.axes))
    return Rows(rows.view.reshaped([new[a] for a in after]), after) if before == rows.axes else None


def _windowed(node: Node, rows: Rows, is_forward: bool, known: Sequence[View]) -> Rows | None:
    """A slice and a pad both relate a value to a window of a larger one."""
    starts, is_slice = window(node), node.name == "slice"
    small, large = map(shape_of, (node.result, node.inputs[0])[:: 1 if is_slice else -1])
    if any(starts[axis] is None or small[axis] < 2 for axis in rows.axes):
        return None
    part = [slice(int(starts[axis]), int(starts[axis]) + small[axis]) for axis in rows.axes]
    if is_slice == is_forward:
        return Rows(rows.view.sliced(part), rows.axes)
    shape = tuple(large[axis] for axis in rows.axes)
    for view in (rows.view, *known):
        if view.shape == shape and np.array_equal(view.numbers[*part], rows.view.numbers):
            return Rows(view, rows.axes)
    return None
