"""Opening fused attention into its matmuls, whose work and ranges a report shows."""

import jax

from mpjax._jaxpr import marks
from mpjax._jaxpr.graph import Graph, Node
from mpjax._jaxpr.inlining import inline
from mpjax._ops.attention import attention_p, describe_back_end, unfused


def open_attention(graph: Graph) -> Graph:
    """`graph` with each attention as one block. Its calls keep their own, fused, jaxprs."""
    return inline(graph, _opened)


def _opened(node: Node) -> Graph | None:
    body = unfused(node)
    if body is None:
        return None
    if node.op is attention_p:
        client = jax.local_devices()[0].client
        platform = "cuda" if "cuda" in client.platform_version else client.platform
        avals = [atom.aval for atom in node.inputs]
        mark = marks.FUSED, describe_back_end(node.params["spec"], avals, platform)
    else:  # Its forward matmul has been looked at already.
        mark = marks.RECOMPUTED, ""
    return body.replace(nodes=tuple(marks.marked(inner, *mark) for inner in body.nodes))
