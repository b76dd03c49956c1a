"""Spending a budget: which matmuls and attentions of the segments are kept.

Those go first that spare the most work for their bytes. A segment that keeps all is no checkpoint.
"""

import dataclasses
import math
from collections.abc import Collection, Hashable, Iterator
from typing import Any, NamedTuple

import jax

from mpjax._autocast.context import Context
from mpjax._autocast.memory.planner.checkpoints import marked, operands_of_scores
from mpjax._autocast.memory.planner.chunks import with_chunks
from mpjax._autocast.memory.planner.cut import Cut, Plan
from mpjax._autocast.memory.planner.offers import Value
from mpjax._autocast.memory.planner.segments import HEAVY, residuals, rounds
from mpjax._autocast.memory.planner.survey import RANDOM, Survey, elements, has_authors_rule
from mpjax._jaxpr import kinds
from mpjax._jaxpr.graph import Graph, Node, Var
from mpjax._jaxpr.inlining import inline
from mpjax._jaxpr.structure import Structure
from mpjax._ops.matmul import flops
from mpjax._ops.remat import Checkpoint, Mark

_OTHERS = -1  # In place of a position: the loops and other steps that only all together are kept.


class _Item(NamedTuple):
    """A matmul or an attention of a segment, with the work and the bytes of all its repeats."""

    segment: Node
    position: int
    work: float
    bytes: float


def within_budget(graph: Graph, context: Context) -> Graph:
    segments = {node: around for node, around in graph.walk() if isinstance(node.op, Checkpoint)}
    if not segments:
        return graph
    survey, budget = Survey(graph, context), float(context.policy.options["budget"])
    prices: dict[Hashable, list[tuple[int, float, float]]] = {}
    items: list[_Item] = []
    for node, around in segments.items():
        repeats = math.prod(map(rounds, around))
        if (key := Structure(node.bodies[0], has_records=False).key) not in prices:
            prices[key] = list(_prices(node.bodies[0], survey))
        items += (_Item(node, at, work * repeats, size * repeats) for at, work, size in prices[key])
    kept: dict[Node, set[int]] = {node: set() for node in segments}
    left, dropped = budget * sum(item.bytes for item in items), set()
    # Of equals, the last layer's goes first: the backward pass would recompute it at once.
    items.reverse()
    for item in sorted(items, key=lambda item: item.bytes / item.work if item.work else math.inf):
        if item.bytes <= left and not (item.position == _OTHERS and item.segment in dropped):
            kept[item.segment].add(item.position)
            left -= item.bytes
        else:
            dropped.add(item.segment)
    planned = {node.result: _planned(node, kept[node], survey) for node in dropped}
    graph = _replaced(graph, planned)
    whole = {node.result for node in segments.keys() - dropped}
    return inline(graph, lambda node: node.bodies[0] if whole.intersection(node.outputs) else None)


def _replaced(graph: Graph, planned: dict[Var, Any]) -> Graph:
    """Returns `graph` with each of these segments changed, after those inside it."""

    def changed(node: Node) -> Node:
        if not node.bodies:
            return node
        node = node.replace(bodies=tuple(_replaced(body, planned) for body in node.bodies))
        return planned[node.result](node) if node.outputs and node.result in planned else node

    return graph.replace(nodes=tuple(map(changed, graph.nodes)))


def _prices(body: Graph, survey: Survey) -> Iterator[tuple[int, float, float]]:
    """Yields each position that can be kept, with the work that that spares and its bytes."""
    least, others = _cut(body, (), survey).bytes, 0
    for position, node in enumerate(body.nodes):
        if node.name in HEAVY and survey.is_activation(node.result):
            own = 2 * elements(node.result) if node.name == "attention" else 0
            yield position, _work(node), max(_cut(body, [node], survey).bytes + own - least, 0)
        else:
            others += residuals(node, survey)
    if others:
        yield _OTHERS, 0, 2 * others


def _work(node: Node) -> float:
    """Returns its operations, where those in 8 bits or fewer count as half."""
    if node.name == "attention":
        keys = jax.eval_shape(node.op.operands[1], node.inputs[1].aval)
        return 4 * elements(node.inputs[0]) * _known(keys.shape[-2])
    spec = kinds.matmul_spec(node)
    return _known(flops(node)) / (2 if spec and spec.precision.is_scaled else 1)


def _known(count: Any) -> int:
    return count if isinstance(count, int) else 1024


def _cut(body: Graph, kept: Collection[Node], survey: Survey) -> Plan:
    """Returns what a segment saves if it recomputes all but `kept` and its random bits."""
    attentions = [node for node in kept if node.name == "attention"]
    held = {node.result for node in attentions}
    demands = survey.demands_within(body)

    def is_recomputable(node: Node) -> bool:
        return node not in kept and node.name != "amax" and not kinds.holds(node, RANDOM)

    def offers(var: Var) -> Any:
        return Value(survey, body, var, demands).offers(for_checkpoint=True)

    return Cut(
        body,
        {node: survey.reads(node) for node in body.nodes},
        lambda var: var in held or not survey.is_activation(var),
        is_recomputable,
        offers,
        [var for node in attentions for var in operands_of_scores(node)],
    ).plan()


def _planned(segment: Node, positions: set[int], survey: Survey) -> Any:
    """Returns the change that makes `segment` keep the nodes at `positions`."""
    (body,) = segment.bodies
    kept = [body.nodes[position] for position in positions]
    plan = _cut(body, kept, survey)
    mark = Mark(segment.op.level)
    saved = {
        var: (copy, mark) for var, copy in plan.saved.items() if copy or var not in body.inputs
    }
    # An author's rule may hold a `custom_vjp`, whose linear form JAX cannot batch.
    has_rules = any(has_authors_rule(node) for node, _ in body.walk())
    is_delayed = segment.op.is_apart and not (has_rules or segment.has_effects)
    is_weight = tuple(not survey.is_activation(var) for var in body.inputs)
    op = dataclasses.replace(segment.op, delayed=body if is_delayed else None, is_weight=is_weight)

    def change(node: Node) -> Node:
        (body,) = node.bodies
        nodes = [
            _with_mark(each, mark) if each.name == "attention" and place in positions else each
            for place, each in enumerate(body.nodes)
        ]
        body = with_chunks(body.replace(nodes=tuple(nodes)), saved.keys(), survey)
        return node.replace(op=op, bodies=(marked(body, saved, node),))

    return change


def _with_mark(attention: Node, mark: Mark) -> Node:
    spec = dataclasses.replace(attention.op.spec, mark=mark)
    return attention.replace(op=dataclasses.replace(attention.op, spec=spec))
