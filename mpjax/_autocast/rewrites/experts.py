"""A pass that hands each wide ragged dot to our matmul, which is lowered in tiles.

Nothing is rounded. Only the order of the sums changes.
"""

from mpjax._autocast.context import Context, changes_no_bit
from mpjax._formats import Precision
from mpjax._jaxpr.graph import Graph, Node, dtype_of
from mpjax._ops.matmul import HIGHEST, Matmul, spec_of

_WIDE = {precision.jax_dtype: precision for precision in (Precision.FP32, Precision.FP64)}


def tile_wide_experts(graph: Graph, context: Context) -> Graph:
    def replacement(node: Node, _: Graph) -> list[Node] | None:
        if node.name != "ragged_dot_general" or (policy := context.policy_at(node)).is_off:
            return None
        # The model's policy decides: a rule that keeps the experts in f32 asks only for that.
        return None if changes_no_bit(context.policy) and changes_no_bit(policy) else _as_ours(node)

    return graph.splice(replacement)


def _as_ours(node: Node) -> list[Node] | None:
    dtype, *others = set(map(dtype_of, (*node.inputs[:2], node.result)))
    is_exact = node.params["precision"] == HIGHEST and node.params.get("reduction_order") is None
    if others or dtype not in _WIDE or not is_exact:
        return None
    return [node.beside(Matmul(spec_of(node, _WIDE[dtype], dtype)), node.inputs, node.outputs)]
