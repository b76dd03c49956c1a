"""Questions that a pattern asks of a graph."""

from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from typing import Any

import numpy as np

from mpjax._jaxpr.graph import Atom, Graph, Node, Var, shape_of, size
from mpjax._jaxpr.kinds import ELEMENTWISE

_COMMUTATIVE = frozenset({"add", "mul", "max", "min", "and", "or"})


def operand_orders(node: Node) -> Iterator[tuple[Atom, ...]]:
    """The operands of `node`, in each order that gives its result."""
    yield node.inputs
    if node.name in _COMMUTATIVE:
        yield node.inputs[::-1]


def source(graph: Graph, atom: Atom, through: Collection[str]) -> Atom:
    """What `atom` is made from by nodes with these names, each taken by its first operand."""
    while (node := graph.producer(atom)) and node.name in through:
        atom = node.inputs[0]
    return atom


def constant(graph: Graph, atom: Atom) -> float | None:
    """The number that every element of `atom` is, if a literal says so."""
    atom = source(graph, atom, ("broadcast_in_dim", "convert_element_type", "reshape"))
    if isinstance(atom, Var) or size(atom) != 1 or np.iscomplexobj(atom.val):
        return None
    return float(np.asarray(atom.val).item())


def reached(
    starts: Iterable[Node | None], neighbours: Callable[[Node], Iterable[Node | None]]
) -> Iterator[Node]:
    """Yields `starts`, their neighbours and so on, once each. None is skipped."""
    seen: set[Node | None] = {None}
    pending: list[Any] = list(starts)
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            yield node
            pending += neighbours(node)


def depth_first(visit: Callable[..., Generator], *args: Any) -> Any:
    """Returns the result of `visit(*args)`, which yields arguments where it would call itself.

    Each `yield` gives that call's result. So a long chain of nodes cannot overflow the stack.
    """
    stack, result = [visit(*args)], None
    while stack:
        try:
            stack.append(visit(*stack[-1].send(result)))
            result = None
        except StopIteration as stop:
            stack.pop()
            result = stop.value
    return result


def between(graph: Graph, starts: Collection[Var], ends: Iterable[Atom]) -> list[Node]:
    """The nodes that lead from any of `starts` to any of `ends`, in order."""
    made = [graph.producer(var) for var in starts]
    first = min(graph.positions[node] if node else -1 for node in made)
    seen: set[Node] = set()
    pending = list(ends)
    while pending:
        node = graph.producer(pending.pop())
        if node and node not in seen and graph.positions[node] > first and node not in made:
            seen.add(node)
            pending += node.inputs
    reached, found = set(starts), []
    for node in sorted(seen, key=graph.positions.__getitem__):
        if any(isinstance(atom, Var) and atom in reached for atom in node.inputs):
            reached.update(node.outputs)
            found.append(node)
    return found


def is_constant_along(graph: Graph, atom: Atom, axes: Collection[int]) -> bool:
    """Whether `atom`, an operand of an elementwise node, is broadcast along all of `axes`."""
    pending, seen = [(atom, tuple(axes))], set()
    while pending:
        atom, axes = pending.pop()
        shape, node = shape_of(atom), graph.producer(atom)
        axes = tuple(axis for axis in axes if shape and shape[axis] != 1)
        if not axes or (node, axes) in seen:
            continue
        if node is None or node.name not in ("broadcast_in_dim", *ELEMENTWISE):
            return False
        seen.add((node, axes))
        kept = node.params.get("broadcast_dimensions", range(len(shape)))
        own = tuple(index for index, axis in enumerate(kept) if axis in axes)
        pending += ((operand, own) for operand in node.inputs)
    return True


def spread_reduction(graph: Graph, atom: Atom, name: str) -> Node | None:
    """The reduction that `atom` is, if each of its results stands where its terms stood."""
    reduction = graph.producer(source(graph, atom, ("broadcast_in_dim",)), name)
    if reduction is None:
        return None
    whole = shape_of(reduction.inputs[0])
    kept = [axis for axis in range(len(whole)) if axis not in reduction.params["axes"]]
    places = list(range(len(shape_of(atom))))
    if kept and len(places) != len(whole):
        return None
    while node := graph.producer(atom, "broadcast_in_dim"):
        places = [places[axis] for axis in node.params["broadcast_dimensions"]]
        atom = node.inputs[0]
    lines_up = all(a == b or whole[a] == 1 for a, b in zip(kept, places, strict=True))
    return reduction if lines_up else None
