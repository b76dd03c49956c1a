"""Heads in a forward pass. A tail is a head with the steps that reduce its logits.

A pass with no gradient runs each tail in chunks. A loop or a `shard_map` would save a tail's logits
for a backward pass of its own, so there the tail is checkpointed, and then chunked in both passes.
A head whose logits would leave a checkpoint is moved out of it.
"""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from mpjax._autocast.context import Context, changes_no_bit
from mpjax._autocast.normalize import Finished
from mpjax._autocast.rewrites.heads.chunking import CONTAINERS, chunk_under, has_chunks, policy_of
from mpjax._autocast.rewrites.heads.labels import fuse_labels
from mpjax._autocast.rewrites.heads.region import MOST_PARTS, as_head, is_head, with_many_classes
from mpjax._autocast.rewrites.heads.spellings import convolutions_as_dots
from mpjax._jaxpr import compat, kinds
from mpjax._jaxpr.control import has_rule, read
from mpjax._jaxpr.graph import Graph, Node, Op, Var, map_bodies, size, variables
from mpjax._jaxpr.inlining import extract, free_variables, inline, is_plain_call
from mpjax._jaxpr.matching import reached
from mpjax._jaxpr.record import BLANK, Role
from mpjax._jaxpr.replay import as_function
from mpjax._jaxpr.shortcut import with_shortcut
from mpjax._jaxpr.tracing import trace_in_place_of
from mpjax._ops.recomputed import Recomputed
from mpjax._policy import PrecisionPolicy


@dataclasses.dataclass(frozen=True)
class _Tail(Op):
    """Runs `whole` under a checkpoint, or else in chunks if nothing differentiates it."""

    whole: Graph
    policy: PrecisionPolicy
    is_checkpointed: bool
    name = "tail"

    def __call__(self, *operands: Any) -> Sequence[Any]:
        if self.is_checkpointed:
            return compat.checkpoint(as_function(self.whole), prevent_cse=False)(*operands)
        return with_shortcut(as_function(self.whole), _InChunks(self.policy), operands)


@dataclasses.dataclass(frozen=True)
class _InChunks:
    """Gives the chunked form of a tail's jaxpr, if it has one."""

    policy: PrecisionPolicy

    def __call__(self, whole: Any) -> Callable[..., Any] | None:
        chunked = _in_chunks(read(whole), self.policy)
        return None if chunked is None else as_function(chunked)

    def __repr__(self) -> str:
        return "in_chunks"


def _in_chunks(tail: Graph, policy: PrecisionPolicy) -> Graph | None:
    chunked = chunk_under(convolutions_as_dots(tail.pruned()), policy)
    return chunked if has_chunks(chunked) else None


def chunk_scoring(graph: Graph, context: Context) -> Graph:
    """A pass. An eager call is left alone, since its loop would be compiled each time."""
    if not context.is_traced or changes_no_bit(context.policy):
        return graph
    if any(isinstance(node.op, Finished) for node, _ in graph.walk()):
        graph = graph.splice(reopened)
    return _wrapped(graph, context.policy, checkpoints=False)


def saves_logits(step: Graph) -> bool:
    """Whether what may be logits, or their gradient, cross the edge of a loop or the like."""
    if policy_of(step) is None:
        return False
    sizes = set()
    for node, around in step.walk():
        if _gives_logits(node) and not node.record.is_backward:
            sizes.add(size(node.result))
            leaving = (atom for outer in filter(_splits_passes, around) for atom in outer.outputs)
            if any(2 * size(atom) >= size(node.result) for atom in leaving):
                return True
        elif node.name in kinds.MATMULS and node.record.is_head:
            closed = (n for n in around if n.name == "remat2" and n.params["prevent_cse"])
            if any(size(atom) in sizes for outer in closed for atom in outer.inputs):
                return True
    return False


def checkpoint_tails(loss: Graph) -> Graph:
    """`loss`, which is yet to be differentiated."""
    policy = policy_of(loss)
    return loss if policy is None else _wrapped(loss, policy, checkpoints=True)


def reopened(node: Node, _: Graph) -> list[Node] | None:
    """The head may be that of a model which was wrapped by itself."""
    if not isinstance(node.op, Finished):
        return None
    return [node.op.node.replace(inputs=node.inputs, outputs=node.outputs)]


def _splits_passes(node: Node) -> bool:
    return node.name in CONTAINERS and node.name != "remat2" and not is_plain_call(node)


def _gives_logits(node: Node, test: Callable[[Node], Any] = as_head) -> bool:
    """Whether it is a large head, or the call around one whose rule saves its operand in int8."""
    if isinstance(node.op, Recomputed) or has_rule(node):
        body = node.op.region if isinstance(node.op, Recomputed) else node.bodies[0]
        sizes = list(map(size, node.outputs))
        return any(_gives_logits(n, test) and sizes == [size(n.result)] for n in body.nodes)
    if node.record.decision and node.record.decision.role is Role.ARITHMETIC:  # A similarity.
        return as_head(node) is not None
    return is_head(node) and test(node) is not None


def _with_heads_after(checkpoint: Node, heads: list[Node]) -> Graph | None:
    """The body of `checkpoint`, checkpointed only up to those of `heads` whose logits leave it."""
    (body,) = checkpoint.bodies
    after: set[Node] = set()
    for head in heads:
        later = set(reached([head], body.readers))
        leaving = (atom for atom in body.outputs if body.producer(atom) in later)
        if 2 * sum(map(size, leaving)) >= size(head.result):
            after |= later
    if not after or checkpoint.has_effects or checkpoint.params["differentiated"]:
        return None
    before = [node for node in body.nodes if node not in after]
    inside = set(before)
    results = [v for n in before for v in n.outputs if not inside.issuperset(body.users[v])]
    trunk = checkpoint.unnamed().replace(
        inputs=body.inputs, outputs=tuple(results), bodies=(extract(before, body.inputs, results),)
    )
    nodes = (trunk, *(node for node in body.nodes if node in after))
    return body.replace(nodes=nodes, origin=None).pruned()


def _wrapped(
    graph: Graph, policy: PrecisionPolicy, around: Node | None = None, *, checkpoints: bool
) -> Graph:
    def gives_logits(node: Node) -> bool:
        # A `vmap` around a scoring pass may yet make many tokens of a few.
        return _gives_logits(node, as_head if checkpoints else with_many_classes)

    def holds_a_head(graph: Graph) -> bool:
        return any(gives_logits(node) for node, _ in graph.walk())

    def opened(node: Node) -> Graph | None:
        if node.name == "remat2" and node.bodies:
            return _with_heads_after(node, list(filter(gives_logits, node.bodies[0].nodes)))
        return node.bodies[0] if is_plain_call(node) and holds_a_head(node.bodies[0]) else None

    def inside(node: Node) -> Node:
        if node.name not in CONTAINERS:
            return node
        return map_bodies(node, lambda body: _wrapped(body, policy, node, checkpoints=checkpoints))

    if not holds_a_head(graph):
        return graph
    # A tail cannot tell that indices which are made before it count its rows.
    new = fuse_labels(inline(graph, opened, is_body=around is not None))
    new = new.replace(nodes=tuple(map(inside, new.nodes)), origin=None)
    is_wanted = not checkpoints or (around and _splits_passes(around))
    for head in [node for node in new.nodes if is_wanted and gives_logits(node)]:
        if head in new.positions:  # Or it was in another's tail.
            new = _tail_wrapped(new, head, policy, checkpoints)
    return new if checkpoints or any(isinstance(n.op, _Tail) for n, _ in new.walk()) else graph


def _tail_wrapped(graph: Graph, head: Node, policy: PrecisionPolicy, checkpoints: bool) -> Graph:
    logits = part = size(head.result)
    while True:  # It grows while slices of the logits, or their labels, cross its edge.
        on_logits = _on_logits(graph, head, part)
        needed = set(reached(on_logits, lambda node: map(graph.producer, node.inputs)))
        tail = needed.intersection(reached(on_logits, graph.readers))
        nodes = [node for node in graph.nodes if node in tail]
        outputs = [var for n in nodes for var in n.outputs if not tail.issuperset(graph.users[var])]
        read = {var for node in nodes for var in _beside_logits(node, head)}
        labels = (var for var in read if (maker := graph.producer(var)) and maker not in tail)
        edge = [size(var) for var in (*outputs, *labels)]
        if 2 * sum(edge) < logits or not logits / MOST_PARTS <= max(edge) < part / 2:
            break
        part = max(edge)
    if 2 * sum(map(size, outputs)) >= logits:
        return graph
    start = min(map(graph.positions.__getitem__, tail))
    if any(node.has_effects and node in needed for node in graph.nodes[start:]):
        return graph
    inputs = free_variables(nodes)
    whole = extract(nodes, inputs, outputs)
    if checkpoints:
        # Traced again, it is JAX's own steps, which can be followed row by row.
        plain = trace_in_place_of(head.replace(inputs=tuple(inputs)), as_function(whole))
        if _in_chunks(plain, policy) is None:
            return graph
    op = _Tail(whole, policy, checkpoints)
    rest = [node for node in graph.nodes[start:] if node not in tail]
    before, after = [n for n in rest if n in needed], [n for n in rest if n not in needed]
    call = head.beside(op, inputs, outputs).replace(record=BLANK)
    return graph.replace(nodes=(*graph.nodes[:start], *before, call, *after))


def _beside_logits(node: Node, head: Node) -> list[Var]:
    """The operands of `node`, unless it is a matmul that does not sum logits against labels."""
    is_layer = node.name in kinds.MATMULS and not (
        size(node.inputs[0]) == size(node.inputs[1]) > size(node.result)
    )
    return [] if is_layer or node is head else variables(node.inputs)


def _on_logits(graph: Graph, head: Node, elements: float) -> set[Node]:
    """The nodes that values of about this size link to `head`, one-hot labels among them."""

    def neighbours(node: Node) -> Iterable[Node | None]:
        for var in (*_beside_logits(node, head), *node.outputs):
            if 2 * size(var) >= elements and (maker := graph.producer(var)):
                yield from (maker, *graph.users[var])

    return set(reached([head], neighbours))
