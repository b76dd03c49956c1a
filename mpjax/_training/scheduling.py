"""A step pass that keeps XLA from widening a weight long before it is read, or holding it after."""

from mpjax._jaxpr import kinds
from mpjax._jaxpr.graph import Atom, Graph, Node, Var, is_narrow
from mpjax._jaxpr.matching import source
from mpjax._jaxpr.retype import unwidened, widening_steps
from mpjax._ops.xla_workarounds import GPUS, Wait


def widen_apart(graph: Graph) -> Graph:
    """Widens a 16-bit weight anew for each wide matmul, once the other operand is there.

    XLA would widen all the weights first, and hold them until the backward pass or the update. A
    layer that may be split does this in its own lowering.
    """
    if any(map(is_narrow, graph.consts)) and any(_is_wide(node) for node, _ in graph.walk()):
        return graph.splice(_waiting_narrow).splice(_widening_late)
    return graph


def _waiting_narrow(node: Node, graph: Graph) -> list[Node] | None:
    """Moves a `wait` before the cast, whose wide result it would keep in memory."""
    if not (isinstance(node.op, Wait) and (steps := widening_steps(graph, node.inputs[0]))):
        return None
    nodes: list[Node] = []
    narrow = unwidened(steps, node.inputs[0], nodes)
    waiting = node.replace(inputs=(narrow, *node.inputs[1:]), outputs=(Var(narrow.aval),))
    return [*nodes, waiting, node.cast(waiting.result, node.result)]


def _widening_late(node: Node, graph: Graph) -> list[Node] | None:
    if not _is_wide(node) or getattr(kinds.matmul_spec(node), "exact", None) is not None:
        return None
    nodes: list[Node] = []
    operands = list(node.inputs)
    for place in (0, 1):
        steps = widening_steps(graph, operands[place])
        if steps and _is_given(graph, steps[0].inputs[0]):
            weight = unwidened(steps, operands[place], nodes)
            late, wide = Var(weight.aval), Var(operands[place].aval)
            awaited = node.inputs[1 - place]
            nodes.append(node.beside(Wait(on=("cpu", *GPUS)), [weight, awaited], [late]))
            nodes.append(node.cast(late, wide))
            operands[place] = wide
    return [*nodes, node.replace(inputs=tuple(operands))]


def _is_given(graph: Graph, atom: Atom) -> bool:
    """Whether `graph` only passes it on, as it does a weight."""
    return graph.producer(source(graph, atom, kinds.MOVES | {Wait.name})) is None


def _is_wide(node: Node) -> bool:
    if node.name not in kinds.MATMULS or not node.record.written_under:
        return False
    spec = kinds.matmul_spec(node)
    return spec is None or spec.operand_dtype.itemsize >= 4
