"""Step passes that shrink the stacks which a forward scan saves for a backward one."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from mpjax._jaxpr import flow, kinds
from mpjax._jaxpr.compat import scan_layout
from mpjax._jaxpr.graph import Atom, Graph, Node, Var, dtype_of, map_bodies, renamed
from mpjax._jaxpr.inlining import extract
from mpjax._jaxpr.matching import source
from mpjax._jaxpr.retype import retypable, retype, widening_steps
from mpjax._ops.quantized.steps import Encode
from mpjax._training.codes import unrounded

_COPYING = kinds.CASTS | kinds.RESHAPES
_UNROUNDED = frozenset(["unrounded"])  # In place of a dtype.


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


Change = Callable[[Graph, _Stack], Graph]


def widen_outside(graph: Graph) -> Graph:
    """Moves the cast that widens a result of a call, or a stack of a scan, out of its body."""
    dtypes = {
        result: dtype_of(steps[0].inputs[0])
        for node, _ in retypable(graph)
        if node.name not in ("while", "cond", "shard_map")
        for atom, result in _uncarried(node)
        if (steps := widening_steps(node.bodies[0], atom))
    }
    return widen_outside(retype(graph, dtypes)) if dtypes else graph  # Out of the next level.


def narrow_inside(graph: Graph) -> Graph:
    """Rounds what a scan stacks inside it, where all that read the stack round it anyway."""
    roundings, dtypes = functools.cache(_find_roundings), {}
    for node, around in retypable(graph):
        for _, stack in _uncarried(node) if node.name == "scan" else ():
            if len(found := roundings(around)[stack]) == 1 and found != _UNROUNDED:
                (dtypes[stack],) = found
    return retype(graph, dtypes)


def _uncarried(node: Node) -> list[tuple[Atom, Var]]:
    """Pairs the outputs of a node's one body with its results, but for a scan's carry."""
    first = scan_layout(node.params, node.inputs)[1] if node.name == "scan" else 0
    return list(zip(node.bodies[0].outputs, node.outputs, strict=True))[first:]


def _find_roundings(graph: Graph) -> flow.Facts[frozenset]:
    """Finds the dtypes to which the readers of each value round it."""

    def step(node: Node, roundings: flow.Facts[frozenset]) -> frozenset:
        if node.name in kinds.MOVES:
            return roundings.union(node.outputs)
        return frozenset([dtype_of(node.result)]) if kinds.is_narrowing(node) else _UNROUNDED

    outputs = [_UNROUNDED] * len(graph.outputs)
    return flow.backward(graph, outputs, frozenset(), step, enters_bodies=False)


def unstack_weights(graph: Graph) -> Graph:
    """The backward scan rounds each layer's weights again, in place of a copy of their stack."""
    return _changed(graph, _from_the_weights)


def stack_codes(graph: Graph) -> Graph:
    """What the backward scan only quantizes is saved as the forward scan's codes."""
    return _changed(graph, _as_codes)


def _from_the_weights(graph: Graph, stack: _Stack) -> Graph:
    (body,), atom = stack.writer.bodies, stack.written
    steps: list[Node] = []
    while step := body.producer(atom, *_COPYING):
        steps, atom = [step, *steps], step.inputs[0]
    start = sum(scan_layout(stack.writer.params, stack.writer.inputs))
    scanned = dict(zip(body.inputs[start:], stack.writer.inputs[start:], strict=True))
    if not (isinstance(atom, Var) and atom in scanned and any(map(kinds.is_narrowing, steps))):
        return graph
    if graph.producer(source(graph, scanned[atom], _COPYING)):  # It may not be in memory anyway.
        return graph
    again = extract(steps, [atom], [stack.written])
    nodes = (*again.nodes[:-1], again.nodes[-1].replace(outputs=(stack.read,)))
    nodes += stack.reader.bodies[0].nodes
    inputs = renamed(stack.reader.bodies[0].inputs, {stack.read: again.inputs[0]})
    reader = _with_body(stack.reader, inputs=inputs, nodes=nodes)
    reader = reader.replace(inputs=_with(reader.inputs, stack.operand, scanned[atom]))
    return _swapped(graph, {stack.reader: reader})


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


def _changed(graph: Graph, change: Change) -> Graph:
    if not any(node.name == "scan" for node, _ in graph.walk()):
        return graph
    nodes = [map_bodies(node, lambda body: _changed(body, change)) for node in graph.nodes]
    graph = graph.replace(nodes=tuple(nodes))
    for var in [var for node in nodes if node.name == "scan" for var in node.outputs]:
        if stack := _as_stack(graph, var):
            graph = change(graph, stack)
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
