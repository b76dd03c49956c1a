"""`stream=bf16`: what skips a layer is held in bf16, and so is its gradient.

A value skips a layer if it is added or joined to something that the layer made of it. A running
sum that no layer reads is no such value, nor is a gated state such as an LSTM's. A norm between
two layers has its operand held too, since it reads that twice. Either is rounded only if the
network made it, and if every step that reads it is known to bear the rounding.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from mpjax._autocast.context import Context
from mpjax._autocast.precision.demands import written_demands
from mpjax._autocast.precision.facts import RETURNED, Origin
from mpjax._autocast.precision.origins import Origins, find_activations
from mpjax._jaxpr import flow, kinds
from mpjax._jaxpr.control import CONTROL
from mpjax._jaxpr.graph import (
    Atom,
    Graph,
    Node,
    Var,
    dtype_of,
    is_float,
    like,
    renamed,
    shape_of,
    size,
    variables,
)
from mpjax._jaxpr.matching import constant
from mpjax._jaxpr.retype import can_retype, retypable, retype, widening_steps
from mpjax._ops.xla_workarounds import KeptNarrow, RoundCotangent
from mpjax._policy import PrecisionPolicy

_BF16 = np.dtype(jnp.bfloat16)
# Rounding the operand of one of these rounds its result, and nothing else.
_PASSED_ON = kinds.ANNOTATIONS | kinds.RESHAPES | kinds.names("rev relu")
_ON_THE_WAY = _PASSED_ON | kinds.names("add mul div select_n")
_SMOOTH = kinds.SQUASHING | {"integer_pow"}  # The first steps of SiLU and GELU.
# The steps of activations, pooling and norms, which bear a rounded operand.
_BEARING = kinds.names("relu sqrt rsqrt with_gradient_of").union(
    *(kinds.COPIES, kinds.LINEAR, kinds.MATMULS, kinds.FACTORS, kinds.POWERS, kinds.KINKS),
    *(kinds.SQUASHING, kinds.SMOOTH, kinds.SUMS, kinds.SCATTERED_SUMS, kinds.EXTREMES, kinds.POOLS),
)


def narrow_stream(graph: Graph, context: Context) -> Graph:
    policies = {node: context.policy_at(node) for node, _ in graph.walk()}
    if not any(map(_has_option, policies.values())):
        return graph
    origins, needs_digits = Origins(graph, context).facts, _find_needs_digits(graph)

    def may_round(var: Var) -> bool:
        return bool(origins[var] & (Origin.MATMUL | Origin.PARAMETER)) and not needs_digits[var]

    is_activation = find_activations(graph, context.origins, context.knows_parameters)
    skips = _Skips(graph, policies, is_activation, may_round)
    crossing = dict.fromkeys(skips.crossing(graph), _BF16)
    graph = retype(_rounded(graph, skips.found, crossing), crossing)
    return graph.splice(lambda node, around: _before_activation(node, around, context))


def _before_activation(node: Node, graph: Graph, context: Context) -> list[Node] | None:
    """A norm's gradient reads its cotangent several times. From a layer, that comes in bf16."""
    if node.name not in ("norm", "add") or not _has_option(context.policy_at(node)):
        return None
    terms = [x for x in node.inputs if size(x) == size(node.result)]
    norm = node if node.name == "norm" else len(terms) == 1 and graph.producer(terms[0], "norm")
    readers = {user.name for user in graph.users[node.result] if user}
    if not (norm and readers & _SMOOTH and widening_steps(graph, norm.inputs[0])):
        return None
    result = Var(node.result.aval)
    rounding = node.beside(RoundCotangent(_BF16, is_result=False), [result], node.outputs)
    return [node.replace(outputs=(result,)), rounding]


def _has_option(policy: PrecisionPolicy) -> bool:
    return policy.options.get("stream") == "bf16"


def _find_needs_digits(graph: Graph) -> flow.Facts[bool]:
    """Finds the values that reach a step which is not known to bear rounding, such as a sine.

    The search ends at a norm, at a head, and at a step that rounds its operand anyway.
    """
    choices = [variables(node.inputs) for node, _ in graph.walk() if node.name == "select_n"]
    choosing = {(choice[0], case) for choice in choices for case in choice[1:]}

    def step(node: Node, needs_digits: flow.Facts[bool]) -> bool:
        if node.name in ("norm", "matmul") or (node.record.is_head and node.name in kinds.MATMULS):
            return False
        if node.name == "is_finite" or all(dtype_of(var) == _BF16 for var in node.outputs):
            return False
        if node.name in ("lt", "le", "gt", "ge"):
            value, bound = node.inputs[0], constant(graph, node.inputs[1])
            # A leaky ReLU chooses a value by its own sign.
            if bound == 0 and isinstance(value, Var) and (node.result, value) in choosing:
                return needs_digits[node.result]
            return bound not in (np.inf, -np.inf)
        is_bearing = node.name in _BEARING and all(map(is_float, node.outputs))
        return not is_bearing or needs_digits.union(node.outputs)

    needs_digits = flow.backward(graph, [False] * len(graph.outputs), False, step)
    for node, _ in retypable(graph):  # A loop that carries bf16 gives bf16.
        carries = zip(CONTROL[node.name].links(node).repeating, node.outputs, strict=False)
        needs_digits.add((carry, needs_digits[result]) for (_, carry), result in carries)
    return needs_digits


class _Skips:
    """Follows values through one round of each loop: in the next, all depends on all.

    Attributes:
        found: The variables that first hold the values which are to be held in bf16.
    """

    def __init__(
        self,
        graph: Graph,
        policies: Mapping[Node, PrecisionPolicy],
        is_activation: flow.Facts[bool],
        may_round: Callable[[Var], bool],
    ) -> None:
        self._policies, self._is_activation, self._may_round = policies, is_activation, may_round
        self._demands = written_demands(graph, [RETURNED] * len(graph.outputs), kinds.scales_to_f16)
        self.found: set[Var] = set()
        # For each copy of a value, such as a body's input, the variable that first held it.
        self._sources: dict[Var, Var] = {}
        # Sets of variables, as bits: those that reach a value with no matmul in between, and those
        # that reach it through a layer.
        self._bits: dict[Var, int] = {}
        self._direct, self._through = flow.Facts(0), flow.Facts(0)
        self._visit(graph)

    def crossing(self, graph: Graph) -> Iterator[Var]:
        """Yields the variables in which those values enter and leave loops and calls."""
        for node, _ in retypable(graph):
            links = CONTROL[node.name].links(node)
            carries = [carry for _, carry in links.repeating]
            for atom, var in links.entering:
                # The cotangents of a loop's constant are summed over the rounds, so it stays wide.
                is_whole = node.name in ("scan", "while") and shape_of(atom) == shape_of(var)
                source = self._source(var)
                if source in self.found and (source in carries or not is_whole):
                    yield var
            sources = [*carries, *map(self._source, node.outputs[len(carries) :])]
            yield from (v for v, s in zip(node.outputs, sources, strict=True) if s in self.found)

    def _source(self, var: Var) -> Var:
        return self._sources.get(var, var)

    def _visit(self, graph: Graph) -> None:
        for var in graph.inputs:
            self._define(var)
        for node in graph.nodes:
            if can_retype(node):
                self._visit_bodies(node)
            else:
                self._visit_plain(node, graph)
            for var in node.outputs:
                self._define(var)

    def _define(self, var: Var) -> None:
        if var not in self._sources and dtype_of(var) == np.float32 and self._is_activation[var]:
            self._bits[var] = 1 << len(self._bits)
            self._direct.add([(var, self._bits[var])])

    def _visit_bodies(self, node: Node) -> None:
        links = CONTROL[node.name].links(node)
        carried = {var for _, var in links.repeating}
        for source, target in links.entering:
            self._pass(source, target, is_copy=target not in carried)
        for body in node.bodies:
            self._visit(body)
        # Whatever becomes of a loop's results, a state that is no stream keeps its digits inside.
        states = [x for link in links.repeating if link[1] not in self.found for x in link]
        kept = set(map(self._source, variables(states)))
        for source, target in links.leaving:
            is_state = isinstance(source, Var) and self._source(source) in kept
            self._pass(source, target, is_copy=len(node.bodies) == 1 and not is_state)

    def _pass(self, source: Atom, target: Var, is_copy: bool) -> None:
        for facts in (self._direct, self._through):
            facts.add([(target, facts[source])])
        if is_copy and isinstance(source, Var):
            self._sources[target] = self._source(source)

    def _visit_plain(self, node: Node, graph: Graph) -> None:
        if node.name in _PASSED_ON:
            for var in node.outputs:
                self._pass(node.inputs[0], var, is_copy=var is node.result)
            return
        direct, through = self._direct.union(node.inputs), self._through.union(node.inputs)
        if kinds.holds(node, kinds.MATMULS):
            # What a thin layer reads, such as coordinates, needs its digits.
            is_layer = node.name == "matmul" or bool(node.bodies)
            is_layer |= self._policies[node].compute_dtype.itemsize > 2
            direct, through = 0, through | (direct if is_layer else 0)
        elif node.name == "norm" and _has_option(self._policies[node]):
            operand: Any = node.inputs[0]
            is_fed = node.op.can_save_narrow(graph, node, self._demands[node.result])
            is_between_layers = self._through[operand] and is_fed
            if is_between_layers and not _is_16_bit(graph, operand):
                self._hold(self._source(operand))
        elif node.name in ("add", "concatenate") and _has_option(self._policies[node]):
            is_joined = node.name == "concatenate" or len(set(map(shape_of, node.inputs))) == 1
            for term in node.inputs if is_joined else ():
                for source in self._scaled_sources(term, graph):
                    if through & self._bits.get(source, 0):
                        self._hold(source)
        self._direct.add((var, direct) for var in node.outputs)
        self._through.add((var, through) for var in node.outputs)

    def _hold(self, source: Var) -> None:
        if source in self._bits and self._may_round(source):
            self.found.add(source)

    def _scaled_sources(self, term: Atom, graph: Graph) -> Iterator[Var]:
        scaling = graph.producer(term, "mul")
        is_by_scalar = scaling and not all(map(shape_of, scaling.inputs))
        for atom in (term, *(scaling.inputs if scaling and is_by_scalar else ())):
            if isinstance(atom, Var) and shape_of(atom):
                yield self._source(atom)


def _rounded(graph: Graph, skips: set[Var], crossing: Mapping[Var, Any]) -> Graph:
    """Rounds each of `skips` where it is made, unless it is `crossing` an edge in bf16 anyway.

    A matmul writes bf16 if its result is only scaled and added on its way to such a rounding.
    """
    leaving = (link for n, _ in retypable(graph) for link in CONTROL[n.name].links(n).leaving)
    held = skips.union(variables(atom for atom, result in leaving if result in crossing))

    def step(node: Node, is_read_wide: flow.Facts[bool]) -> bool:
        wide_results = (var for var in node.outputs if var not in held)
        return node.name not in _ON_THE_WAY or is_read_wide.union(wide_results)

    @functools.cache
    def find_wide_readings(body: Graph) -> flow.Facts[bool]:
        return flow.backward(body, [True] * len(body.outputs), False, step, enters_bodies=False)

    def replacement(node: Node, around: Graph) -> list[Node] | None:
        if _writes_wide(node) and (
            node.result in held or not find_wide_readings(around)[node.result]
        ):
            op = type(node.op)(dataclasses.replace(node.op.spec, out_dtype=_BF16))
            narrow = like(node.result, _BF16)
            return [node.replace(op=op, outputs=(narrow,)), node.cast(narrow, node.result)]
        names, after = {}, []
        for var in node.outputs:
            if var in skips and var not in crossing and not widening_steps(around, var):
                names[var], narrow, kept = Var(var.aval), like(var, _BF16), like(var, _BF16)
                after += [
                    node.cast(names[var], narrow),
                    node.beside(KeptNarrow(), [narrow], [kept]),
                ]
                after.append(node.cast(kept, var))
        return [node.replace(outputs=renamed(node.outputs, names)), *after] if names else None

    return graph.splice(replacement)


def _is_16_bit(graph: Graph, var: Var) -> bool:
    """But for a bias, which each reader can add for itself. Rounding it would cost a pass."""
    total = graph.producer(var, "add")
    terms = [term for term in total.inputs if size(term) == size(var)] if total else [var]
    return len(terms) == 1 and bool(widening_steps(graph, terms[0]))


def _writes_wide(node: Node) -> bool:
    is_bf16 = node.name == "matmul" and node.op.spec.operand_dtype == _BF16
    return is_bf16 and dtype_of(node.result) == np.float32
