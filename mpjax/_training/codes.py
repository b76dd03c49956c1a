"""A step pass that quantizes each value once, where a whole tensor has one scale.

The forward matmuls and the gradients' then read one 8-bit copy. So that is what is saved, and what
is gathered across devices.
"""

from typing import Any

from mpjax._jaxpr import kinds
from mpjax._jaxpr.graph import Atom, Graph, Node, Var, dtype_of, like, map_bodies
from mpjax._ops.quantized.steps import Encode, has_one_scale


def share_codes(graph: Graph) -> Graph:
    """Codes have no derivative, and a step with refs cannot borrow that of its original."""
    return graph if graph.uses_refs() else _with_codes(graph)


def has_codes(graph: Graph) -> bool:
    return any(node.name == Encode.name for node, _ in graph.walk())


def unrounded(graph: Graph, atom: Atom) -> Atom:
    """What `atom` is the bf16 copy of. Quantizing starts by rounding to that, so they agree."""
    cast = graph.producer(atom)
    is_copy = cast is not None and kinds.is_narrowing(cast) and dtype_of(atom).name == "bfloat16"
    return cast.inputs[0] if cast and is_copy and isinstance(cast.inputs[0], Var) else atom


def _with_codes(graph: Graph) -> Graph:
    if not any(_amaxes(node) for node, _ in graph.walk()):
        return graph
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


def _keys(graph: Graph, node: Node) -> dict[int, tuple[Atom, Var]]:
    """For each operand that can be codes, what they are made from."""
    return {i: (unrounded(graph, node.inputs[i]), amax) for i, amax in _amaxes(node).items()}


def _amaxes(node: Node) -> dict[int, Any]:
    spec = kinds.matmul_spec(node)
    if not (spec and spec.amaxes and spec.precision.is_scaled and has_one_scale(spec.precision)):
        return {}
    operands, amaxes = spec.split(node.inputs)
    return {i: x for i, x in amaxes.items() if isinstance(operands[i], Var) and isinstance(x, Var)}
