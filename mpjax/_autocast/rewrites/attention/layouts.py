"""Following the roles of axes through transposes, reshapes and broadcasts.

A *label* stands for one axis of a matmul. A *layout* gives the labels that each axis of a value
merges, in order. An axis of size 1 has none.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from mpjax._jaxpr.graph import Node, dtype_of, shape_of

Layout = tuple[tuple[int, ...], ...]
Sizes = Mapping[int, Any]


def labelled(labels: Sequence[int], sizes: Sizes) -> Layout:
    """The layout with one of `labels` to each axis."""
    return tuple(() if sizes[label] == 1 else (label,) for label in labels)


def flat(layout: Layout) -> list[int]:
    return [label for axis in layout for label in axis]


def of_result(node: Node, layout: Layout, sizes: Sizes) -> Layout | None:
    """The layout of the result of `node`, if that only rearranges the axes of its operand."""
    if node.name == "transpose":
        return tuple(layout[axis] for axis in node.params["permutation"])
    keeps_order = node.name in ("squeeze", "broadcast_in_dim") or (
        node.name == "reshape" and node.params["dimensions"] is None
    )
    return _regrouped(layout, shape_of(node.result), sizes) if keeps_order else None


def of_operand(node: Node, layout: Layout, sizes: Sizes) -> Layout | None:
    """The layout of the operand of `node`, if that only rearranges or broadcasts it."""
    shape = shape_of(node.inputs[0])
    match node.name:
        case "convert_element_type" if dtype_of(node.inputs[0]) == dtype_of(node.result):
            return layout
        case "transpose":
            order = node.params["permutation"]
            return tuple(layout[order.index(axis)] for axis in range(len(order)))
        case "broadcast_in_dim":
            return of_term([layout[axis] for axis in node.params["broadcast_dimensions"]], shape)
        case "reshape" | "squeeze" if (
            node.params.get("dimensions") is None or node.name == "squeeze"
        ):
            return _regrouped(layout, shape, sizes)
    return None


def of_term(layout: Sequence[tuple[int, ...]], shape: Sequence[Any]) -> Layout:
    """The layout of an operand of `shape` in an elementwise step whose result has `layout`."""
    return tuple(() if size == 1 else axis for axis, size in zip(layout, shape, strict=False))


def _regrouped(layout: Layout, shape: Sequence[Any], sizes: Sizes) -> Layout | None:
    """None if `shape` cuts through a label, or has another size."""
    remaining, axes = flat(layout), []
    for size in shape:
        ends = range(len(remaining) + 1)
        end = next((n for n in ends if math.prod(sizes[i] for i in remaining[:n]) == size), None)
        if end is None:
            return None
        axes.append(tuple(remaining[:end]))
        remaining = remaining[end:]
    return None if remaining else tuple(axes)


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
