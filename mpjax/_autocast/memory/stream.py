"""`stream=bf16`: what skips a layer is held in bf16, and so is its gradient.

A value skips a layer if it is added or joined to something that the layer made of it. A running
sum that no layer reads is no such value, nor is a gated state such as an LSTM's. A norm between
two layers has its operand held too, since it reads that twice.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from itertools import permutations
from typing import Any

import jax.numpy as jnp
import numpy as np

from mpjax._autocast.context import Context
from mpjax._autocast.memory.copying import find_activations
from mpjax._jaxpr import flow, kinds
from mpjax._jaxpr.compat import scan_layout
from mpjax._jaxpr.control import CONTROL, has_rule
from mpjax._jaxpr.graph import Atom, Graph, Node, Var, dtype_of, like, shape_of, size, variables
from mpjax._jaxpr.widenings import widening_steps
from mpjax._ops.identities import KeptNarrow, RoundCotangent
from mpjax._policy import PrecisionPolicy

_BF16 = np.dtype(jnp.bfloat16)
# Rounding the operand of one of these rounds its result, and nothing else.
_PASSED_ON = kinds.ANNOTATIONS | kinds.names("reshape transpose squeeze rev relu")
_RETYPED = kinds.names("scan cond remat2 jit shard_map")
_ON_THE_WAY = _PASSED_ON | kinds.names("add mul div select_n")
_SMOOTH = kinds.names("logistic tanh erf erfc integer_pow")  # The first steps of SiLU and GELU.


def narrow_stream(graph: Graph, context: Context) -> Graph:
    policies = {node: context.policy_at(node) for node, _ in graph.walk()}
    if not any(map(_has_option, policies.values())):
        return graph
    skips = _Skips(graph, policies, find_activations(graph, context))
    graph = _Rounding(skips.sources, skips.found - {*graph.inputs, *graph.consts}).of(graph)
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


class _Skips:
    """Follows values through one round of each loop: in the next, all depends on all.

    Attributes:
        sources: For each copy of a value, such as a body's input, the variable that first held it.
        found: Those first variables that are to be held in bf16.
    """

    def __init__(
        self,
        graph: Graph,
        policies: Mapping[Node, PrecisionPolicy],
        is_activation: flow.Facts[bool],
    ) -> None:
        self._policies, self._is_activation = policies, is_activation
        self.sources: dict[Var, Var] = {}
        self.found: set[Var] = set()
        # Sets of variables, as bits: those that reach a value with no matmul in between, and those
        # that reach it through a layer.
        self._bits: dict[Var, int] = {}
        self._direct, self._through = flow.Facts(0), flow.Facts(0)
        self._visit(graph)

    def _visit(self, graph: Graph) -> None:
        for var in graph.inputs:
            self._define(var)
        for node in graph.nodes:
            if node.bodies and not has_rule(node):
                self._visit_bodies(node)
            else:
                self._visit_plain(node, graph)
            for var in node.outputs:
                self._define(var)

    def _define(self, var: Var) -> None:
        if var not in self.sources and dtype_of(var) == np.float32 and self._is_activation[var]:
            self._bits[var] = 1 << len(self._bits)
            self._direct.add([(var, self._bits[var])])

    def _visit_bodies(self, node: Node) -> None:
        links = CONTROL[node.name].links(node)
        carried = {var for _, var in links.repeating}
        for source, target in links.entering:
            self._pass(source, target, is_copy=target not in carried)
        for body in node.bodies:
            self._visit(body)
        for source, target in links.leaving:
            self._pass(source, target, is_copy=len(node.bodies) == 1)

    def _pass(self, source: Atom, target: Var, is_copy: bool) -> None:
        for facts in (self._direct, self._through):
            facts.add([(target, facts[source])])
        if is_copy and isinstance(source, Var):
            self.sources[target] = self.sources.get(source, source)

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
            is_between_layers = self._through[operand] and node.op.dtype is not None
            if is_between_layers and not _is_16_bit(graph, operand):
                self.found.add(self.sources.get(operand, operand))
        elif node.name in ("add", "concatenate") and _has_option(self._policies[node]):
            for term, other in permutations(node.inputs, 2):
                if node.name == "concatenate" or shape_of(term) == shape_of(other):
                    for source in self._scaled_sources(term, graph):
                        if self._through[other] & self._bits.get(source, 0):
                            self.found.add(source)
        self._direct.add((var, direct) for var in node.outputs)
        self._through.add((var, through) for var in node.outputs)

    def _scaled_sources(self, term: Atom, graph: Graph) -> Iterator[Var]:
        scaling = graph.producer(term, "mul")
        is_by_scalar = scaling and not all(map(shape_of, scaling.inputs))
        for atom in (term, *(scaling.inputs if scaling and is_by_scalar else ())):
            if isinstance(atom, Var) and shape_of(atom):
                yield self.sources.get(atom, atom)


@dataclasses.dataclass(frozen=True)
class _Rounding:
    """Rounds each of `skips` where it is made. It then crosses loops and calls in bf16."""

    sources: Mapping[Var, Var]
    skips: set[Var]

    def of(self, graph: Graph, taken: Any = (), given: Any = ()) -> Graph:
        """`taken` are the inputs that arrive in bf16, and `given` the places of such outputs."""
        if not graph.nodes:
            return graph
        near = graph.nodes[0].unnamed()
        nodes: list[Node] = []
        inputs = [self._arriving(var, var in taken, near, nodes) for var in graph.inputs]
        held = self.skips.union(variables(graph.outputs[i] for i in given))
        for node in graph.nodes:
            narrow: Any = ()
            if node.name in _RETYPED and node.bodies and all(body.nodes for body in node.bodies):
                node, narrow = self._retyped(node, nodes)
            elif node.bodies and not has_rule(node):
                node = node.replace(bodies=tuple(map(self.of, node.bodies)))
            elif _writes_wide(node) and _ends_in(graph, node.result, held):
                spec = dataclasses.replace(node.op.spec, out_dtype=_BF16)
                node, narrow = node.replace(op=type(node.op)(spec)), [0]
            after: list[Node] = []
            outputs = [
                self._arriving(var, i in narrow, node, after)
                if i in narrow or not widening_steps(graph, var)
                else var
                for i, var in enumerate(node.outputs)
            ]
            nodes += [node.replace(outputs=tuple(outputs)), *after]
        results = [
            _narrowed(atom, near, nodes) if i in given else atom
            for i, atom in enumerate(graph.outputs)
        ]
        return graph.replace(inputs=tuple(inputs), nodes=tuple(nodes), outputs=tuple(results))

    def _arriving(self, var: Var, is_narrow: bool, near: Node, nodes: list[Node]) -> Var:
        """A variable to stand where `var` was made. The steps from it to `var` join `nodes`."""
        if not is_narrow and var not in self.skips:
            return var
        new = like(var, _BF16) if is_narrow else Var(var.aval)
        narrow = new
        if not is_narrow:
            narrow = like(var, _BF16)
            nodes.append(near.beside(KeptNarrow(), [_narrowed(new, near, nodes)], [narrow]))
        nodes.append(near.cast(narrow, var))
        return new

    def _is_held(self, atom: Atom) -> bool:
        return isinstance(atom, Var) and self.sources.get(atom, atom) in self.skips

    def _retyped(self, node: Node, nodes: list[Node]) -> tuple[Node, set[int]]:
        """`node` with its held operands in bf16, and the places of its results that are."""
        first, offset = node.bodies[0], len(node.inputs) - len(node.bodies[0].inputs)
        taken = {i for i, var in enumerate(first.inputs) if self._is_held(var)}
        given = {i for i, var in enumerate(node.outputs) if self._is_held(var)}
        if node.name == "scan":
            start, count = scan_layout(node.params, node.inputs)
            # The cotangents of a constant are summed over the rounds, so it stays wide.
            taken = {i for i in taken if i >= start}
            carries = {i for i in range(count) if i + start in taken}
            given = carries | {i for i in given if i >= count}
        operands = [
            _narrowed(atom, node, nodes) if i - offset in taken else atom
            for i, atom in enumerate(node.inputs)
        ]
        bodies = (self.of(body, {body.inputs[i] for i in taken}, given) for body in node.bodies)
        return node.replace(inputs=tuple(operands), bodies=tuple(bodies)), given


def _is_16_bit(graph: Graph, var: Var) -> bool:
    """But for a bias, which each reader can add for itself. Rounding it would cost a pass."""
    total = graph.producer(var, "add")
    terms = [term for term in total.inputs if size(term) == size(var)] if total else [var]
    return len(terms) == 1 and bool(widening_steps(graph, terms[0]))


def _narrowed(atom: Atom, near: Node, nodes: list[Node]) -> Var:
    nodes.append(near.cast(atom, like(atom, _BF16)))
    return nodes[-1].result


def _writes_wide(node: Node) -> bool:
    is_bf16 = node.name == "matmul" and node.op.spec.operand_dtype == _BF16
    return is_bf16 and dtype_of(node.result) == np.float32


def _ends_in(graph: Graph, var: Var, held: set[Any]) -> bool:
    """Whether `var` is only scaled and added on its way to being rounded as one of `held`."""
    return var in held or all(
        user is not None and user.name in _ON_THE_WAY and _ends_in(graph, user.result, held)
        for user in graph.users[var]
    )
