"""Finding a head in a whole step: a matmul whose large result is only reduced row by row.

The step has been differentiated, so the region that follows the logits takes in their gradient
too, up to the matmuls that give the gradients of the head's operands.
"""

import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mpjax._jaxpr import kinds
from mpjax._jaxpr.axes import dot_numbers, regrouping, same_axes, window
from mpjax._jaxpr.graph import Atom, Graph, Node, Var, is_float, shape_of, size, variables
from mpjax._jaxpr.record import Role
from mpjax._ops import thresholds
from mpjax._ops.chunked.rows import Rows, View
from mpjax._ops.dot_axes import sides_of, size_of

Followed = list[Rows | None]  # For each operand and then each result. None is for no rows.
MOST_PARTS = 64  # Into which a loss may cut the classes, as it does for a model's codebooks.


class NotChunked(Exception):
    """Says why a head stays as it is."""


class LogitsLeave(NotChunked):
    """They are among the outputs of their graph."""


class NoHead(NotChunked):
    """A large matmul is a layer like any other."""


class Joined(NotChunked):
    """Logits are concatenated along the axis of their rows that has the index `axis`."""

    def __init__(self, axis: int) -> None:
        super().__init__("its logits are concatenated along their tokens")
        self.axis = axis


class Head(NamedTuple):
    """A matmul, the axes of its result that are rows, and the logits and tokens in each row."""

    node: Node
    axes: tuple[int, ...]
    width: int
    tokens: int = 1

    def without(self, index: int) -> "Head":
        """With one of its `axes` inside each row."""
        axes, count = (*self.axes[:index], *self.axes[index + 1 :]), self.shape[index]
        return Head(self.node, axes, self.width * count, self.tokens * count)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(shape_of(self.node.result)[axis] for axis in self.axes)


def is_head(node: Node) -> bool:
    """Whether it has a head's role, or has none, as it is outside the wrapped model."""
    return node.record.decision is None or node.record.decision.role is Role.HEAD


def as_head(node: Node, guesses: Sequence[int] = (0, 1)) -> Head | None:
    """The tokens and classes of `node`, if it is a matmul so large that chunks would pay.

    Only one that `is_head` is reported. Any other is chunked if its result is only reduced row by
    row, as for an adapter beside a head, or a head whose confidence feeds a later layer.

    Args:
        node: Any node.
        guesses: The operands that may be its weight, if its record does not say.
    """
    head = with_many_classes(node, guesses)
    return head if head and head.axes and size(node.result) >= thresholds.CHUNKED_LOGITS else None


def with_many_classes(node: Node, guesses: Sequence[int] = (0, 1)) -> Head | None:
    """`as_head` for any number of tokens. A batch of weights counts as one wide weight."""
    name, params = kinds.as_jaxs_own(node)
    numbers, decision = dot_numbers(node), node.record.decision
    # Only its role tells a batched dot from attention, and a convolution from any other layer.
    is_known = node.record.is_head and (numbers or name == "conv_general_dilated")
    if not is_known and (numbers is None or numbers[1][0]):
        return None
    if not is_float(node.result) or node.record.is_gradient or size(node.result) == math.inf:
        return None
    shape, operands = shape_of(node.result), [shape_of(atom) for atom in node.inputs[:2]]
    sides = sides_of(params, *map(len, operands))
    for weight in [decision.weight] if decision and decision.weight is not None else guesses:
        side, own = sides[weight], operands[weight]
        classes = [len(shape) + place for place in side.kept.values()]
        axes = tuple(a for a, length in enumerate(shape) if a not in classes and length != 1)
        width = size_of(shape, classes)
        depth = size_of(own, [axis for axis in side.summed if axis not in side.window])
        if width >= thresholds.CHUNKED_CLASSES and size_of(own, side.free) >= 2 * depth:
            return Head(node, axes, width)
    return None


class Region:
    """All that is computed row by row from some heads, as far as it touches values of their size.

    Attributes:
        rows: Those of each value that it makes. A sum over all rows has none.
        members: Its nodes, each with the rows of its values.
        views: All that its values have.
    """

    def __init__(self, graph: Graph, heads: Sequence[Head]) -> None:
        self.graph, self.heads = graph, heads
        self.base = View(np.arange(math.prod(heads[0].shape)).reshape(heads[0].shape))
        self.width = min(head.width for head in heads)
        self.views = [self.base]
        self.rows: dict[Var, Rows] = {}
        self.members: dict[Node, Followed] = {}
        self._parts: set[Var] = set()  # The logits and their slices, and what is made of those.
        self._grow()
        self._trim()
        self._part_sizes = {_row_size(var, self.rows[var]) for var in self._parts}
        left = [var for var in self._parts if not self.members.keys() >= {*graph.users[var]}]
        if 2 * sum(_row_size(var, self.rows[var]) for var in left) > self.width:
            raise NotChunked("slices of its logits are returned, or pass to steps that mix tokens")

    def is_large(self, atom: Atom, rows: Rows | None) -> bool:
        return rows is not None and 2 * _row_size(atom, rows) > self.width

    def is_like_logits(self, atom: Atom, rows: Rows) -> bool:
        """Whether it is as large as the logits, or as one of the parts that they are cut into."""
        return self.is_large(atom, rows) or _row_size(atom, rows) in self._part_sizes

    def operands_of_heads(self) -> set[Var]:
        """The weights and the features that its matmuls read, which exist whole in any case."""
        return {
            atom
            for node, followed in self.members.items()
            if node.name in kinds.MATMULS and not all(followed)
            for atom, rows in zip(node.inputs, followed, strict=False)
            if isinstance(atom, Var) and atom not in self.rows and not self.is_large(atom, rows)
        }

    def _reads_a_part(self, node: Node) -> bool:
        has_weight = node.name in kinds.MATMULS and not all(self.members[node])
        return not has_weight and not self._parts.isdisjoint(variables(node.inputs))

    def is_logits(self, atom: Atom) -> bool:
        """Whether the region makes `atom`, and it is too large to exist whole."""
        return isinstance(atom, Var) and self.is_large(atom, self.rows.get(atom))

    def _grow(self) -> None:
        graph, starts = self.graph, {head.node: head for head in self.heads}
        pending = sorted(graph.positions[node] for node in starts)
        seen = set(pending)
        while pending:
            node = graph.nodes[heapq.heappop(pending)]
            if node in starts:
                followed = follow(node, 2, Rows(self.base, starts[node].axes), self.views)
                if followed is None:
                    raise NotChunked("it is a convolution that mixes tokens or has groups")
            else:
                followed = self._follow(node)
            if followed is None:
                continue
            self.members[node] = followed
            for var, rows in zip(node.outputs, followed[len(node.inputs) :], strict=True):
                if rows is not None:
                    self.rows[var] = rows
                    self.views += [] if rows.view in self.views else [rows.view]
                    is_sizable = MOST_PARTS * (_row_size(var, rows) - 1) >= self.width
                    if self.is_logits(var) or (is_sizable and self._reads_a_part(node)):
                        self._parts.add(var)
                    # Beyond the gradient of the head's input lies the rest of the backward pass.
                    if self.is_logits(var) or not _is_gradient(node):
                        users = {graph.positions[user] for user in graph.users[var] if user}
                        for position in users - seen:
                            heapq.heappush(pending, position)
                        seen |= users
        if any(map(self.is_logits, graph.outputs)):
            raise LogitsLeave("its logits are returned")

    def _follow(self, node: Node) -> Followed | None:
        rows = self.rows
        given = {i: rows[a] for i, a in enumerate(node.inputs) if isinstance(a, Var) and a in rows}
        followed = follow(node, *next(iter(given.items())), self.views)
        if followed and any(followed[i] != own for i, own in given.items()):
            followed = None
        if not any(map(self.is_logits, node.inputs)):
            return followed if followed and followed[-1] else None
        is_forward_matmul = node.name in kinds.MATMULS and not node.record.is_gradient
        if is_forward_matmul and not (followed and all(followed)):
            raise NoHead
        first = next(iter(given.values()))
        is_join = node.name == "concatenate" and first.view is self.base
        if is_join and node.params["dimension"] in first.axes:
            raise Joined(first.axes.index(node.params["dimension"]))
        if followed is None:
            raise NotChunked(f"its logits pass through a `{node.name}` that may mix tokens")
        return followed

    def _trim(self) -> None:
        """Keeps a node on small values only if it reads a part of the logits, or is needed."""
        needed: set[Var] = set()
        for node in reversed(list(self.members)):
            is_large = any(map(self.is_logits, (*node.inputs, *node.outputs)))
            if is_large or self._reads_a_part(node) or not needed.isdisjoint(node.outputs):
                needed.update(variables(node.inputs))
            else:
                del self.members[node]
                for var in node.outputs:
                    del self.rows[var]


def _row_size(atom: Atom, rows: Rows) -> int:
    return math.prod(rows.of_one(shape_of(atom)))


def _is_gradient(node: Node) -> bool:
    return node.name == "matmul" or (node.name in kinds.MATMULS and node.record.is_gradient)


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
