"""What keeps a ragged dot, the matmul of a mixture of experts, from costing more than it must.

None of it changes a value, but for the order of a sum.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from mpjax._autocast.context import Context, changes_no_bit
from mpjax._formats import Precision
from mpjax._jaxpr.graph import Graph, Node, dtype_of, shape_of
from mpjax._jaxpr.retype import unwidened, widening_steps
from mpjax._ops.matmul import Matmul, spec_of
from mpjax._policy import PrecisionPolicy

_RAGGED = "ragged_dot_general"
_PRECISIONS = {
    precision.jax_dtype: precision
    for precision in (Precision.BF16, Precision.FP16, Precision.FP32, Precision.FP64)
}


def tile_wide_experts(graph: Graph, context: Context) -> Graph:
    """Hands each ragged dot that is still JAX's to our matmul, with its dtypes and `precision`."""

    def replacement(node: Node, around: Graph) -> list[Node] | None:
        if node.name == "matmul" and node.op.spec.base.name == _RAGGED:
            return _on_stored_weights(node, around)
        if node.name != _RAGGED or (policy := context.policy_at(node)).is_off:
            return None
        # The model's policy decides: a rule that keeps the experts in f32 asks only for that.
        return None if changes_no_bit(context.policy) and changes_no_bit(policy) else _as_ours(node)

    return graph.splice(replacement)


def returns_rounded_experts(
    graph: Graph, rebuild: Callable[[list[Any]], Any], policy: PrecisionPolicy
) -> bool:
    """Whether a function returns just a ragged dot's result, which is cast to the compute dtype.

    The dot can then write that dtype, in place of an f32 array of twice the size.
    """
    dtype = policy.compute_precision.jax_dtype
    if len(graph.outputs) != 1 or dtype.itemsize != 2 or policy.output_dtype != dtype:
        return False
    while (node := graph.producer(graph.outputs[0])) and node.name == "jit" and node.bodies:
        graph = node.bodies[0].replace(
            outputs=(node.bodies[0].outputs[node.outputs.index(graph.outputs[0])],)
        )
    if node is None or node.name != _RAGGED:
        return False
    result = jax.ShapeDtypeStruct(shape_of(node.result), dtype)
    return rebuild([result]) is result  # In a container, its name may keep it wide.


def _as_ours(node: Node) -> list[Node] | None:
    lhs, rhs, result = map(dtype_of, (*node.inputs[:2], node.result))
    if not all(dtype in _PRECISIONS for dtype in (lhs, rhs, result)):
        return None
    common = lhs if lhs == rhs else max(np.dtype(np.float32), lhs, rhs, key=lambda x: x.itemsize)
    if result.itemsize > max(common.itemsize, 4) or node.params.get("reduction_order") is not None:
        return None
    spec = spec_of(node, _PRECISIONS[common], result)
    return [node.beside(Matmul(spec), node.inputs, node.outputs)]


def _on_stored_weights(node: Node, graph: Graph) -> list[Node] | None:
    """Reads 16-bit weights as they are, where their gradient would be rounded at once."""
    lhs, rhs, sizes = node.inputs
    steps = widening_steps(graph, rhs)
    is_shared = any(len(graph.users[var]) > 1 for step in steps for var in step.outputs)
    if not steps or is_shared or dtype_of(steps[0].inputs[0]) != node.op.spec.operand_dtype:
        return None
    nodes: list[Node] = []
    stored = unwidened(steps, rhs, nodes)
    return [*nodes, node.replace(inputs=(lhs, stored, sizes))]
