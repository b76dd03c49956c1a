"""Step passes that shrink the stacks which a forward scan saves for a backward one."""

from collections.abc import Callable
from typing import Any, NamedTuple

from mpjax._jaxpr import kinds
from mpjax._jaxpr.compat import scan_layout
from mpjax._jaxpr.graph import Atom, Graph, Node, Var, dtype_of, like, map_bodies, renamed
from mpjax._jaxpr.inlining import extract
from mpjax._jaxpr.matching import source
from mpjax._ops.quantized.steps import Encode
from mpjax._training.codes import unrounded

_COPYING = kinds.names("convert_element_type reshape transpose squeeze")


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


Change = Callable[[Graph, _Stack], dict[Node, Node]]


def unstack_weights(graph: Graph) -> Graph:
    """The backward scan rounds each layer's weights again, in place of a copy of their stack."""
    return _changed(graph, _from_the_weights)


def stack_codes(graph: Graph) -> Graph:
    """What the backward scan only quantizes is saved as the forward scan's codes."""
    return _changed(graph, _as_codes)


def _from_the_weights(graph: Graph, stack: _Stack) -> dict[Node, Node]:
    (body,), atom = stack.writer.bodies, stack.written
    steps: list[Node] = []
    while step := body.producer(atom, *_COPYING):
        steps, atom = [step, *steps], step.inputs[0]
    start = sum(scan_layout(stack.writer.params, stack.writer.inputs))
    scanned = dict(zip(body.inputs[start:], stack.writer.inputs[start:], strict=True))
    if not (isinstance(atom, Var) and atom in scanned and any(map(kinds.is_narrowing, steps))):
        return {}
    if graph.producer(source(graph, scanned[atom], _COPYING)):  # It may not be in memory anyway.
        return {}
    again = extract(steps, [atom], [stack.written])
    nodes = (*again.nodes[:-1], again.nodes[-1].replace(outputs=(stack.read,)))
    nodes += stack.reader.bodies[0].nodes
    return {stack.reader: _reading(stack, scanned[atom], again.inputs[0], nodes)}


def _as_codes(graph: Graph, stack: _Stack) -> dict[Node, Node]:
    (forward,), (backward,) = stack.writer.bodies, stack.reader.bodies
    again, *others = backward.users[stack.read] or [None]
    if others or again is None or again.name != Encode.name or again.inputs[0] is not stack.read:
        return {}
    saved = dict(zip(stack.writer.outputs, forward.outputs, strict=True))
    given: dict[Any, Any] = dict(zip(backward.inputs, stack.reader.inputs, strict=True))
    operands = unrounded(forward, stack.written), saved.get(given.get(again.inputs[1]))  # type: ignore[arg-type]
    first = next((n for n in forward.nodes if n.op == again.op and n.inputs == operands), None)
    if first is None:
        return {}
    codes = like(stack.writer.outputs[stack.result], dtype_of(first.result))
    outputs = _with(forward.outputs, stack.result, first.result)
    nodes = tuple(node for node in backward.nodes if node is not again)
    return {
        stack.writer: stack.writer.replace(
            outputs=_with(stack.writer.outputs, stack.result, codes),
            bodies=(forward.replace(outputs=outputs, origin=None).pruned(),),
        ),
        stack.reader: _reading(stack, codes, again.result, nodes),
    }


def _reading(stack: _Stack, outer: Atom, inner: Var, nodes: tuple[Node, ...]) -> Node:
    """The reader, with `outer` in place of the stack, and `nodes` for its body."""
    (body,) = stack.reader.bodies
    body = body.replace(inputs=renamed(body.inputs, {stack.read: inner}), nodes=nodes, origin=None)
    inputs = _with(stack.reader.inputs, stack.operand, outer)
    return stack.reader.replace(inputs=inputs, bodies=(body,))


def _changed(graph: Graph, change: Change) -> Graph:
    if not any(node.name == "scan" for node, _ in graph.walk()):
        return graph
    nodes = [map_bodies(node, lambda body: _changed(body, change)) for node in graph.nodes]
    graph = graph.replace(nodes=tuple(nodes))
    for var in [var for node in nodes if node.name == "scan" for var in node.outputs]:
        if (stack := _as_stack(graph, var)) and (new := change(graph, stack)):
            graph = graph.replace(nodes=tuple(new.get(n, n) for n in graph.nodes), origin=None)
    return graph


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
