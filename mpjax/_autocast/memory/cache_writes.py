"""A pass that writes into a 16-bit cache as it is, and not into a wide copy of it.

Code that writes wide keys into a cache can only be traced with the cache widened. Where all that
is read from it is rounded again, it changes no value to round the keys instead.

An f16 matmul rounds under a scale, which a cache has not. So an f16 cache counts only if the
program rounds it again anyway, and nothing is joined to it that the cache does not take.
"""

import collections
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from mpjax._autocast.context import Context
from mpjax._autocast.precision.facts import Origin
from mpjax._jaxpr import flow, kinds
from mpjax._jaxpr.control import CONTROL
from mpjax._jaxpr.graph import Atom, Graph, Node, Var, dtype_of, is_narrow
from mpjax._jaxpr.retype import can_retype, retype

_UPDATES = kinds.names("dynamic_update_slice scatter")
_WRITES = _UPDATES | kinds.names("concatenate select_n")
_F16 = np.dtype(np.float16)


def narrow_caches(graph: Graph, context: Context) -> Graph:
    given = {
        v
        for v, o in zip(graph.inputs, context.origins, strict=True)
        if o & (Origin.INPUT | Origin.STATE)
    }
    casts = [node for node in graph.nodes if kinds.is_widening(node) and node.inputs[0].aval.shape]  # type: ignore[attr-defined]
    dtypes = {n.result: dtype_of(n.inputs[0]) for n in casts if n.inputs[0] in given}
    if not dtypes:
        return graph
    copies = _copies_of(graph, dtypes)
    uses = _uses(graph, copies)
    written = copies.union(node.result for node, _ in graph.walk() if node.name in _WRITES)
    caches = {var for var in written - copies.union(graph.outputs) if uses[var] == {dtypes[var]}}
    caches -= _losing_range(graph, copies)
    copies = _copies_of(graph, caches)
    while mixed := _in_mixed_links(graph, copies):
        caches -= mixed
        copies = _copies_of(graph, caches)
    if not caches:
        return graph
    bodies = [body for node, _ in graph.walk() for body in node.bodies]
    defined = [v for node, _ in graph.walk() for v in node.outputs]
    defined += [v for body in bodies for v in body.inputs]
    held = {var: dtypes[own] for var in defined for own in copies[var]}
    # The casts that round them again then read the caches themselves.
    roundings = (n for n, _ in graph.walk() if kinds.is_narrowing(n) and copies[n.inputs[0]])
    return retype(graph, held | {node.result: dtype_of(node.result) for node in roundings})


def roundings_of(graph: Graph, inputs: Collection[Var]) -> Mapping[Var, set[Any]]:
    """The dtypes that the contents of each input are rounded to. None is any other use."""
    copies = _copies_of(graph, inputs)
    uses = _uses(graph, copies)
    for source in copies.union(graph.outputs):
        uses[source].add(None)
    return uses


def _is_copy(node: Node) -> bool:
    """A step that passes on several arrays side by side would mix a cache with the others."""
    is_single = len(node.inputs) == 1 or len(node.outputs) == 1
    return node.name == "select_n" or (
        is_single and kinds.is_copy(node) and node.name != "optimization_barrier"
    )


def _copies_of(graph: Graph, sources: Collection[Var]) -> flow.Facts[frozenset[Var]]:
    """For each value, those of `sources` whose elements it may hold."""

    def step(node: Node, copies: flow.Facts[frozenset[Var]]) -> frozenset[Var]:
        own = frozenset(var for var in node.outputs if var in sources)
        return own | copies.union(node.inputs) if _is_copy(node) else own

    inputs = [frozenset([var] if var in sources else []) for var in graph.inputs]
    return flow.forward(graph, inputs, frozenset(), step)


def _uses(graph: Graph, copies: flow.Facts[frozenset[Var]]) -> Mapping[Var, set[Any]]:
    uses: dict[Var, set[Any]] = collections.defaultdict(set)
    for node, _ in graph.walk():
        if not (_is_copy(node) or node.bodies):
            is_rounding = kinds.is_narrowing(node) and is_narrow(node.result)
            # This one reads only a derivative from its second operand.
            read = node.inputs[:1] if node.name == "with_gradient_of" else node.inputs
            rounded = dtype_of(node.result) if is_rounding else None
            for source in copies.union(read):
                uses[source].add(_F16 if kinds.scales_to_f16(node) else rounded)
    return uses


def _losing_range(graph: Graph, copies: flow.Facts[frozenset[Var]]) -> frozenset[Var]:
    """The sources that an f16 matmul reads, and in which it may find what is never cast to f16."""
    nodes = [node for node, _ in graph.walk()]
    scaled = copies.union(x for node in nodes if kinds.scales_to_f16(node) for x in node.inputs)
    if not scaled:
        return scaled

    def step(node: Node, is_cast: flow.Facts[bool]) -> bool:
        return kinds.is_narrowing(node) or (_is_copy(node) and is_cast.union(node.outputs))

    is_cast = flow.backward(graph, [False] * len(graph.outputs), False, step)
    joins = kinds.names("concatenate select_n stack pad")
    wide = (n for n in nodes if n.name in joins or (n.name in _UPDATES and not is_cast[n.result]))
    return scaled & copies.union(node.result for node in wide)


def _in_mixed_links(graph: Graph, copies: flow.Facts[frozenset[Var]]) -> frozenset[Var]:
    """The sources that share a loop's or a branch's variable with other values, or meet a rule."""
    atoms: list[Atom] = []
    for node, _ in graph.walk():
        if node.bodies and not can_retype(node):
            atoms += [*node.inputs, *node.outputs]
        elif node.bodies:
            links = (link for kind in CONTROL[node.name].links(node) for link in kind)
            atoms += [target for source, target in links if not copies[source]]
    return copies.union(atoms)
