"""A step pass that saves what a backward scan only quantizes as the forward scan's codes."""

from typing import Any, NamedTuple

from mpjax._jaxpr.compat import scan_layout
from mpjax._jaxpr.graph import Atom, Graph, Node, Var, dtype_of, map_bodies
from mpjax._jaxpr.retype import retype
from mpjax._ops.quantized.steps import Encode
from mpjax._training.codes import unrounded


class _Stack(NamedTuple):
    """A result of one scan that only another reads, with its place in each."""

    writer: Node
    result: int
    reader: Node
    operand: int

    @property
    def written(self) -> Atom:
        return self.writer.bodies[0].outputs[self.result]

    @property
    def read(self) -> Var:
        return self.reader.bodies[0].inputs[self.operand]


def stack_codes(graph: Graph) -> Graph:
    if not any(node.name == "scan" for node, _ in graph.walk()):
        return graph
    nodes = [map_bodies(node, stack_codes) for node in graph.nodes]
    graph = graph.replace(nodes=tuple(nodes))
    for var in [var for node in nodes if node.name == "scan" for var in node.outputs]:
        if stack := _as_stack(graph, var):
            graph = _as_codes(graph, stack)
    return graph


def _as_codes(graph: Graph, stack: _Stack) -> Graph:
    (forward,), (backward,) = stack.writer.bodies, stack.reader.bodies
    again, *others = backward.users[stack.read] or [None]
    if others or again is None or again.name != Encode.name or again.inputs[0] is not stack.read:
        return graph
    saved = dict(zip(stack.writer.outputs, forward.outputs, strict=True))
    given: dict[Any, Any] = dict(zip(backward.inputs, stack.reader.inputs, strict=True))
    operands = unrounded(forward, stack.written), saved.get(given.get(again.inputs[1]))  # type: ignore[arg-type]
    first = next((n for n in forward.nodes if n.op == again.op and n.inputs == operands), None)
    if first is None:
        return graph
    # The stack holds the codes widened, and the reader casts them back. `retype` drops both casts.
    widening = first.cast(first.result, Var(stack.written.aval))
    outputs = _with(forward.outputs, stack.result, widening.result)
    writer = _with_body(stack.writer, nodes=(*forward.nodes, widening), outputs=outputs)
    nodes = _with(backward.nodes, backward.positions[again], again.cast(stack.read, again.result))
    reader = _with_body(stack.reader, nodes=nodes)
    held = dict.fromkeys(
        [writer.outputs[stack.result], stack.read, again.result], dtype_of(first.result)
    )
    return retype(_swapped(graph, {stack.writer: writer, stack.reader: reader}), held)


def _with_body(scan: Node, **changes: Any) -> Node:
    return scan.replace(bodies=(scan.bodies[0].replace(origin=None, **changes),))


def _swapped(graph: Graph, nodes: dict[Node, Node]) -> Graph:
    return graph.replace(nodes=tuple(nodes.get(node, node) for node in graph.nodes), origin=None)


def _as_stack(graph: Graph, var: Var) -> _Stack | None:
    writer, (reader, *others) = graph.producer(var), graph.users[var] or [None]
    if others or writer is None or reader is None or reader.name != "scan":
        return None
    stack = _Stack(writer, writer.outputs.index(var), reader, reader.inputs.index(var))
    is_stacked = stack.result >= scan_layout(writer.params, writer.inputs)[1]
    is_scanned = stack.operand >= sum(scan_layout(reader.params, reader.inputs))
    return stack if is_stacked and is_scanned else None


def _with(items: tuple[Any, ...], position: int, item: Any) -> tuple[Any, ...]:
    return (*items[:position], item, *items[position + 1 :])
