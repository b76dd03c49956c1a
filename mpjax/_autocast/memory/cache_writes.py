"""A pass that writes into a 16-bit cache as it is, and not into a wide copy of it.

Code that writes wide keys into a cache can only be traced with the cache widened. Where all that
is read from it is rounded again, it changes no value to round the keys instead.

An f16 matmul rounds under a scale, which a cache has not. So an f16 cache counts only if the
program rounds it again anyway, and nothing is joined to it that the cache does not take.
"""

import collections
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from mpjax._autocast.context import Context
from mpjax._autocast.precision.facts import Origin
from mpjax._autocast.state import find_uses, is_copy
from mpjax._jaxpr import flow, kinds
from mpjax._jaxpr.control import CONTROL
from mpjax._jaxpr.graph import Atom, Graph, Node, dtype_of, is_narrow, shape_of
from mpjax._jaxpr.retype import can_retype, retype

_JOINS = kinds.JOINS | {"select_n"}
_F16 = np.dtype(np.float16)


def narrow_caches(graph: Graph, context: Context) -> Graph:
    dtypes = {
        i: dtype_of(var)
        for i, (var, origin) in enumerate(zip(graph.inputs, context.origins, strict=True))
        if origin & (Origin.INPUT | Origin.STATE) and is_narrow(var) and shape_of(var)
    }
    if not dtypes:
        return graph
    copies, nodes = _WideCopies(graph, dtypes), [node for node, _ in graph.walk()]
    roundings = copies.roundings()
    written = copies.within(n.result for n in nodes if n.name in kinds.WRITES or n.name in _JOINS)
    caches = {i for i in written & dtypes.keys() if roundings[i] == {dtypes[i]}}
    caches -= copies.losing_range()
    while mixed := copies.in_mixed_links(caches):
        caches -= mixed
    defined = [var for node in nodes for var in node.outputs]
    defined += [var for node in nodes for body in node.bodies for var in body.inputs]
    held = {var: dtypes[i] for var in defined for i in copies.within([var]) & caches}
    # The casts that round them again then read the caches themselves.
    casts = (n for n in nodes if kinds.is_narrowing(n) and copies.within(n.inputs) & caches)
    return retype(graph, held | {node.result: dtype_of(node.result) for node in casts})


def roundings_of(graph: Graph) -> list[set[Any]]:
    """Returns the dtypes that the contents of each input are rounded to. None is any other use."""
    positions = range(len(graph.inputs))
    roundings = _WideCopies(graph, positions).roundings()
    return [roundings[i] for i in positions]


class _WideCopies:
    """The wide values that hold elements of some arguments, and what becomes of them."""

    def __init__(self, graph: Graph, arguments: Collection[int]) -> None:
        self._graph, self._uses = graph, find_uses(graph, arguments)

    def within(self, atoms: Iterable[Atom]) -> frozenset[int]:
        """Returns the arguments of which any of `atoms` is such a copy."""
        return self._uses.union(atom for atom in atoms if not is_narrow(atom)).unrounded

    def roundings(self) -> Mapping[int, set[Any]]:
        """Returns the dtypes to which each one's copies are rounded. None is any other use."""
        found: dict[int, set[Any]] = collections.defaultdict(set)
        found |= {i: {None} for i in self.within(self._graph.outputs)}
        for node, _ in self._graph.walk():
            if not (_passes_on(node) or node.bodies):
                is_rounding = kinds.is_narrowing(node) and is_narrow(node.result)
                # This one reads only a derivative from its second operand.
                read = node.inputs[:1] if node.name == "with_gradient_of" else node.inputs
                rounded = dtype_of(node.result) if is_rounding else None
                for i in self.within(read):
                    found[i].add(_F16 if kinds.scales_to_f16(node) else rounded)
        return found

    def losing_range(self) -> frozenset[int]:
        """Returns those in which an f16 matmul may find a value that is never cast to f16."""
        graph, nodes = self._graph, [node for node, _ in self._graph.walk()]
        scaled = self.within(x for node in nodes if kinds.scales_to_f16(node) for x in node.inputs)
        if not scaled:
            return scaled

        def step(node: Node, is_cast: flow.Facts[bool]) -> bool:
            return kinds.is_narrowing(node) or (_passes_on(node) and is_cast.union(node.outputs))

        is_cast = flow.backward(graph, [False] * len(graph.outputs), False, step)
        wide = (
            n
            for n in nodes
            if n.name in _JOINS or (n.name in kinds.WRITES and not is_cast[n.result])
        )
        return scaled & self.within(node.result for node in wide)

    def in_mixed_links(self, caches: set[int]) -> frozenset[int]:
        """Returns the caches that share a loop's or a branch's variable, or that meet a rule."""
        atoms: list[Atom] = []
        for node, _ in self._graph.walk():
            if can_retype(node):
                links = (link for kind in CONTROL[node.name].links(node) for link in kind)
                atoms += [target for source, target in links if not self.within([source]) & caches]
            elif node.bodies:
                atoms += [*node.inputs, *node.outputs]
        return self.within(atoms) & caches


def _passes_on(node: Node) -> bool:
    """Whether it is a copy that does not round, nor pass on several arrays side by side."""
    is_single = len(node.inputs) == 1 or len(node.outputs) == 1
    is_plain = not kinds.is_narrowing(node) and node.name != "optimization_barrier"
    return is_copy(node) and is_single and is_plain
