"""The cheapest set of values to save, from which all that the backward pass reads can be made.

Whether a copy is tolerated depends on what is recomputed from it. So it cuts, checks each copy,
forbids those that fail, and cuts again.
"""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from mpjax._autocast.memory.planner.offers import Offer
from mpjax._autocast.memory.planner.survey import elements
from mpjax._autocast.memory.planner.tolerance import tolerates
from mpjax._jaxpr.graph import Graph, Node, Var, dtype_of, variables
from mpjax._jaxpr.inlining import free_variables
from mpjax._jaxpr.matching import reached
from mpjax._ops.copies import BITS, INT8, Copy

_SOURCE, _SINK = 0, 1
_RESOLUTION = 2**20  # The solver's capacities are 32-bit integers.
_UNCUT = 2**30


class Plan(NamedTuple):
    """The fates: each saved value with its copy, if it has one, and the values made from those."""

    saved: dict[Var, Copy | None]
    recomputed: set[Var]

    @property
    def bytes(self) -> float:
        return sum(_bytes(var, copy) for var, copy in self.saved.items())


@dataclasses.dataclass
class Cut:
    """A body's problem.

    Attributes:
        reads: What the derivative of each node reads.
        is_free: Whether a value is at hand anyway.
        is_recomputable: Whether a node may run again.
        offers: The ways to save a value, the smallest first.
        needs_exact: The values that must be the very ones of the forward pass.
    """

    graph: Graph
    reads: Mapping[Node, Sequence[Var]]
    is_free: Callable[[Var], bool]
    is_recomputable: Callable[[Node], bool]
    offers: Callable[[Var], Sequence[Offer]]
    needs_exact: Collection[Var] = ()

    def plan(self) -> Plan:
        needed = [var for read in self.reads.values() for var in read if not self.is_free(var)]
        made_from: dict[Var, list[Var] | None] = {}
        pending = list(needed)
        while pending:
            if (var := pending.pop()) not in made_from:
                made_from[var] = self._operands(var)
                pending += made_from[var] or ()
        offers = {var: list(self.offers(var)) for var in made_from}
        while True:
            costs = {var: self._cost(var, each[0]) for var, each in offers.items()}
            saved, recomputed = _minimum_cut(needed, made_from, costs)
            refused = [v for v in saved if not self._tolerates(v, offers[v][0], recomputed)]
            if not refused:
                return Plan({var: offers[var][0].copy for var in saved}, recomputed)
            for var in refused:
                del offers[var][0]

    def _operands(self, var: Var) -> list[Var] | None:
        node = self.graph.producer(var)
        if node is None or not self.is_recomputable(node):
            return None
        inputs = node.inputs[:1] if node.name == "with_gradient_of" else node.inputs
        return [each for each in variables(inputs) if not self.is_free(each)]

    def _cost(self, var: Var, offer: Offer) -> float:
        """Returns its bytes, and a little more for a copy, which must be written and may round."""
        cast = cast_for(self.graph, var, offer.copy)
        if cast and self.is_free(cast.result):
            return 0
        is_codes = offer.copy is not None and offer.copy.dtype == INT8
        markup = 1 if offer.copy is None or is_codes else 1.01 if offer.is_exact else 1.02
        return markup * _bytes(var, offer.copy)

    def _tolerates(self, var: Var, offer: Offer, recomputed: set[Var]) -> bool:
        if offer.is_exact or offer.copy is None:
            return True
        maker = self.graph.producer(var)
        if offer.copy.is_centred and maker and var in self.reads.get(maker, ()):
            return False  # A ReLU's derivative reads which of its results are zero.

        def readers(value: Var) -> list[Node]:
            return [
                node
                for node in filter(None, self.graph.users[value])
                if value in self.reads.get(node, ()) or not recomputed.isdisjoint(node.outputs)
            ]

        def onward(node: Node) -> list[Node]:
            return [each for out in node.outputs if out in recomputed for each in readers(out)]

        nodes = sorted(reached(readers(var), onward), key=self.graph.positions.__getitem__)
        exact = {out for node in nodes for out in node.outputs if out not in recomputed}
        steps = Graph(tuple(free_variables(nodes)), tuple(nodes), ())
        return tolerates(steps, var, offer, exact, self.needs_exact)


def cast_for(graph: Graph, var: Var, copy: Copy | None) -> Node | None:
    """Returns the cast in `graph` that makes this very copy of `var`, if there is one."""
    if copy is None or not copy.is_a_cast(dtype_of(var)):
        return None
    casts = (node for node in graph.users[var] if node and node.name == "convert_element_type")
    return next((node for node in casts if dtype_of(node.result) == copy.dtype), None)


def _bytes(var: Var, copy: Copy | None) -> float:
    dtype = copy.dtype if copy else dtype_of(var)
    return elements(var) * (1 / 8 if copy and dtype == BITS else getattr(dtype, "itemsize", 1))


def _minimum_cut(
    needed: Sequence[Var], made_from: Mapping[Var, list[Var] | None], costs: Mapping[Var, float]
) -> tuple[list[Var], set[Var]]:
    """Returns what to save and what to recompute. Of equal cuts, it recomputes the least."""
    if not needed:
        return [], set()
    # A value is an edge, from the vertex where it is made to the next, where it is read.
    made = {var: 2 + 2 * number for number, var in enumerate(made_from)}
    unit = (max(costs.values()) or 1) / _RESOLUTION
    edges = {(made[var] + 1, _SINK): _UNCUT for var in needed}
    for var, operands in made_from.items():
        edges[made[var], made[var] + 1] = int(np.ceil(costs[var] / unit))
        starts = [_SOURCE] if operands is None else [made[each] + 1 for each in operands]
        edges.update(((start, made[var]), _UNCUT) for start in starts)
    count = 2 + 2 * len(made)
    places: Any = np.array(list(edges), np.int32).T
    capacity = sparse.csr_array((np.array(list(edges.values()), np.int32), places), (count, count))
    is_open = capacity - csgraph.maximum_flow(capacity, _SOURCE, _SINK).flow > 0
    near_sink = set(csgraph.breadth_first_order(is_open.T, _SINK, return_predecessors=False))
    saved: dict[Var, None] = {}
    recomputed: set[Var] = set()
    pending = list(needed)
    while pending:
        if made[var := pending.pop()] not in near_sink:
            saved[var] = None
        elif var not in recomputed:
            recomputed.add(var)
            pending += made_from[var] or ()
    return list(saved), recomputed
