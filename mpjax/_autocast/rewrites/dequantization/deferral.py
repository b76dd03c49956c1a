"""Replays a graph with its frozen matrices left as codes, up to the matmuls that read them.

They pass through slices, loops, branches and checkpoints as they are. So a scanned stack is
dequantized a layer at a time, and an embedding only in the rows that are looked up.
"""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

from jax import lax

from mpjax._autocast.context import Context
from mpjax._autocast.normalize import Finished
from mpjax._autocast.rewrites.dequantization.matrix import Matrix, multiply, placeholder_p
from mpjax._jaxpr import kinds
from mpjax._jaxpr.compat import scan_layout
from mpjax._jaxpr.graph import Graph, Node, Op, Var, is_float
from mpjax._jaxpr.inlining import is_plain_call
from mpjax._jaxpr.record import BLANK
from mpjax._jaxpr.reentry import can_reenter, reenter
from mpjax._jaxpr.replay import apply, replay


def defer_dequantization(graph: Graph, context: Context) -> Graph:
    """Closes the graph into one node, which no other pass can read. So it comes last."""
    first = next((node for node in graph.nodes if node.op is placeholder_p), None)
    if first is None:
        return graph
    inputs = tuple(Var(var.aval) for var in graph.inputs)
    outputs = tuple(Var(atom.aval) for atom in graph.outputs)
    node = first.beside(_Deferred(graph), inputs, outputs).replace(
        record=BLANK,
        bodies=(graph,),
        has_effects=any(each.has_effects for each in graph.nodes),
    )
    return Graph(inputs, (node,), outputs)


@dataclasses.dataclass(frozen=True)
class _Deferred(Op):
    graph: Graph
    name = "deferred"

    def __call__(self, *operands: Any) -> Sequence[Any]:
        return _run_wide(self.graph, *operands[1:])


def _run(graph: Graph, *args: Any) -> list[Any]:
    return replay(graph, args, _apply)


def _run_wide(graph: Graph, *args: Any) -> list[Any]:
    return _wide(_run(graph, *args))


def _wide(values: Sequence[Any]) -> list[Any]:
    return [value.wide() if isinstance(value, Matrix) else value for value in values]


def _apply(node: Node, operands: list[Any]) -> Sequence[Any]:
    if node.op is placeholder_p:
        return [Matrix(operands[0], lax.stop_gradient(operands[1]))]
    places = [i for i, operand in enumerate(operands) if isinstance(operand, Matrix)]
    if not places:
        return apply(node, operands)
    if isinstance(node.op, Finished):  # The matrix belongs to a model that was wrapped by itself.
        node = node.op.node
    if node.name == "with_gradient_of":
        return operands[:1]
    if places == [0] and (results := operands[0].then(node, operands[1:])):
        return results
    if node.name in kinds.MATMULS and len(places) == 1 and is_float(node.inputs[1 - places[0]]):
        return [multiply(node, operands, places[0])]
    if is_plain_call(node) or node.name == "remat2":
        return reenter(node, operands, _run)
    if node.name == "scan":
        start, count = scan_layout(node.params, node.inputs)
        carry, layers = operands[start : start + count], operands[start + count :]
        operands = [*operands[:start], *_wide(carry), *map(_by_layer, layers)]
    elif node.name == "while":
        start = len(operands) - len(node.outputs)
        operands = [*operands[:start], *_wide(operands[start:])]
    elif not (node.name == "cond" and can_reenter(node)):
        return apply(node, _wide(operands))
    return reenter(node, operands, _run_wide)


def _by_layer(stack: Any) -> Any:
    if not isinstance(stack, Matrix):
        return stack
    if (layers := stack.along([0])) is not None:
        return layers
    warnings.warn(
        f"A frozen stack of shape {stack.shape} is reshaped before a scan, or scanned along its "
        "last axis, so all its layers are dequantized at once. Stack them on the first axis.",
        stacklevel=2,
    )
    return stack.wide()
