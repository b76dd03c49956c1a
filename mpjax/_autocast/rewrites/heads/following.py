"""Following a head's rows through one node, from an operand or from a result."""

import math
from collections.abc import Sequence

import numpy as np

from mpjax._jaxpr.axes import axis_labels, dot_numbers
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

    labels = axis_labels(node)
    if labels is None or None in (wanted := [labels[position][axis] for axis in rows.axes]):
        return None
    found: Followed = []
    for own, atom in zip(labels, (*node.inputs, *node.outputs), strict=True):
        places = [own.index(label) if label in own else None for label in wanted]
        axes = tuple(None if at is None or shape_of(atom)[at] == 1 else at for at in places)
        found.append(Rows(rows.view, axes) if axes.count(None) < len(axes) else None)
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
    long_old, long_new = ([a for a, size in enumerate(s) if size != 1] for s in (old, new))
    if [old[axis] for axis in long_old] == [new[axis] for axis in long_new]:
        return Rows(rows.view, tuple(long_new[long_old.index(axis)] for axis in rows.axes))
    first = long_old.index(rows.axes[0])
    if tuple(long_old[first : first + len(rows.axes)]) != rows.axes:
        return None
    before, count = math.prod(old[: rows.axes[0]]), rows.view.numbers.size
    axes = [axis for axis in long_new if before <= math.prod(new[:axis]) < before * count]
    shape = [new[axis] for axis in axes]
    if not axes or math.prod(new[: axes[0]]) != before or math.prod(shape) != count:
        return None
    return Rows(rows.view.reshaped(shape), tuple(axes))


def _windowed(node: Node, rows: Rows, is_forward: bool, known: Sequence[View]) -> Rows | None:
    """A slice and a pad both relate a value to a window of a larger one."""
    params, is_slice = node.params, node.name == "slice"
    small, large = map(shape_of, (node.result, node.inputs[0])[:: 1 if is_slice else -1])
    window = []
    for axis in rows.axes:
        if is_slice:
            start = params["start_indices"][axis]
            is_plain = params["strides"] is None or params["strides"][axis] == 1
        else:
            start, after, between = params["padding_config"][axis]
            is_plain = min(start, after) >= 0 and between == 0
        if not is_plain or small[axis] < 2:
            return None
        window.append(slice(int(start), int(start) + small[axis]))
    if is_slice == is_forward:
        return Rows(rows.view.sliced(window), rows.axes)
    shape = tuple(large[axis] for axis in rows.axes)
    for view in (rows.view, *known):
        if view.shape == shape and np.array_equal(view.numbers[*window], rows.view.numbers):
            return Rows(view, rows.axes)
    return None
