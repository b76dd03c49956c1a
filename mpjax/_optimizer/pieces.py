"""Cuts a traced step into the work of each large leaf, and the work that leaves share."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from mpjax._jaxpr.graph import Graph, Node, Var, variables
from mpjax._jaxpr.inlining import extract, free_variables, inline, is_plain_call
from mpjax._jaxpr.replay import with_records
from mpjax._jaxpr.structure import Structure

SMALLEST_LARGE = 2**14

_Owners = frozenset[Var]
_NOBODY: _Owners = frozenset()


class Leaf(NamedTuple):
    """One large leaf's work. Leaves whose work is alike hold the same `program`."""

    program: Graph
    inputs: list[Var]
    results: list[Var]


class Pieces(NamedTuple):
    """Nodes in an order that can be evaluated.

    Attributes:
        before: What several leaves need, such as a global norm, and the small leaves' work.
        leaves: For each large leaf, the rest of its work. None of these needs another.
        after: What needs several of those.
    """

    before: list[Node]
    leaves: list[Leaf]
    after: list[Node]


def is_large(var: Any) -> bool:
    size = getattr(var.aval, "size", 0)
    return isinstance(size, int) and size >= SMALLEST_LARGE


def open_calls(graph: Graph) -> Graph:
    """Inlines the jitted calls that work on several leaves, as optax's bias correction does."""

    def opened(node: Node) -> Graph | None:
        is_several = is_plain_call(node) and len(_union(*_leaf_of_each(node.bodies[0].nodes))) > 1
        return node.bodies[0] if is_several else None

    return inline(graph, opened)


def cut(graph: Graph) -> Pieces:
    nodes, own = graph.nodes, _leaf_of_each(graph.nodes)

    needed_by: dict[Var, _Owners] = {}
    is_shared = [False] * len(nodes)
    for index, node in reversed(list(enumerate(nodes))):
        leaves = _union(own[index], *(needed_by.get(var, _NOBODY) for var in node.outputs))
        is_shared[index] = len(leaves) > 1
        for var in variables(node.inputs):
            needed_by[var] = _union(leaves, needed_by.get(var, _NOBODY))

    made_by: dict[Var, _Owners] = {}
    pieces: dict[_Owners, list[Node]] = {}
    before: list[Node] = []
    after: list[Node] = []
    for index, node in enumerate(nodes):
        leaves = _union(own[index], *(made_by.get(var, _NOBODY) for var in variables(node.inputs)))
        if is_shared[index] or not leaves:
            before.append(node)
            continue
        made_by.update(dict.fromkeys(node.outputs, leaves))
        (after if len(leaves) > 1 else pieces.setdefault(leaves, [])).append(node)

    wanted = {*variables(graph.outputs), *free_variables(after)}
    programs: dict[Hashable, Graph] = {}

    def as_leaf(work: list[Node]) -> Leaf:
        inputs = free_variables(work)
        results = [var for node in work for var in node.outputs if var in wanted]
        program = extract(work, inputs, results)
        key = Structure(with_records(program, None)).key
        return Leaf(programs.setdefault(key, program), inputs, results)

    return Pieces(before, list(map(as_leaf, pieces.values())), after)


def _union(*sets: _Owners) -> _Owners:
    """Stops at two members, since only none, one and several differ."""
    members = _NOBODY.union(*sets)
    return members if len(members) <= 2 else frozenset(list(members)[:2])


def _leaf_of_each(nodes: Sequence[Node]) -> list[_Owners]:
    """Large arrays that meet in a node are one leaf's, which one of them stands for."""
    parent: dict[Var, Var] = {}

    def root(var: Var) -> Var:
        while (above := parent.get(var, var)) is not var:
            parent[var] = parent.get(above, above)
            var = above
        return var

    touched = [list(filter(is_large, variables([*node.inputs, *node.outputs]))) for node in nodes]
    for arrays in touched:
        for other in arrays[1:]:
            parent[root(other)] = root(arrays[0])
    return [frozenset(map(root, arrays[:1])) for arrays in touched]
