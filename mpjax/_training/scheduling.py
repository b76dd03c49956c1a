"""Step passes that keep XLA from making a wide copy long before it is read, or holding it after."""

from jax import lax

from mpjax._jaxpr import flow, kinds
from mpjax._jaxpr.graph import Graph, Node, Var, is_narrow, variables


def widen_apart(graph: Graph) -> Graph:
    """Keeps the compiler from merging a wide matmul's cast of a weight with the optimizer's.

    It would hold the wide copy until the update. Negating before and after the cast is exact.
    """
    weights = {var for var in graph.consts if is_narrow(var)}
    if not weights:
        return graph
    outputs = [False] * len(graph.outputs)
    is_multiplied = flow.backward(graph, outputs, False, _multiplies_wide, enters_bodies=False)
    nodes: list[Node] = []
    for node in graph.nodes:
        is_weight = kinds.is_widening(node) and not weights.isdisjoint(variables(node.inputs))
        if is_weight and is_multiplied[node.result]:
            narrow, wide = Var(node.inputs[0].aval), Var(node.result.aval)
            nodes.append(node.beside(lax.neg_p, node.inputs, [narrow]))
            nodes.append(node.replace(inputs=(narrow,), outputs=(wide,)))
            node = node.beside(lax.neg_p, [wide], node.outputs)
        nodes.append(node)
    return graph.replace(nodes=tuple(nodes))


def _multiplies_wide(node: Node, is_multiplied: flow.Facts[bool]) -> bool:
    if node.name in kinds.MATMULS and node.record.written_under:
        spec = kinds.matmul_spec(node)
        return spec is None or (spec.operand_dtype.itemsize >= 4 and spec.exact is None)
    return node.name in kinds.MOVES and is_multiplied.union(node.outputs)
