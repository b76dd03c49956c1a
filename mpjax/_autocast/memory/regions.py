"""Making a recomputed region, which keeps only its inputs, of the cheap steps between two matmuls.

Those are mostly 16-bit results of matmuls. Of the wide residual stream, a norm keeps a 16-bit copy.
"""

import collections
import functools
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import jax

from mpjax._autocast.context import Context
from mpjax._autocast.memory.copying import has_f16_digits, saves_int8, suits_int8
from mpjax._autocast.memory.tolerance import tolerates_copy
from mpjax._autocast.precision.patterns import FromResult, Norm, Pattern
from mpjax._jaxpr import flow, kinds
from mpjax._jaxpr.control import has_rule
from mpjax._jaxpr.graph import (
    Atom,
    Graph,
    Node,
    Var,
    is_inexact,
    is_narrow,
    map_bodies,
    shape_of,
    size,
    variables,
)
from mpjax._jaxpr.inlining import extract, free_variables, inline
from mpjax._jaxpr.matching import operand_orders, source
from mpjax._jaxpr.record import BLANK
from mpjax._jaxpr.retype import widening_steps
from mpjax._ops import thresholds
from mpjax._ops.copies import INT8, Copy
from mpjax._ops.recomputed import Recomputed, sharing_traces
from mpjax._ops.xla_workarounds import RoundCotangent
from mpjax._policy import PrecisionPolicy

_PASS_COTANGENTS_ON = kinds.MOVES | {"add"}
_SAVING_NOTHING = None, jax.checkpoint_policies.nothing_saveable


def in_regions(graph: Graph, context: Context) -> Graph:
    graph = _with_rounded_bias_gradients(graph)
    return _Planner(graph, context.narrow_nodes(graph), {}).planned()


def _with_rounded_bias_gradients(graph: Graph) -> Graph:
    """Makes a bias's gradient read the cotangent that its matmul takes, and not a wide copy."""
    is_read_wide = functools.cache(_find_wide_readings)

    def replacement(node: Node, around: Graph) -> list[Node] | None:
        is_wide_sum = node.name == "add" and not is_narrow(node.result)
        for term, bias in operand_orders(node) if is_wide_sum else ():
            matmul = around.producer(source(around, term, ["convert_element_type"]), "matmul")
            if not matmul or kinds.scales_to_f16(matmul) or not _is_bias(around, bias, node.result):
                continue
            if is_read_wide(around)[node.result]:
                total = Var(node.result.aval)
                op = RoundCotangent(matmul.op.spec.operand_dtype, None in around.users[node.result])
                return [node.replace(outputs=(total,)), node.beside(op, [total], node.outputs)]
        return None

    return graph.splice(replacement)


def _find_wide_readings(graph: Graph) -> flow.Facts[bool]:
    """Finds the values that are not just rounded. The others' cotangents come in 16 bits anyway."""

    def step(node: Node, is_read_wide: flow.Facts[bool]) -> bool:
        if node.name in _PASS_COTANGENTS_ON:
            return is_read_wide.union(node.outputs)
        return not kinds.is_narrowing(node)

    return flow.backward(graph, [True] * len(graph.outputs), False, step, enters_bodies=False)


def _is_bias(graph: Graph, term: Atom, total: Atom) -> bool:
    spread = graph.producer(term, "reshape", "broadcast_in_dim")
    rank = len(shape_of(spread.inputs[0] if spread else term))
    return 0 < rank < len(shape_of(total)) and (size(term) < size(total) or rank == 1)


class _Planner:
    """Lets cheap nodes wait until something else needs their results.

    Waiting joins the two halves of a gated unit, which a matmul stands between, in one region.
    """

    def __init__(
        self,
        graph: Graph,
        narrow: Mapping[Node, PrecisionPolicy],
        twins: dict[Hashable, Recomputed],
        is_run_again: bool = False,
    ) -> None:
        self._graph, self._narrow, self._twins = graph, narrow, twins
        self._is_run_again = is_run_again
        self._waiting: dict[Var, Node] = {}
        self._nodes: list[Node] = []
        self._from_narrow: set[Var] = set()  # 16-bit values, but for moves and a bias.

    def planned(self) -> Graph:
        for node in self._graph.nodes:
            if self._is_from_narrow(node):
                self._from_narrow.update(node.outputs)
            if self._can_wait(node):
                if self._copy_for(node):
                    self._compute(node.inputs[:1])
                self._waiting.update(dict.fromkeys(node.outputs, node))
            else:
                self._compute(_weights(node))  # They are no part of their activations' region.
                self._compute(node.inputs)
                self._nodes.append(node if has_rule(node) else self._with_planned_bodies(node))
        self._compute(self._graph.outputs)
        return self._graph.replace(nodes=tuple(self._nodes))

    def _with_planned_bodies(self, node: Node) -> Node:
        is_run_again = node.name == "remat2" and node.params["policy"] in _SAVING_NOTHING
        shared = self._narrow, self._twins, is_run_again
        return map_bodies(node, lambda body: _Planner(body, *shared).planned())

    def _can_wait(self, node: Node) -> bool:
        if isinstance(node.op, Pattern):
            return not isinstance(node.op, FromResult) or node.op.dtype is None
        return node in self._narrow and kinds.is_cheap(node)

    def _compute(self, atoms: Iterable[Atom]) -> None:
        """Places all that `atoms` wait on."""
        atoms = list(atoms)
        nodes = self._ancestors(atoms)
        inside = _readings(nodes)
        for node in nodes:  # What follows a skip connection keeps its sum, and not both terms.
            if self._is_skip_sum(node, inside):
                self._place(self._ancestors(node.outputs))
        self._place(self._ancestors(atoms))

    def _is_skip_sum(self, node: Node, inside: collections.Counter[Var]) -> bool:
        total = node.result
        if node.name != "add" or size(total) < thresholds.RECOMPUTED_ELEMENTS or not inside[total]:
            return False
        if total in self._from_narrow:
            return False
        return inside[total] < len(self._graph.users[total]) or any(
            term not in self._waiting and shape_of(term) == shape_of(total)
            for term in variables(node.inputs)
            if not self._is_rounded(term)
        )

    def _ancestors(self, atoms: Iterable[Atom]) -> list[Node]:
        found: set[Node] = set()
        pending = variables(atoms)
        while pending:
            node = self._waiting.get(pending.pop())
            if node is not None and node not in found:
                found.add(node)
                pending += variables(node.inputs)
        return sorted(found, key=self._graph.positions.__getitem__)

    def _place(self, nodes: list[Node]) -> None:
        made = [var for node in nodes for var in node.outputs]
        for var in made:
            del self._waiting[var]
        is_worthwhile = any(self._copy_for(node) or _keeps_something_large(node) for node in nodes)
        if is_worthwhile and any(map(is_inexact, free_variables(nodes))):
            inside = _readings(nodes)
            outputs = [var for var in made if len(self._graph.users[var]) > inside[var]]
            self._nodes.append(self._region(nodes, outputs))
        else:
            self._nodes += nodes

    def _region(self, nodes: list[Node], outputs: list[Var]) -> Node:
        # A norm reads its operand through an input of its own, so that nothing else sees the copy.
        is_for_int8 = any(saves_int8(self._narrow.get(node)) for node in nodes)
        copied: dict[Var, tuple[Any, Copy]] = {}
        for position, node in enumerate(nodes):
            if copy := self._copy_for(node):
                own = Var(node.inputs[0].aval)
                nodes[position] = node.replace(inputs=(own, *node.inputs[1:]))
                if _tolerate(nodes, own, copy.dtype == INT8):
                    copied[own] = node.inputs[0], copy
                else:
                    nodes[position] = node
        inputs = free_variables(nodes)
        region = inline(extract(nodes, inputs, outputs), _steps_of_pattern)
        widening = {node for var in inputs for node in self._widened(var)}
        steps = sorted(widening, key=self._graph.positions.__getitem__)
        saved = [*free_variables(steps), *(var for var in inputs if not self._widened(var))]
        saved = list(dict.fromkeys(saved))
        copies = tuple(copied[var][1] if var in copied else None for var in saved)
        restore = extract(steps, saved, inputs)
        takes_int8 = tuple(
            is_for_int8 and _tolerate([*steps, *nodes], var, True, self._is_rounded(var))
            for var in saved
        )
        # A checkpoint runs its results and their gradient back to back, at best in one kernel.
        is_apart = not self._is_run_again or any(n.name in kinds.REDUCTIONS for n in region.nodes)
        op = Recomputed(region, restore, copies, takes_int8, is_apart=is_apart)
        op = sharing_traces(op, self._twins)
        operands = [copied[var][0] if var in copied else var for var in (*inputs, *saved)]
        return nodes[-1].beside(op, operands, outputs).replace(record=BLANK)

    def _copy_for(self, node: Node) -> Copy | None:
        op, operand = node.op, node.inputs and node.inputs[0]
        if not isinstance(op, Norm) or op.dtype is None or not isinstance(operand, Var):
            return None
        if saves_int8(self._narrow.get(node)) and suits_int8(operand, op.shape):
            return Copy(op.shape, op.axes, op.is_centred, INT8)
        is_narrow_already = operand in self._from_narrow
        return None if is_narrow_already else Copy(op.shape, op.axes, op.is_centred, op.dtype)

    def _widened(self, atom: Atom) -> list[Node]:
        return widening_steps(self._graph, atom)

    def _is_rounded(self, atom: Atom) -> bool:
        return bool(self._widened(atom)) or has_f16_digits(self._graph, atom)

    def _is_from_narrow(self, node: Node) -> bool:
        if node.name == "add":
            return any(
                not shape_of(bias) or _is_bias(self._graph, bias, node.result)
                for term, bias in operand_orders(node)
                if isinstance(term, Var) and term in self._from_narrow
            )
        if node.name in kinds.MOVES or node.name == RoundCotangent.name:
            return not self._from_narrow.isdisjoint(variables(node.inputs))
        return node.name in ("convert_element_type", "matmul") and self._is_rounded(node.result)


def _weights(node: Node) -> list[Atom]:
    decision = node.record.decision if node.name == "matmul" else None
    return [] if decision is None or decision.weight is None else [node.inputs[decision.weight]]


def _tolerate(nodes: list[Node], var: Var, is_int8: bool, is_rounded: bool = False) -> bool:
    """A centred copy is for a norm alone, which centres it again."""
    graph = Graph(tuple(free_variables(nodes)), tuple(nodes), ())
    return tolerates_copy(graph, var, is_centred=False, is_int8=is_int8, is_rounded=is_rounded)


def _steps_of_pattern(node: Node) -> Graph | None:
    return node.op.steps if isinstance(node.op, Pattern) else None


def _keeps_something_large(node: Node) -> bool:
    return node.name not in kinds.LINEAR and size(node.result) >= thresholds.RECOMPUTED_ELEMENTS


def _readings(nodes: list[Node]) -> collections.Counter[Var]:
    return collections.Counter(var for node in nodes for var in variables(node.inputs))
