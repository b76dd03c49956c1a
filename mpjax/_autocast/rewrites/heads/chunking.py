"""Choosing the heads of a whole step, and opening the calls that hide their losses."""

import functools
from collections.abc import Collection

from mpjax._autocast.context import changes_no_bit
from mpjax._autocast.precision.facts import Origin
from mpjax._autocast.precision.origins import find_activations
from mpjax._autocast.rewrites.heads.labels import fuse_labels
from mpjax._autocast.rewrites.heads.leftovers import is_made, reconciled
from mpjax._autocast.rewrites.heads.loops import in_loops, with_rounded_weights
from mpjax._autocast.rewrites.heads.region import (
    Head,
    Joined,
    LogitsLeave,
    NoHead,
    NotChunked,
    Region,
    as_head,
    is_head,
)
from mpjax._autocast.rewrites.heads.row_statistics import share_statistics
from mpjax._autocast.rewrites.heads.spellings import by_rows, convolutions_as_dots
from mpjax._jaxpr import kinds
from mpjax._jaxpr.control import CONTROL
from mpjax._jaxpr.graph import Graph, Node, Var, map_bodies, map_nodes, size
from mpjax._jaxpr.inlining import inline, is_plain_call
from mpjax._jaxpr.record import Finding, Rewrite
from mpjax._ops import thresholds
from mpjax._ops.chunked.primitive import Chunked
from mpjax._policy import PrecisionPolicy

CONTAINERS = kinds.names("scan while cond remat2 shard_map jit")
_RULES = kinds.names("custom_jvp_call custom_vjp_call")


def chunk_heads(graph: Graph) -> Graph:
    """A graph with the values of `graph`, and a finding for each large head at any depth.

    If it has loops, it may have lost custom derivatives, which only a second derivative would use.
    A step with refs keeps its authors' own, as it cannot borrow the derivative of its original.
    """
    policy = policy_of(graph)
    if policy is None:
        return graph
    step = fuse_labels(convolutions_as_dots(graph))
    return reconciled(chunk_under(step, policy, keeps_rules=graph.uses_refs()))


def policy_of(graph: Graph) -> PrecisionPolicy | None:
    """The first in `graph` that allows rewrites. It stands for a head outside any wrapped model."""
    policies = (node.record.written_under for node, _ in graph.walk())
    return next((each for each in policies if each and not changes_no_bit(each)), None)


def has_chunks(graph: Graph) -> bool:
    return any(isinstance(node.op, Chunked) for node, _ in graph.walk())


def chunk_under(
    graph: Graph,
    policy: PrecisionPolicy,
    around: Node | None = None,
    made: Collection[Var] = (),
    *,
    keeps_rules: bool = False,
) -> Graph:
    """`chunk_heads` for the body of `around`, whose inputs in `made` the step computes."""
    if not any(as_head(node) for node, _ in graph.walk()):
        return graph
    opened = inline(graph, functools.partial(_opened, keeps_rules), is_body=around is not None)
    opened = fuse_labels(opened).splice(by_rows)
    heads = _heads(opened)
    misses: dict[Var, tuple[Finding]] = {}
    while heads:
        group = [heads.pop(0)]
        record = group[0].node.record
        is_off = (record.rule or record.written_under or policy).options.get("fuse") == "off"
        try:
            region = _shared_region(opened, group, heads)
            if is_off:
                raise NotChunked("the policy has fuse=off")
        except NoHead:
            continue
        except NotChunked as error:
            refusal = str(error)
            if around and isinstance(error, LogitsLeave):
                refusal = f"its logits leave the `{around.name}` around it"
            reported = (head.node for head in group if is_head(head.node))
            misses |= {node.result: (_finding(node, refusal, is_off),) for node in reported}
            continue
        findings = tuple(_finding(head.node) for head in group if is_head(head.node))
        opened = in_loops(with_rounded_weights(share_statistics(region), region), findings, made)
        heads = [head for head in heads if head.node in opened.positions]

    def inside(node: Node) -> Node:
        if node.name not in CONTAINERS:
            return node
        links = CONTROL[node.name].links(node).entering
        own = {var for atom, var in links if is_made(opened, atom, made)}
        return map_bodies(
            node, lambda body: chunk_under(body, policy, node, own, keeps_rules=keeps_rules)
        )

    opened = opened.replace(nodes=tuple(map(inside, opened.nodes)), origin=None)
    matmuls = (node for node, _ in opened.walk() if node.name in kinds.MATMULS)
    found = {node.result: misses.get(node.result, node.record.findings) for node in matmuls}

    def noted(node: Node) -> Node:
        is_found = node.outputs and node.result in found
        return node.noting(findings=found[node.result]) if is_found else node

    graph = opened if has_chunks(opened) else graph
    return graph.replace(nodes=tuple(map_nodes(node, noted) for node in graph.nodes))


def _finding(head: Node, refusal: str | None = None, is_turned_off: bool = False) -> Finding:
    return Finding(Rewrite.HEAD, head.record.module, size(head.result), refusal, is_turned_off)


def _heads(graph: Graph) -> list[Head]:
    is_activation = find_activations(graph, [Origin.INPUT] * len(graph.inputs), False)
    # What a checkpoint runs again of an MLP ends at its widest layer, as a network does at a head.
    nodes = (node for node in graph.nodes if is_head(node) or not node.record.is_recomputed)
    # In doubt, the weight is the right operand.
    found = (as_head(node, [is_activation.of(node.inputs) != (False, True)]) for node in nodes)
    return list(filter(None, found))


def _shared_region(graph: Graph, group: list[Head], others: list[Head]) -> Region:
    """Moves to `group` each head whose logits meet its own, as a teacher's meet a student's."""
    try:
        region = Region(graph, group)
    except Joined as error:  # The other axes of their tokens may still be cut.
        if (rank := len(group[0].axes)) == 1:
            raise
        group[0] = first = group[0].without(error.axis)
        for i, other in enumerate(others):
            if len(other.axes) == rank and other.without(error.axis).shape == first.shape:
                others[i] = other.without(error.axis)
        return _shared_region(graph, group, others)
    for other in [head for head in others if head.shape == group[0].shape]:
        try:
            logits = filter(region.is_logits, Region(graph, [other]).rows)
        except NotChunked:
            continue
        if next(logits, None) is not None:
            others.remove(other)
            group.append(other)
            region = Region(graph, group)
    return region


def _opened(keeps_rules: bool, node: Node) -> Graph | None:
    # A checkpoint that prevents CSE is the author's. Opened, it would save all that it computes.
    is_open = is_plain_call(node) or (node.name == "remat2" and node.params["prevent_cse"] is False)
    is_open |= node.name in _RULES and (not keeps_rules or kinds.jax_rule(node) != "")
    if not is_open or (node.has_effects and not is_plain_call(node)):  # As a `psum` has.
        return None
    (body,) = node.bodies
    values = (*body.inputs, *(var for inner in body.nodes for var in inner.outputs))
    # A call on a few values for each row may lie between two steps on the logits.
    is_needed = any(2 * size(var) >= thresholds.CHUNKED_LOGITS for var in values)
    is_by_rows = all(kinds.is_cheap(n) or n.name in ("gather", "scatter-add") for n in body.nodes)
    return body if is_needed or is_by_rows else None
