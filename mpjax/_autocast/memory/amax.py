"""Finding the amax of a quantized matmul's operands, or an f16 layer's weight, in a step apart.

All that read a value then share one search, and the backward pass is handed its result: a weight's
scale is found once a step, under a scan and a checkpoint too.
"""

import dataclasses
from typing import Any

import numpy as np

from mpjax._autocast.rewrites.dequantization.deferral import placeholder_p
from mpjax._jaxpr import flow, kinds
from mpjax._jaxpr.graph import Atom, Graph, Node, Var, dtype_of, is_float, shape_of, size
from mpjax._jaxpr.matching import source
from mpjax._ops import thresholds
from mpjax._ops.matmul import Matmul
from mpjax._ops.quantized.steps import Amax, amax_type


def with_amaxes(graph: Graph) -> Graph:
    if not any(_scaled_axes(node) for node, _ in graph.walk()):
        return graph
    # A frozen matrix stays codes up to its matmul, which runs on tangents too.
    is_frozen = find_frozen(graph)
    found: dict[tuple[Atom, Amax], Var] = {}

    def replacement(node: Node, around: Graph) -> list[Node] | None:
        if is_frozen.union(node.inputs):
            return None
        nodes, amaxes = [], {}
        for slot, axes in _scaled_axes(node).items():
            value = source(around, node.inputs[slot], ["with_gradient_of"])
            if not isinstance(value, Var) or not is_float(value) or _is_reduced(value.aval):
                continue
            key = value, Amax(node.op.spec.precision, axes)
            if key not in found:
                found[key] = Var(amax_type(value.aval, axes))
                nodes.append(node.beside(key[1], [value], [found[key]]))
            amaxes[slot] = found[key]
        if not amaxes:
            return None
        op = Matmul(dataclasses.replace(node.op.spec, amaxes=tuple(amaxes)))
        return [*nodes, node.replace(op=op, inputs=(*node.inputs, *amaxes.values()))]

    return graph.splice(replacement)


def _scaled_axes(node: Node) -> dict[int, tuple[int, ...]]:
    """Returns the axes of each operand's amax. A head has none, since it may be cut into chunks."""
    spec = kinds.matmul_spec(node)
    if spec is None or may_be_cut(node) or all(dtype_of(x) == np.float16 for x in node.inputs):
        return {}
    return spec.scaled_axes([len(shape_of(atom)) for atom in node.inputs])


def _is_reduced(aval: Any) -> bool:
    """Whether its gradient is left unreduced on a mesh. Its amax would have no type."""
    return bool(aval.sharding.spec.reduced)


def may_be_cut(matmul: Node) -> bool:
    """Whether it is a head that is large enough to be cut into chunks."""
    return matmul.record.is_head and 2 * size(matmul.result) >= thresholds.CHUNKED_LOGITS


def find_frozen(graph: Graph) -> flow.Facts[bool]:
    """Which values are made from a frozen matrix, with no matmul on the way."""
    if not any(node.op is placeholder_p for node in graph.nodes):
        return flow.Facts(False)
    return flow.forward(graph, [False] * len(graph.inputs), False, _is_frozen)


def _is_frozen(node: Node, is_frozen: flow.Facts[bool]) -> bool:
    if node.name in kinds.MATMULS:
        return False
    return node.op is placeholder_p or is_frozen.union(node.inputs)
