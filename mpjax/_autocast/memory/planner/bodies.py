"""The plan of a body in which no matmul runs again: only the cheap steps between them do."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from mpjax._autocast.memory.planner.cut import Cut, Plan, cast_for
from mpjax._autocast.memory.planner.offers import Value
from mpjax._autocast.memory.planner.survey import (
    COPYING,
    PASSING,
    Survey,
    elements,
    has_authors_rule,
)
from mpjax._autocast.precision.patterns import Pattern, Relu
from mpjax._jaxpr import kinds
from mpjax._jaxpr.graph import Graph, Node, Var, is_narrow, variables
from mpjax._jaxpr.inlining import in_place
from mpjax._jaxpr.matching import source
from mpjax._ops.copies import saved_as
from mpjax._ops.matmul import flops

_FEW_TERMS = 16  # A sum or a table with fewer costs no more to run again than to read.


class Body(NamedTuple):
    """A body with its plan written out.

    Attributes:
        graph: With its patterns opened, and after each value the node that makes its copy.
        reads: What each node's derivative reads, if it may be handed stand-ins.
        saved: The values that are saved, as they are or as a copy.
        makers: The step that makes a stand-in for each value, unless that is read as it is.
    """

    graph: Graph
    reads: dict[Node, list[Var]]
    saved: set[Var]
    makers: dict[Var, Node]


def is_grouped(node: Node, survey: Survey) -> bool:
    """Whether `node` is a cheap step that may join a region.

    An author's rule may not. A second derivative would follow it again, and not what it computed.
    """
    is_cheap = isinstance(node.op, Pattern) or (kinds.is_cheap(node) and not has_authors_rule(node))
    return is_cheap and survey.saving(node) is not None


def plan_body(graph: Graph, survey: Survey, is_transient: bool) -> Body:
    """`is_transient` says that a checkpoint runs it, so that what it saves is soon read."""
    reads: dict[Node, list[Var]] = {}
    held: set[Var] = set()  # What something keeps anyway.
    for node in graph.nodes:
        if is_grouped(node, survey):
            follows = survey.follows_from_result(graph, node)
            reads[node] = [node.result] if follows else survey.reads(node)
        elif node.name == "attention":
            held.update(filter(is_narrow, variables((*node.inputs[:3], *node.outputs))))
        elif node.name in kinds.MATMULS:
            weight = survey.weight_of(node)
            operands = [var for var in survey.reads(node) if var is not weight]
            if not is_transient and _takes_stand_ins(node, survey):
                reads[node] = [var for var in survey.reads(node) if var is weight]
                if _would_save_too_much(node, survey):
                    reads[node] += filter(survey.is_activation, operands)
                    continue
                operands = list(filter(is_narrow, operands))
            held.update(operands)
    held.update(variables([source(graph, var, ["with_gradient_of"]) for var in held]))
    weights = set(variables(filter(None, map(survey.weight_of, graph.nodes))))
    cheap = {node for node in graph.nodes if _is_cheap(node, survey)}
    cheap -= set(_joins(graph, survey.is_activation, cheap))

    def is_free(var: Var) -> bool:
        return var in held or var in weights or survey.is_free(var)

    def offers(var: Var) -> Any:
        return Value(survey, graph, var, survey.demands).offers(is_transient=is_transient)

    plan = Cut(graph, reads, is_free, cheap.__contains__, offers).plan()
    return _written_out(graph, survey, reads, plan._replace(saved=dict.fromkeys(held) | plan.saved))


def _takes_stand_ins(matmul: Node, survey: Survey) -> bool:
    """A matmul that is wide on purpose takes none that may have been rounded."""
    if not (saving := survey.saving(matmul)):
        return False
    is_safe = survey.bears_rounding(matmul) or (saving.dtype is None and not saving.is_int8)
    return is_safe and not (matmul.has_effects or survey.is_left_alone(matmul))


def _would_save_too_much(matmul: Node, survey: Survey) -> bool:
    """Whether its operands are to be made again, or copied. By default, 16-bit ones are kept."""
    saving: Any = survey.saving(matmul)
    return saving.is_lean or kinds.scales_to_f16(matmul)


def _is_cheap(node: Node, survey: Survey) -> bool:
    """Whether `node` may run again. A long sum may not: that would take a pass over memory."""
    if not (saving := survey.saving(node)):
        return False
    if node.name == "reduce_sum":
        return saving.by_storage and elements(node.inputs[0]) < _FEW_TERMS * elements(node.result)
    if node.name == "dot_general" and saving.by_storage:  # As a lattice's moments are.
        is_by_table = not all(survey.is_differentiated.of(node.inputs))
        return is_by_table and flops(node) < 2 * _FEW_TERMS * elements(node.result)
    return is_grouped(node, survey) or (node.name in PASSING and not node.has_effects)


def _joins(graph: Graph, is_activation: Callable[[Var], bool], cheap: set[Node]) -> Iterator[Node]:
    """Yields the steps that end a skip connection. Recomputing one would take all before it."""
    depths: dict[Var, int] = {}
    for node in graph.nodes:
        operands = list(filter(is_activation, variables(node.inputs)))
        depth = max((depths.get(var, 0) for var in operands), default=0)
        if node not in cheap:
            depth += 1
        elif len(operands) > 1:
            large = (var for var in operands if 8 * elements(var) > elements(node.result))
            yield from [node] * (len({depths.get(var, 0) for var in large}) > 1)
        depths.update(dict.fromkeys(node.outputs, depth))


def _written_out(graph: Graph, survey: Survey, reads: dict[Node, list[Var]], plan: Plan) -> Body:
    nodes: list[Node] = []
    saved, recomputed, makers, moved = set(plan.saved), set(plan.recomputed), {}, set()

    def add_copies(made: Any) -> None:
        for var in made:
            if not (copy := plan.saved.get(var)):
                continue
            if save := cast_for(graph, var, copy):
                makers[var] = save.cast(save.result, var)
                moved.add(save)
            else:
                save, makers[var] = saved_as(var, copy, graph.producer(var) or graph.users[var][0])
                reads[save] = [var]
            saved.update(save.outputs)
            nodes.append(save)

    add_copies([*graph.consts, *graph.inputs])
    for node in (node for node in graph.nodes if node not in moved):
        steps = [node]
        if isinstance(node.op, Pattern) and node in reads:
            steps = _opened(node, graph, survey, reads, plan)
            for step in steps[:-1]:
                (saved if step.name == "reduce_sum" else recomputed).update(step.outputs)
        nodes += steps
        for step in steps:
            for var in (var for var in step.outputs if var not in saved):
                if var in recomputed or _is_copy_of_weight(graph, step, survey):
                    makers[var] = _as_maker(step, var)
        add_copies(node.outputs)
    return Body(graph.replace(nodes=tuple(nodes)), reads, saved, makers)


def _opened(
    pattern: Node, graph: Graph, survey: Survey, reads: dict[Node, list[Var]], plan: Plan
) -> list[Node]:
    """Returns the steps of a pattern, so that its sums can be saved, and notes what they read.

    One whose derivative follows from a result that is saved stays whole.
    """
    op, result = pattern.op, pattern.result
    follows = result in plan.saved and result in reads[pattern]
    if isinstance(op, Relu):  # Only beside a rounded result is its cotangent rounded.
        is_rounded = follows and cast_for(graph, result, plan.saved[result]) is not None
        whole = pattern.replace(op=dataclasses.replace(op, ends_block=op.ends_block and is_rounded))
        reads[whole] = [result] if follows else survey.reads(pattern)
        return [whole]
    if follows:
        return [pattern]
    steps = in_place(op.steps, pattern.inputs, pattern)
    reads.update((n, [] if n.name in kinds.LINEAR else variables(n.inputs)) for n in steps)
    return steps


def _is_copy_of_weight(graph: Graph, node: Node, survey: Survey) -> bool:
    """Whether `node` only copies what is no activation, and rounds only what is in memory."""
    if node.name not in COPYING or node.has_effects or survey.is_activation(node.result):
        return False
    return not (kinds.is_narrowing(node) and graph.producer(source(graph, node.result, COPYING)))


def _as_maker(node: Node, var: Var) -> Node:
    """Returns `node` as a step that makes only `var`, and only its value."""
    if node.name == "with_gradient_of":
        return node.cast(node.inputs[0], var)
    if len(node.outputs) == 1:
        return node
    return node.replace(outputs=tuple(v if v is var else Var(v.aval) for v in node.outputs))
