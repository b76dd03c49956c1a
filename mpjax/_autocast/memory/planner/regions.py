"""Writing each body's plan as regions: cheap steps, or a matmul, with a derivative of their own.

That derivative is taken at stand-ins, which it makes from what is saved.
"""

from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from mpjax._autocast.context import Context
from mpjax._autocast.memory.planner.bodies import is_grouped, plan_body
from mpjax._autocast.memory.planner.survey import COPYING, Survey, is_large, saving_at
from mpjax._autocast.rewrites.attention.fusion import apart_from_layout
from mpjax._jaxpr import kinds
from mpjax._jaxpr.compat import scan_layout
from mpjax._jaxpr.graph import Graph, Node, Var, is_narrow, map_bodies, variables
from mpjax._jaxpr.inlining import extract, free_variables
from mpjax._jaxpr.matching import reached, source
from mpjax._jaxpr.record import BLANK
from mpjax._ops.copies import INT8
from mpjax._ops.recomputed import Recomputed, sharing_traces
from mpjax._ops.xla_workarounds import GPUS, Wait

CALLS_AND_LOOPS = kinds.names("scan cond jit closed_call shard_map")
_CHECKPOINTS = kinds.names("remat2 chunks")


class _Place(NamedTuple):
    """Where a body is.

    Attributes:
        in_loop: In a loop, whose two passes no compiler can merge.
        stacked: Its inputs that are slices of a stack.
    """

    in_loop: bool = False
    in_checkpoint: bool = False
    stacked: frozenset[Var] = frozenset()

    def inside(self, node: Node, body: Graph) -> "_Place":
        if node.name != "scan":
            return _Place(self.in_loop, self.in_checkpoint or node.name in _CHECKPOINTS)
        stacked = body.inputs[sum(scan_layout(node.params, node.inputs)) :]
        return _Place(self.in_loop or is_a_loop(node), False, frozenset(stacked))


class _Derivative(NamedTuple):
    """The steps that make `stand_ins` from what is `saved`."""

    saved: list[Var]
    steps: list[Node]
    stand_ins: list[Var]


def is_a_loop(node: Node) -> bool:
    """Whether it is a scan that no compiler unrolls."""
    return node.name == "scan" and node.params["unroll"] == 1 and node.params["length"] != 1


def in_regions(graph: Graph, context: Context) -> Graph:
    stacked = {
        node
        for node, around in graph.walk()
        if node.name == "attention" and any(map(is_a_loop, around))
    }
    if lean := {
        node for node in stacked if (saving := saving_at(node, context)) and saving.is_lean
    }:
        graph = graph.splice(lambda node, _: apart_from_layout(node) if node in lean else None)
    return _Writer(graph, Survey(graph, context), _Place(), {}).written()


class _Writer:
    def __init__(
        self, graph: Graph, survey: Survey, place: _Place, twins: dict[Hashable, Recomputed]
    ) -> None:
        self._survey, self._place, self._twins = survey, place, twins
        self._graph, self._reads, self._saved, self._makers = plan_body(
            graph, survey, place.in_checkpoint
        )
        self._order = {step: number for number, step in enumerate(self._makers.values())}

    def written(self) -> Graph:
        groups = [(group, self._derivative(group)) for group in self._groups()]
        shared = {
            var
            for group, derivative in groups
            for var in (derivative.saved if derivative else ())
            if self._graph.producer(var) not in group
        }
        nodes: list[Node] = []
        for group, derivative in groups:
            if derivative:
                nodes.append(self._region(group, derivative, shared))
            else:
                nodes += map(self._with_planned_bodies, group)
        return self._graph.replace(nodes=tuple(nodes)).pruned()

    def _with_planned_bodies(self, node: Node) -> Node:
        def planned(body: Graph) -> Graph:
            place = self._place.inside(node, body)
            return _Writer(body, self._survey, place, self._twins).written()

        return map_bodies(node, planned) if node.name in CALLS_AND_LOOPS | _CHECKPOINTS else node

    def _groups(self) -> Iterator[list[Node]]:
        """Yields the nodes in groups. A cheap one waits until something else needs its result.

        That joins the two halves of a gated unit, which a matmul stands between.
        """
        graph = self._graph
        waiting: dict[Var, Node] = {}
        parts = {var: self._makers[var].inputs for var in self._saved & self._makers.keys()}
        copies = {graph.producer(each[0]) for each in parts.values()}

        def neighbours(node: Node) -> Iterable[Node | None]:
            own = (part for var in node.outputs for part in parts.get(var, ()))
            return map(waiting.get, variables((*node.inputs, *own)))

        def ready(atoms: Iterable[Any]) -> list[list[Node]]:
            group = list(reached(map(waiting.get, variables(atoms)), neighbours))
            for var in (var for node in group for var in node.outputs):
                del waiting[var]
            return [sorted(group, key=graph.positions.__getitem__)] if group else []

        for node in graph.nodes:
            if node.inputs[0] in waiting if node in copies else is_grouped(node, self._survey):
                waiting.update(dict.fromkeys(node.outputs, node))
            else:  # A weight is no part of its activation's region. An amax goes with its matmul.
                reader = next(filter(None, graph.readers(node) * (node.name == "amax")), node)
                yield from ready([self._survey.weight_of(reader)])
                yield from (*ready(reader.inputs), *ready(node.inputs), [node])
        yield from ready(graph.outputs)

    def _derivative(self, group: list[Node]) -> _Derivative | None:
        """Returns None where JAX would save no more by itself."""
        makers = self._makers
        if not any(self._reads.get(node) and node.name != "save" for node in group):
            return None
        read = [var for node in group for var in self._reads.get(node, ())]
        own = {var: node for node in group for var in node.outputs if var not in self._saved}
        replayed = reached(map(own.get, read), lambda node: map(own.get, variables(node.inputs)))
        operands = [var for node in replayed for var in variables(node.inputs)]
        stand_ins = [var for var in dict.fromkeys([*read, *operands]) if var not in own]
        if group[0].name in kinds.MATMULS:
            weight = self._survey.weight_of(group[0])
            stand_ins = [var for var in stand_ins if var in makers or var is weight]
            is_worthwhile = any(map(self._survey.is_activation, stand_ins))
            is_worthwhile |= weight in stand_ins and self._would_be_stacked(weight)
        else:
            is_worthwhile = any(map(is_large, read))
        found = reached(map(makers.get, stand_ins), lambda n: map(makers.get, variables(n.inputs)))
        steps = sorted(found, key=self._order.__getitem__)
        if not (is_worthwhile or any(step.outputs[0] in self._saved for step in steps)):
            return None
        saved = [*free_variables(steps), *(var for var in stand_ins if var not in makers)]
        return _Derivative(list(dict.fromkeys(saved)), steps, stand_ins)

    def _would_be_stacked(self, weight: Any) -> bool:
        """Whether JAX would stack the rounded or reshaped copies of a scanned weight."""
        stacked = self._place.stacked
        is_as_read = weight in stacked and is_narrow(weight)
        return source(self._graph, weight, COPYING) in stacked and not is_as_read

    def _region(self, group: list[Node], derivative: _Derivative, shared: set[Var]) -> Node:
        graph, place, last, members = self._graph, self._place, group[-1], set(group)
        saved, steps, stand_ins = derivative
        own = [var for node in group for var in node.outputs]
        results = [var for var in own if var in shared or not members.issuperset(graph.users[var])]
        inputs = list(dict.fromkeys([*free_variables(group), *(v for v in saved if v not in own)]))
        # A checkpoint runs its steps and their gradient back to back, at best in one kernel.
        has_sums = any(node.name in kinds.REDUCTIONS for node in group)
        is_apart = has_sums or not place.in_checkpoint
        # A barrier on a slice of a stack of weights would make a copy of it.
        apart = (
            x for x in saved if is_large(x) and (self._is_of_activation(x) or not place.in_loop)
        )
        waits = [last.beside(Wait(GPUS), [x], [x]) for x in apart if is_apart]
        saving: Any = self._survey.saving(last)
        is_late = saving.is_lean and not (place.in_loop or place.in_checkpoint)
        is_late &= not self._survey.follows_head.union(own)  # Their cotangent is needed at once.
        is_matmul = last.name in kinds.MATMULS
        op = Recomputed(
            extract(
                [last.unnamed()] if is_matmul else group, inputs, [*results, *saved, *stand_ins]
            ),
            extract([*waits, *steps], saved, stand_ins),
            tuple(is_late and is_large(var) and self._is_of_activation(var) for var in saved),
            # Between dots, a barrier would only make a GPU write the cotangents wide.
            waits=any(map(_is_of_codes, steps)) and self._follows_a_convolution(last),
            encodes_first=any(
                _is_of_codes(n) and graph.producer(n.inputs[0], "add") for n in group
            ),
        )
        node = last.beside(sharing_traces(op, self._twins), inputs, results)
        return node if is_matmul else node.replace(record=BLANK)

    def _is_of_activation(self, var: Var) -> bool:
        return self._survey.is_activation(var) or bool(self._graph.producer(var, "save"))

    def _follows_a_convolution(self, node: Node) -> bool:
        def earlier(each: Node) -> Iterable[Node | None]:
            return () if each.name in kinds.MATMULS else map(self._graph.producer, each.inputs)

        nearest = next((n for n in reached([node], earlier) if n.name in kinds.MATMULS), node)
        return kinds.as_jaxs_own(nearest)[0] == "conv_general_dilated"


def _is_of_codes(node: Node) -> bool:
    return node.name in ("save", "restore") and node.op.copy.dtype == INT8
