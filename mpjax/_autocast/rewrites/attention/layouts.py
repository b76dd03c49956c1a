"""Following the roles of axes through transposes, reshapes and broadcasts.

A *label* stands for one axis of a matmul. A *layout* gives the labels that each axis of a value
merges, in order. An axis of size 1 has none.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from mpjax._jaxpr import kinds
from mpjax._jaxpr.axes import regrouping, same_axes
from mpjax._jaxpr.graph import Atom, Node, dtype_of, shape_of

Layout = tuple[tuple[int, ...], ...]
Sizes = Mapping[int, Any]

MOVES = kinds.RESHAPES | kinds.BROADCASTS


def flat(layout: Layout) -> list[int]:
    return [label for axis in layout for label in axis]


def of_value(node: Node, position: int, known: Mapping[int, Layout]) -> list[Any]:
    """The layout of an operand or result, from others'. It has None for an axis that they lack."""
    places: Any = same_axes(node, position)
    shape, layout = shape_of((*node.inputs, *node.outputs)[position]), []
    for axis, size in enumerate(shape):
        found = (known[i][places[i][axis]] for i in known if places[i][axis] is not None)
        layout.append(next(found, () if size == 1 else None))
    return layout


def with_new_labels(layout: Sequence[Any], shape: Sequence[Any], sizes: dict[int, Any]) -> Layout:
    """`layout` with a new label for each axis that is None, whose size is added to `sizes`."""
    found = list(layout)
    for axis, size in enumerate(shape):
        if found[axis] is None:
            found[axis] = () if size == 1 else (len(sizes),)
            sizes.update(dict.fromkeys(found[axis], size))
    return tuple(found)


def of_operand(atom: Atom, layout: Layout) -> Layout:
    """The layout of an operand of an elementwise step whose result has `layout`."""
    pairs = zip(layout, shape_of(atom), strict=False)
    return tuple(() if size == 1 else axis for axis, size in pairs)


def moved(node: Node, layout: Layout, sizes: Sizes, position: int) -> Layout | None:
    """The layout of a move's operand (0) or result (-1), from that of the other.

    Returns None if it is no move, if it cuts through a label, or if it makes a new axis.
    """
    shape = shape_of((*node.inputs, *node.outputs)[position])
    if node.name in kinds.CASTS and dtype_of(node.inputs[0]) == dtype_of(node.result):
        return layout
    is_reordered = node.name == "reshape" and node.params["dimensions"] is not None
    if node.name not in MOVES or len(node.inputs) != 1 or is_reordered:
        return None
    if node.name == "reshape":
        labels = flat(layout)
        runs = regrouping([sizes[label] for label in labels], shape)
        merged = {new[0]: tuple(labels[i] for i in old) for old, new in runs if len(new) == 1}
        found = [() if size == 1 else merged.get(axis) for axis, size in enumerate(shape)]
    else:
        found = of_value(node, position, {0 if position else -1: layout})
    return None if None in found else tuple(found)  # type: ignore[arg-type]


@dataclasses.dataclass(frozen=True)
class Rearrangement:
    """A reshape, a transpose and another reshape."""

    split: tuple[Any, ...]
    order: tuple[int, ...]
    merged: tuple[Any, ...]

    @classmethod
    def between(cls, source: Layout, target: Layout, sizes: Sizes) -> "Rearrangement":
        """An axis of `target` whose labels `source` lacks gets size 1."""
        labels = flat(source)
        return cls(
            tuple(sizes[label] for label in labels),
            tuple(labels.index(label) for label in flat(target) if label in labels),
            tuple(math.prod(sizes[label] for label in axis if label in labels) for axis in target),
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        return x.reshape(self.split).transpose(self.order).reshape(self.merged)
