"""A step pass that keeps the codes of `saved=int8` as they are until their cotangent is there.

XLA's CPU back end runs each step as soon as it can, and no barrier holds it. It would decode all
the codes in the forward pass, and keep the wide results.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jax import lax

from mpjax._jaxpr.graph import Graph, Node, Op, Var, is_float, renamed, variables
from mpjax._jaxpr.record import Role
from mpjax._ops.copies import is_encoding
from mpjax._ops.waiting import after_reading, has_a_first_element


@dataclasses.dataclass(frozen=True)
class _Waiting(Op):
    """The scales of some codes. On a CPU they wait for the second operand, a cotangent."""

    name = "waiting"

    def __call__(self, *operands: Any) -> Sequence[Any]:
        return [lax.platform_dependent(*operands, cpu=after_reading, default=lambda x, _: x)]


def delay_decoding(graph: Graph) -> Graph:
    """A loop's rounds take turns anyway, so only the outermost graph needs it."""
    nodes: list[Node] = []
    waiting: dict[Var, Var] = {}
    for node in graph.nodes:
        if _is_recomputation(node):
            for var in variables(node.inputs):
                if var not in waiting and _is_scale(graph, var):
                    waiting[var] = Var(var.aval)
                    nodes.append(node.beside(_Waiting(), [var, node.inputs[-1]], [waiting[var]]))
            node = node.replace(inputs=renamed(node.inputs, waiting))
        nodes.append(node)
    return graph.replace(nodes=tuple(nodes)) if waiting else graph


def _is_recomputation(node: Node) -> bool:
    """Its last operand is a cotangent. A head's is needed at once, and may never exist whole."""
    if node.name != "remat2" or not (node.params["differentiated"] and node.inputs):
        return False
    cotangent, decision = node.inputs[-1], node.record.decision
    is_head = decision is not None and decision.role is Role.HEAD
    return not is_head and is_float(cotangent) and has_a_first_element(cotangent.aval)


def _is_scale(graph: Graph, var: Var) -> bool:
    maker = graph.producer(var)
    return maker is not None and is_encoding(maker) and var is not maker.result
