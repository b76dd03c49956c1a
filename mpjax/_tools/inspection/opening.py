"""Opening fused attention into its matmuls, whose work and ranges a report shows."""

from mpjax._jaxpr.graph import Graph, Node
from mpjax._jaxpr.inlining import inline
from mpjax._ops.attention import attention_p, unfused


def open_attention(graph: Graph) -> Graph:
    """`graph` with each attention as one block. Its calls keep their own, fused, jaxprs."""
    return inline(graph, _opened)


def _opened(node: Node) -> Graph | None:
    body = unfused(node)
    if body is None or node.op is attention_p:
        return body
    # A derivative computes the scores again, and they have been looked at already.
    return body.replace(nodes=tuple(inner.noting(is_recomputed=True) for inner in body.nodes))
