"""A step pass that quantizes each value once, where a whole tensor has one scale.

The forward matmuls and the gradients' then read one 8-bit copy. So that is what is saved, and what
is gathered across devices.
"""

import collections
import math
from collections.abc import Iterator
from typing import Any

from mpjax._autocast.misses import PerformanceWarning
from mpjax._jaxpr import kinds
from mpjax._jaxpr.control import runs_of_body
from mpjax._jaxpr.graph import Atom, Graph, Node, Var, dtype_of, is_ref, like, map_bodies, size
from mpjax._jaxpr.inlining import inline
from mpjax._jaxpr.matching import reached
from mpjax._ops.quantized.steps import Encode, has_one_scale

_MANY_ELEMENTS = 2**26


def share_codes(graph: Graph) -> Graph:
    """Codes have no derivative, and a step with refs cannot borrow that of its original."""
    return graph if graph.uses_refs() else _with_codes(graph)


def apart_from_refs(graph: Graph) -> tuple[list[Node], list[Node], list[Node]] | None:
    """The nodes of a step as three parts: those with refs come before or after all that have codes.

    Returns None if it has no refs or no codes, or if a ref lies between two matmuls with codes.
    """
    if not graph.uses_refs() or not (coded := list(filter(_may_share, graph.nodes))):
        return None
    earlier: dict[Node, list[Node | None]] = {}
    later: dict[Node | None, list[Node]] = collections.defaultdict(list)
    last_effect: dict[bool, Node] = {}  # Refs keep their order, and so do the other effects.
    for node in graph.nodes:
        earlier[node] = list(map(graph.producer, node.inputs))
        if node.has_effects or _has_refs(node):
            earlier[node].append(last_effect.get(_has_refs(node)))
            last_effect[_has_refs(node)] = node
        for each in earlier[node]:
            later[each].append(node)
    with_refs = set(filter(_has_refs, graph.nodes))
    late = with_refs.intersection(reached(coded, later.__getitem__))
    before = set(reached(with_refs - late, earlier.__getitem__))
    after = set(reached(late, later.__getitem__))
    if not after.isdisjoint(coded):
        return None
    return (
        [node for node in graph.nodes if node in before],
        [node for node in graph.nodes if node not in before and node not in after],
        [node for node in graph.nodes if node in after],
    )


def missed_codes(graph: Graph) -> Iterator[Warning]:
    """A warning if refs keep many values of a rewritten step from being quantized once."""
    if not graph.uses_refs():
        return
    count = sum(
        size(node.inputs[slot]) * math.prod(map(runs_of_body, around))
        for node, around in graph.walk()
        if not node.record.is_backward
        for slot in _amaxes(node)
    )
    if _MANY_ELEMENTS <= count < math.inf:
        yield PerformanceWarning(
            f"The step quantizes {count:,} operand values more than once, and saves them in 16 "
            "bits, as a ref is read or written between its fp8 matmuls, or carries a gradient. "
            "Pass that value in and return it, or use the ref before or after the model."
        )


def has_codes(graph: Graph) -> bool:
    return any(node.name == Encode.name for node, _ in graph.walk())


def unrounded(graph: Graph, atom: Atom) -> Atom:
    """What `atom` is the bf16 copy of. Quantizing starts by rounding to that, so they agree."""
    cast = graph.producer(atom)
    is_copy = cast is not None and kinds.is_narrowing(cast) and dtype_of(atom).name == "bfloat16"
    return cast.inputs[0] if cast and is_copy and isinstance(cast.inputs[0], Var) else atom


def _within(node: Node) -> list[Node]:
    return [node, *(inner for body in node.bodies for inner, _ in body.walk())]


def _may_share(node: Node) -> bool:
    return any(map(_amaxes, _within(node)))


def _has_refs(node: Node) -> bool:
    return any(is_ref(atom) for each in _within(node) for atom in (*each.inputs, *each.outputs))


def _with_codes(graph: Graph) -> Graph:
    if not any(_amaxes(node) for node, _ in graph.walk()):
        return graph
    graph = inline(graph, _of_one_matmul, is_body=True)
    nodes: list[Node] = []
    codes: dict[tuple[Atom, Var], Var] = {}
    read_later = {
        key
        for node in graph.nodes
        if node.record.is_backward
        for key in _keys(graph, node).values()
    }
    for node in graph.nodes:
        operands = list(node.inputs)
        for slot, key in _keys(graph, node).items():
            if key not in codes:
                is_saved = key in read_later and not node.record.is_backward
                op = Encode(node.op.spec.precision, is_saved)
                codes[key] = like(key[0], op.precision.jax_dtype)
                nodes.append(node.beside(op, key, [codes[key]]))
            operands[slot] = codes[key]
        nodes.append(map_bodies(node.replace(inputs=tuple(operands)), _with_codes))
    return graph.replace(nodes=tuple(nodes), origin=None).pruned()


def _of_one_matmul(node: Node) -> Graph | None:
    """Returns the body of a call in which a layer's gradients round its weight again."""
    is_open = node.name == "remat2" and node.params["prevent_cse"] is False
    is_layers = node.record.decision is not None and node.record.is_backward
    return node.bodies[0] if is_open and is_layers else None


def _keys(graph: Graph, node: Node) -> dict[int, tuple[Atom, Var]]:
    """For each operand that can be codes, what they are made from."""
    return {i: (unrounded(graph, node.inputs[i]), amax) for i, amax in _amaxes(node).items()}


def _amaxes(node: Node) -> dict[int, Any]:
    spec = kinds.matmul_spec(node)
    if not (spec and spec.amaxes and spec.precision.is_scaled and has_one_scale(spec.precision)):
        return {}
    operands, amaxes = spec.split(node.inputs)
    return {i: x for i, x in amaxes.items() if isinstance(operands[i], Var) and isinstance(x, Var)}
