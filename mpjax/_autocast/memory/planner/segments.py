"""Under a budget, where the checkpoints go: in place of the author's, at the narrowest places.

Each body is cut into the segments for which its boundaries and its largest segment together take
the least memory, as in Chen et al., "Training Deep Nets with Sublinear Memory Cost" (2016).
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from mpjax._autocast.context import Context
from mpjax._autocast.memory.amax import may_be_cut
from mpjax._autocast.memory.planner.checkpoints import level_of
from mpjax._autocast.memory.planner.regions import CALLS_AND_LOOPS, is_a_loop
from mpjax._autocast.memory.planner.survey import (
    LARGE_HEAD,
    RANDOM,
    Survey,
    elements,
    has_authors_rule,
    is_large,
)
from mpjax._autocast.precision.patterns import Pattern
from mpjax._autocast.rewrites.dequantization.deferral import placeholder_p
from mpjax._jaxpr import kinds
from mpjax._jaxpr.compat import scan_layout
from mpjax._jaxpr.control import CONTROL, runs_of_body
from mpjax._jaxpr.graph import Graph, Node, is_float, is_inexact, is_ref
from mpjax._jaxpr.inlining import extract, free_variables, inline
from mpjax._jaxpr.record import BLANK
from mpjax._jaxpr.replay import apply
from mpjax._jaxpr.tracing import trace_in_place_of, varying
from mpjax._ops.remat import Checkpoint

HEAVY = kinds.MATMULS | {"attention"}
_COLLECTIVES = kinds.SUMS | kinds.EXCHANGES | kinds.names("pvary pmax pmin axis_index")
_LOOPS = kinds.names("scan while")
_LONGEST_SKIP = 16  # In layers. What lives longer, such as a mask, is saved wherever a cut is.


def in_segments(graph: Graph, context: Context) -> Graph:
    if (budget := context.policy.options.get("budget")) is None:
        return graph
    plain = {node.result for node in _plain_checkpoints(graph, float(budget) == 1)}
    graph = inline(graph, lambda node: node.bodies[0] if plain.intersection(node.outputs) else None)
    return (
        graph if float(budget) == 1 else _Segments(Survey(graph, context)).around(graph, 1, False)
    )


def _plain_checkpoints(graph: Graph, opens_all: bool) -> Iterator[Node]:
    """Yields those with no policy, if segments would cover all that they do.

    They would not cover a loop, whose rounds a checkpoint around it keeps out of memory. One around
    a large head always stands, since it does so for the logits. So does one with effects.
    """
    for node in graph.nodes:
        if _is_plain(node) and not (_holds_a_head(node) or any(map(_has_effects, _within(node)))):
            inside = (each for each in _within(node) if not _is_plain(each))
            is_covered = kinds.holds(node, HEAVY) and not kinds.holds(node, _LOOPS)
            if opens_all or (is_covered and not any(map(_is_a_bound, inside))):
                yield from (node, *_plain_checkpoints(node.bodies[0], opens_all))
        elif node.name in CALLS_AND_LOOPS:
            yield from (n for body in node.bodies for n in _plain_checkpoints(body, opens_all))


def _is_plain(node: Node) -> bool:
    if node.name != "remat2" or not node.outputs or node.params["differentiated"]:
        return False
    return node.params["policy"] in (None, jax.checkpoint_policies.nothing_saveable)


def _is_a_bound(node: Node) -> bool:
    """Whether `node` must run only once, or has a plan of its own that no segment may override."""
    if node.name in ("scan", "while", "cond") and kinds.holds(node, RANDOM):
        return True
    is_closed = node.name in ("finished", "remat2") or node.op is placeholder_p
    return is_closed or _has_effects(node) or (has_authors_rule(node) and _rule_has_effects(node))


def _has_effects(node: Node) -> bool:
    is_declared = node.has_effects and not node.bodies and node.name not in _COLLECTIVES
    return is_declared or node.name == "pure_callback" or any(map(is_ref, node.inputs))


def _rule_has_effects(node: Node) -> bool:
    """Whether its derivative has any, or cannot be traced here.

    A second derivative would run a checkpoint's backward pass again too.
    """
    floats = [place for place, atom in enumerate(node.inputs) if is_inexact(atom)]

    def floats_of(*args: Any) -> list[Any]:
        return list(itertools.compress(apply(node, list(args)), map(is_inexact, node.outputs)))

    def both(*args: Any) -> Any:
        results, backward = jax.vjp(varying(floats_of, args, floats), *(args[i] for i in floats))
        return backward(results)

    try:
        return any(_has_effects(each) for each, _ in trace_in_place_of(node, both).walk())
    except Exception:  # A rule may refuse an operand that its real caller does not differentiate.
        return True


def _within(node: Node) -> list[Node]:
    return [node, *(each for body in node.bodies for each, _ in body.walk())]


def _holds_a_head(node: Node) -> bool:
    return any(each.name in kinds.MATMULS and may_be_cut(each) for each in _within(node))


def rounds(node: Node) -> int:
    return runs_of_body(node) if node.name == "scan" else 1


def residuals(node: Node, survey: Survey) -> int:
    """Returns a guess at how many values `node` saves, unless a region can recompute it."""
    if node.name in CALLS_AND_LOOPS:
        inside = sum(residuals(each, survey) for body in node.bodies for each in body.nodes)
        carried = sum(elements(var) for _, var in CONTROL[node.name].links(node).repeating)
        return (inside + carried) * rounds(node)
    is_cheap = isinstance(node.op, Pattern) or kinds.is_cheap(node) or not survey.reads(node)
    is_read = any(is_float(x) and is_large(x) and survey.is_activation(x) for x in node.inputs)
    is_saving = node.name in HEAVY or (is_read and not is_cheap and not kinds.is_copy(node))
    return sum(elements(var) for var in node.outputs if is_saving and survey.is_activation(var))


class _Segments:
    def __init__(self, survey: Survey) -> None:
        self._survey = survey

    def around(self, graph: Graph, repeats: int, in_loop: bool) -> Graph:
        weights = {node: residuals(node, self._survey) for node in graph.nodes}
        total, nodes = sum(weights.values()), []

        def is_bound(node: Node) -> bool:
            is_most = node.name in CALLS_AND_LOOPS and 2 * weights[node] > total
            return is_most or self._is_a_stack(node) or not self._may_run_again(node)

        def inside(node: Node) -> Node:
            if node.name not in CALLS_AND_LOOPS:
                return node
            times = repeats * rounds(node)
            bodies = (self.around(body, times, in_loop or is_a_loop(node)) for body in node.bodies)
            return node.replace(bodies=tuple(bodies))

        for are_bounds, group in itertools.groupby(graph.nodes, is_bound):
            run = list(group)
            cuts = [] if are_bounds else self._boundaries(graph, run, weights, repeats)
            for start, stop in itertools.pairwise([0, *cuts, len(run)]):
                steps = run[start:stop]
                is_segment = not are_bounds and any(map(weights.get, steps))
                new = list(map(inside, steps))
                nodes += [self._checkpoint(graph, steps, new, in_loop)] if is_segment else new
        return graph.replace(nodes=tuple(nodes)).pruned()

    def _is_a_stack(self, node: Node) -> bool:
        """Whether it scans over layers' weights. Its own body is the layer to checkpoint."""
        if node.name != "scan" or not kinds.holds(node, kinds.MATMULS):
            return False
        scanned = node.inputs[sum(scan_layout(node.params, node.inputs)) :]
        survey = self._survey
        return any(survey.is_differentiated[x] and not survey.is_activation(x) for x in scanned)

    def _may_run_again(self, node: Node) -> bool:
        is_logits = (
            _holds_a_head(node) or self._survey.follows_head.union(node.outputs) & LARGE_HEAD
        )
        return not (is_logits or any(map(_is_a_bound, _within(node))))

    def _boundaries(
        self, graph: Graph, run: Sequence[Node], weights: dict[Node, int], repeats: int
    ) -> list[int]:
        """Returns the places in `run` at which segments start and end."""
        layers = [place for place, node in enumerate(run) if weights[node]]
        if not layers:
            return []
        crossing = self._crossing(graph, run, layers)
        gaps = itertools.pairwise([-1, *layers, len(run)])
        places = [start + 1 + int(crossing[start + 1 : stop + 1].argmin()) for start, stop in gaps]
        costs, sizes = repeats * crossing[places], [weights[run[place]] for place in layers]
        ends = np.cumsum([0.0, *sizes])
        best: tuple[float, list[int]] = (np.inf, [])
        for limit in np.geomspace(max(sizes), ends[-1], 32) * (1 + 1e-9):
            totals, earlier = np.zeros(len(places)), [0] * len(places)
            for stop in range(1, len(places)):
                first = int(np.searchsorted(ends, ends[stop] - limit))
                earlier[stop] = first + int(totals[first:stop].argmin())
                totals[stop] = totals[earlier[stop]] + costs[stop]
            chosen = [len(places) - 1]
            while chosen[0]:
                chosen.insert(0, earlier[chosen[0]])
            # A backward pass holds values and cotangents, and behind a barrier wide ones too.
            transient = (2 if repeats > 1 else 3) * np.diff(ends[chosen]).max()
            best = min(best, (totals[-1] + transient, chosen))
        return [places[number] for number in best[1]]

    def _crossing(self, graph: Graph, run: Sequence[Node], layers: list[int]) -> np.ndarray:
        """Returns how many values of activations are live at each place in `run`."""
        first, changes = graph.positions[run[0]], np.zeros(len(run) + 2)
        made = [(var, place + 1) for place, node in enumerate(run) for var in node.outputs]
        for var, start in [*((var, 0) for var in free_variables(run)), *made]:
            users = (
                graph.positions[user] - first if user else len(run) for user in graph.users[var]
            )
            stop = min(max(users, default=0), len(run)) + 1
            is_brief = np.ptp(np.searchsorted(layers, [start, stop])) <= _LONGEST_SKIP
            if start < stop and is_brief and self._survey.is_activation(var):
                changes[[start, stop]] += elements(var), -elements(var)
        return changes.cumsum()

    def _checkpoint(self, graph: Graph, old: list[Node], nodes: list[Node], in_loop: bool) -> Node:
        members, inputs = set(old), free_variables(nodes)
        outputs = [
            v for node in old for v in node.outputs if not members.issuperset(graph.users[v])
        ]
        body = extract(nodes, inputs, outputs)
        op = Checkpoint(level_of(body), is_apart=not in_loop)
        node = nodes[-1].beside(op, inputs, outputs, **op.params)
        return node.replace(
            record=BLANK,
            bodies=(body,),
            has_effects=any(each.has_effects for each in nodes),
        )
