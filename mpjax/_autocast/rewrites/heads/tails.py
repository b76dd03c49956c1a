"""Heads in a forward pass. A tail is a head with the steps that reduce its logits.

A pass with no gradient runs each tail in chunks. A loop or a `shard_map` would save a tail's logits
for a backward pass of its own, so there the tail is checkpointed, and then chunked in both passes.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

from mpjax._autocast.context import Context, changes_no_bit
from mpjax._autocast.normalize import Finished
from mpjax._autocast.rewrites.heads.chunking import CONTAINERS, chunk_under, has_chunks, policy_of
from mpjax._autocast.rewrites.heads.region import as_head, is_head
from mpjax._jaxpr import compat, kinds
from mpjax._jaxpr.control import has_rule
from mpjax._jaxpr.graph import Graph, Node, Op, map_bodies, size, variables
from mpjax._jaxpr.inlining import extract, free_variables, inline, is_plain_call
from mpjax._jaxpr.matching import reached
from mpjax._jaxpr.record import BLANK
from mpjax._jaxpr.replay import as_function
from mpjax._jaxpr.shortcut import with_shortcut
from mpjax._jaxpr.tracing import trace_in_place_of
from mpjax._ops.recomputed import Recomputed
from mpjax._policy import PrecisionPolicy


@dataclasses.dataclass(frozen=True)
class _Tail(Op):
    """Runs `whole` by way of its chunked form, or with none, under a checkpoint."""

    whole: Graph
    chunked: Graph | None
    name = "tail"

    def __call__(self, *operands: Any) -> Sequence[Any]:
        if self.chunked is None:
            return compat.checkpoint(as_function(self.whole), prevent_cse=False)(*operands)
        return with_shortcut(as_function(self.whole), as_function(self.chunked), operands)


def chunk_scoring(graph: Graph, context: Context) -> Graph:
    """A pass. An eager call is left alone, since its loop would be compiled each time."""
    if not context.is_traced or changes_no_bit(context.policy):
        return graph
    if any(isinstance(node.op, Finished) for node, _ in graph.walk()):
        graph = graph.splice(_reopened)
    return _wrapped(graph, context.policy, checkpoints=False)


def saves_logits(step: Graph) -> bool:
    """Whether a loop or the like in a differentiated step hands on what may be a head's logits."""
    return policy_of(step) is not None and any(
        _splits_passes(outer) and 2 * size(atom) >= size(node.result)
        for node, around in step.walk()
        if _gives_logits(node) and not node.record.is_backward
        for outer in around
        for atom in outer.outputs
    )


def checkpoint_tails(loss: Graph) -> Graph:
    """`loss`, which is yet to be differentiated."""
    policy = policy_of(loss)
    return loss if policy is None else _wrapped(loss, policy, checkpoints=True)


def _reopened(node: Node, _: Graph) -> list[Node] | None:
    """The head may be that of a model which was wrapped by itself."""
    if not isinstance(node.op, Finished):
        return None
    return [node.op.node.replace(inputs=node.inputs, outputs=node.outputs)]


def _splits_passes(node: Node) -> bool:
    return node.name in CONTAINERS and node.name != "remat2" and not is_plain_call(node)


def _gives_logits(node: Node) -> bool:
    """Whether it is a large head, or the call around one whose rule saves its operand in int8."""
    if isinstance(node.op, Recomputed) or has_rule(node):
        body = node.op.region if isinstance(node.op, Recomputed) else node.bodies[0]
        sizes = list(map(size, node.outputs))
        return any(_gives_logits(inner) and sizes == [size(inner.result)] for inner in body.nodes)
    return is_head(node) and as_head(node) is not None


def _holds_a_head(graph: Graph) -> bool:
    return any(_gives_logits(node) for node, _ in graph.walk())


def _wrapped(
    graph: Graph, policy: PrecisionPolicy, around: Node | None = None, *, checkpoints: bool
) -> Graph:
    def opened(node: Node) -> Graph | None:
        return node.bodies[0] if is_plain_call(node) and _holds_a_head(node.bodies[0]) else None

    def inside(node: Node) -> Node:
        if node.name not in CONTAINERS:
            return node
        return map_bodies(node, lambda body: _wrapped(body, policy, node, checkpoints=checkpoints))

    if not _holds_a_head(graph):
        return graph
    new = inline(graph, opened, is_body=around is not None)
    new = new.replace(nodes=tuple(map(inside, new.nodes)), origin=None)
    is_wanted = not checkpoints or (around and _splits_passes(around))
    for head in [node for node in new.nodes if is_wanted and _gives_logits(node)]:
        if head in new.positions:  # Or it was in another's tail.
            new = _tail_wrapped(new, head, policy, checkpoints)
    return new if any(isinstance(node.op, _Tail) for node, _ in new.walk()) else graph


def _tail_wrapped(graph: Graph, head: Node, policy: PrecisionPolicy, checkpoints: bool) -> Graph:
    on_logits = _on_logits(graph, head)
    needed = set(reached(on_logits, lambda node: map(graph.producer, node.inputs)))
    tail = needed.intersection(reached(on_logits, graph.readers))
    start = min(map(graph.positions.__getitem__, tail))
    if any(node.has_effects and node in needed for node in graph.nodes[start:]):
        return graph
    nodes = [node for node in graph.nodes if node in tail]
    inputs = free_variables(nodes)
    outputs = [var for n in nodes for var in n.outputs if not tail.issuperset(graph.users[var])]
    if any(2 * size(var) >= size(head.result) for var in outputs):
        return graph
    whole = extract(nodes, inputs, outputs)
    # Traced again, it is JAX's own steps, which can be followed row by row.
    plain = trace_in_place_of(head.replace(inputs=tuple(inputs)), as_function(whole))
    chunked = chunk_under(plain, policy)
    if not has_chunks(chunked):
        return graph
    op = _Tail(whole, None if checkpoints else chunked)
    rest = [node for node in graph.nodes[start:] if node not in tail]
    before, after = [n for n in rest if n in needed], [n for n in rest if n not in needed]
    call = head.beside(op, inputs, outputs).replace(record=BLANK)
    return graph.replace(nodes=(*graph.nodes[:start], *before, call, *after))


def _on_logits(graph: Graph, head: Node) -> set[Node]:
    """The nodes that values as large as its logits link to `head`, one-hot labels among them."""

    def neighbours(node: Node) -> Iterable[Node | None]:
        operands = () if node is head or node.name in kinds.MATMULS else variables(node.inputs)
        for var in (*operands, *node.outputs):
            if 2 * size(var) >= size(head.result) and (maker := graph.producer(var)):
                yield from (maker, *graph.users[var])

    return set(reached([head], neighbours))
