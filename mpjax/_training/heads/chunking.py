"""Choosing the heads of a whole step, and opening the calls that hide their losses."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from mpjax._jaxpr import flow, kinds, marks
from mpjax._jaxpr.graph import Graph, Node, Var, dtype_of, like, shape_of, size
from mpjax._jaxpr.inlining import inline, is_plain_call
from mpjax._ops import thresholds
from mpjax._ops.chunked import Chunked, Loop
from mpjax._policy import PrecisionPolicy, get_policy
from mpjax._training.heads.loops import in_loops
from mpjax._training.heads.region import Head, NoHead, NotChunked, Region, as_head
from mpjax._training.heads.softmax import share_statistics
from mpjax._training.labels import fuse_labels

_RULES = kinds.names("custom_jvp_call custom_vjp_call")
_policy_named = functools.cache(get_policy)


class Outcome(NamedTuple):
    """What became of one head: its loops, or else the reason why it has none."""

    head: Node
    loops: Sequence[Loop]
    reason: str | None = None


def chunk_heads(graph: Graph) -> tuple[Graph, list[Outcome]]:
    """A graph with the values of `graph`, which is a differentiated step.

    If it has loops, it may have lost custom derivatives, which only a second derivative would use.
    """
    marked = (marks.read(marks.FINISHED, node) for node, _ in graph.walk())
    policies = [_policy_named(name) for name in dict.fromkeys(marked) if name]
    policies = [policy for policy in policies if not _is_plain(policy)]
    if not policies:
        return graph, []
    graph = fuse_labels(graph)
    if not any(as_head(node) or as_head(node, (False, True)) for node, _ in graph.walk()):
        return graph, []
    is_pure = not any(node.has_effects for node in graph.nodes)
    opened = fuse_labels(inline(graph, functools.partial(_opened, is_pure))).splice(_split_sum)
    outcomes: list[Outcome] = []
    heads = _heads(opened)
    while heads:
        group = [heads.pop(0)]
        policy = _policy_at(group[0].node) or policies[0]
        try:
            region = _shared_region(opened, group, heads)
            if policy.options.get("fuse") == "off":
                raise NotChunked("the policy has fuse=off")
        except NoHead:
            continue
        except NotChunked as reason:
            outcomes += (Outcome(head.node, (), str(reason)) for head in group)
            continue
        region = _with_rounded_weights(share_statistics(region), group)
        old, opened = set(opened.nodes), in_loops(region)
        loops = [n.op.loop for n in opened.nodes if n not in old and isinstance(n.op, Chunked)]
        outcomes += (Outcome(head.node, loops) for head in group)
        heads = [head for head in heads if head.node in opened.positions]
    return opened if any(outcome.loops for outcome in outcomes) else graph, outcomes


def _is_plain(policy: PrecisionPolicy) -> bool:
    """Such a policy promises the very bits of the unwrapped program."""
    dtypes = policy.compute_dtype, policy.param_dtype
    return policy.is_off or not (policy.options or any(dtype.itemsize < 4 for dtype in dtypes))


def _policy_at(node: Node) -> PrecisionPolicy | None:
    name = marks.read(marks.POLICY, node) or marks.read(marks.FINISHED, node)
    return _policy_named(name) if name else None


def _heads(graph: Graph) -> list[Head]:
    def step(node: Node, is_activation: flow.Facts[bool]) -> bool:
        return node.name in (*kinds.MATMULS, "mpjax_matmul") or is_activation.union(node.inputs)

    is_activation = flow.forward(graph, [False] * len(graph.inputs), False, step)
    return list(filter(None, (as_head(n, is_activation.of(n.inputs)) for n in graph.nodes)))


def _shared_region(graph: Graph, group: list[Head], others: list[Head]) -> Region:
    """Moves to `group` each head whose logits meet its own, as a teacher's meet a student's."""
    region = Region(graph, group)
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


def _with_rounded_weights(graph: Graph, group: list[Head]) -> Region:
    """A narrow matmul rounds a wide operand by itself, and would in each round of a loop."""
    heads, replaced = [], {}
    for head in group:
        node, operands, casts = head.node, list(head.node.inputs), []
        for i, atom in enumerate(operands if "spec" in node.params else ()):
            if dtype_of(atom) != (dtype := node.params["spec"].operand_dtype):
                operands[i] = cast = like(atom, dtype)
                casts.append(node.cast(atom, cast))
        heads.append(head._replace(node=node.replace(inputs=tuple(operands))))
        replaced[node] = [*casts, heads[-1].node]
    nodes = tuple(new for node in graph.nodes for new in replaced.get(node, [node]))
    return Region(graph.replace(nodes=nodes), heads)


def _opened(is_pure: bool, node: Node) -> Graph | None:
    # A checkpoint that prevents CSE is the author's. Opened, it would save all that it computes.
    is_open = is_plain_call(node) or (node.name == "remat2" and node.params["prevent_cse"] is False)
    is_open |= node.name in _RULES and (is_pure or kinds.jax_function(node)[0] != "")
    if not is_open or node.has_effects:
        return None
    (body,) = node.bodies
    values = (*body.inputs, *(var for inner in body.nodes for var in inner.outputs))
    # A call on a few values for each row may lie between two steps on the logits.
    is_needed = any(2 * size(var) >= thresholds.CHUNKED_LOGITS for var in values)
    return body if is_needed or all(map(_is_rowwise_at_heart, body.nodes)) else None


def _is_rowwise_at_heart(node: Node) -> bool:
    return kinds.is_cheap(node) or node.name in ("gather", "scatter-add")


def _split_sum(node: Node, _: Graph) -> list[Node] | None:
    """A reduction over tokens and classes at once becomes one over each."""
    if node.name not in kinds.REDUCTIONS or 2 * size(node.inputs[0]) < thresholds.CHUNKED_LOGITS:
        return None
    (operand,), axes = node.inputs, tuple(node.params["axes"])
    *leading, _ = shape = shape_of(operand)
    aval = operand.aval
    if len(axes) < 2 or len(leading) not in axes or aval.sharding.mesh.explicit_axes:  # type: ignore
        return None
    sharding = aval.sharding.update(spec=type(aval.sharding.spec)())  # type: ignore[attr-defined]
    partial = Var(aval.update(shape=shape[:-1], sharding=sharding))  # type: ignore[attr-defined]
    rest = tuple(axis for axis in axes if axis != len(leading))
    return [
        node.replace(outputs=(partial,), params={**node.params, "axes": (len(leading),)}),
        node.replace(inputs=(partial,), params={**node.params, "axes": rest}),
    ]
