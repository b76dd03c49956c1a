"""Step passes that keep XLA from making a wide copy long before it is read, or holding it after."""

from jax import lax

from mpjax._jaxpr import flow, kinds
from mpjax._jaxpr.graph import Graph, Node, Var, is_float, is_narrow, renamed, variables
from mpjax._ops.copies import is_encoding
from mpjax._ops.xla_workarounds import Wait, has_a_first_element


def delay_decoding(graph: Graph) -> Graph:
    """Makes the decoding of `saved=int8` wait for its cotangent, on a CPU.

    It would run in the forward pass, and the wide results be kept. A loop's rounds take turns
    anyway, so only the outermost graph needs it.
    """
    nodes: list[Node] = []
    waiting: dict[Var, Var] = {}
    for node in graph.nodes:
        if _is_recomputation(node):
            for var in variables(node.inputs):
                if var not in waiting and _is_scale(graph, var):
                    waiting[var] = Var(var.aval)
                    operands = var, node.inputs[-1]
                    nodes.append(node.beside(Wait(on=("cpu",)), operands, [waiting[var]]))
            node = node.replace(inputs=renamed(node.inputs, waiting))
        nodes.append(node)
    return graph.replace(nodes=tuple(nodes)) if waiting else graph


def _is_recomputation(node: Node) -> bool:
    """Its last operand is a cotangent. A head's is needed at once, and may never exist whole."""
    if node.name != "remat2" or not (node.params["differentiated"] and node.inputs):
        return False
    cotangent = node.inputs[-1]
    return not node.record.is_head and is_float(cotangent) and has_a_first_element(cotangent.aval)


def _is_scale(graph: Graph, var: Var) -> bool:
    maker = graph.producer(var)
    return maker is not None and is_encoding(maker) and var is not maker.result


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
