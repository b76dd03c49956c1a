"""Saving activations as codes: in 8 bits under `saved=int8`, and else in f16 under f16 compute.

A region saves codes in place of its inputs. The matmul after it saves nothing of its own, and
computes its operand again from the same codes. What is not rounded needs its digits, and stays.
"""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from jax import lax

from mpjax._autocast.context import Context
from mpjax._autocast.memory.amax import find_frozen, may_be_cut
from mpjax._autocast.memory.copying import (
    Saved,
    f16_copy,
    has_f16_digits,
    plain_copy,
    saves_f16,
    saves_int8,
    suits_int8,
)
from mpjax._autocast.precision.origins import find_activations
from mpjax._autocast.precision.patterns import FromResult, Relu
from mpjax._jaxpr import flow, kinds
from mpjax._jaxpr.control import has_rule
from mpjax._jaxpr.graph import (
    Atom,
    Graph,
    Node,
    Var,
    dtype_of,
    is_narrow,
    like,
    map_bodies,
    shape_of,
    variables,
)
from mpjax._jaxpr.inlining import extract, free_variables
from mpjax._jaxpr.replay import Call
from mpjax._jaxpr.retype import widening_steps
from mpjax._ops.copies import F16, INT8, Copy
from mpjax._ops.recomputed import Recomputed, sharing_traces
from mpjax._policy import PrecisionPolicy

_PASSED_ON = kinds.MOVES | kinds.names("with_gradient_of convert_element_type")
_POOLING = kinds.MOVES | {"reduce_window_max"}


def in_codes(graph: Graph, context: Context) -> Graph:
    policies = context.narrow_nodes(graph)
    if not any(saves_int8(policy) or saves_f16(policy) for policy in policies.values()):
        return graph
    last_matmuls: flow.Facts[frozenset] = flow.forward(
        graph, [frozenset()] * len(graph.inputs), frozenset(), _kinds_before
    )
    is_activation = find_activations(graph, context.origins, context.knows_parameters)
    return _Compressor(
        graph, policies, is_activation, find_frozen(graph), last_matmuls, {}
    ).compressed()


def _kinds_before(node: Node, known: flow.Facts[frozenset]) -> frozenset:
    """The primitives of the matmuls from which a value comes with no other in between."""
    return frozenset([node.op.spec.base]) if node.name == "matmul" else known.union(node.inputs)


class _Compressor:
    def __init__(
        self,
        graph: Graph,
        policies: Mapping[Node, PrecisionPolicy],
        is_activation: flow.Facts[bool],
        is_frozen: flow.Facts[bool],
        last_matmuls: flow.Facts[frozenset],
        twins: dict[Hashable, Recomputed],
    ) -> None:
        self._graph, self._policies, self._is_activation = graph, policies, is_activation
        self._is_frozen, self._last_matmuls, self._twins = is_frozen, last_matmuls, twins
        self._nodes: list[Node] = []
        self._saved: dict[tuple[Var, Copy], Saved] = {}
        # For each value that can be computed again from codes, the nodes that do so.
        self._again: dict[Var, list[Node]] = {}

    def compressed(self) -> Graph:
        for node in self._graph.nodes:
            if isinstance(node.op, Recomputed):
                node = self._region(node)
            elif node.bodies:
                # All that is inside a checkpoint is computed again.
                is_closed = has_rule(node) or node.name == "remat2"
                node = node if is_closed else map_bodies(node, self._body)
            elif node.name == "matmul":
                node = self._matmul(node)
            elif isinstance(node.op, FromResult) and node.op.dtype == F16:
                node = self._from_result(node)
            elif isinstance(node.op, Relu) and node.op.dtype is not None:
                node = self._relu(node)
            self._nodes.append(node)
        return self._graph.replace(nodes=tuple(self._nodes))

    def _body(self, body: Graph) -> Graph:
        shared = self._policies, self._is_activation, self._is_frozen, self._last_matmuls
        return _Compressor(body, *shared, self._twins).compressed()

    def _restoring(self, var: Var, copy: Copy, reader: Node) -> Node:
        """A node that gives a stand-in for `var` from its copy."""
        if (var, copy) not in self._saved:
            self._saved[var, copy] = Saved.of(var, copy, reader)
            self._nodes.append(self._saved[var, copy].node)
        saved = self._saved[var, copy]
        return reader.beside(saved.restore, saved.node.outputs, [Var(var.aval)])

    def _copy(self, atom: Any, takes_int8: bool, is_f16: bool) -> Copy | None:
        """The copy to save of `atom`, if any. `is_f16` says that f16's digits serve."""
        if not self._is_activation[atom]:
            return None
        if takes_int8 and (is_f16 or is_narrow(atom)) and suits_int8(atom, shape_of(atom)):
            return plain_copy(atom)
        return f16_copy(self._graph, atom) if is_f16 else None

    def _region(self, node: Node) -> Node:
        op: Recomputed = node.op
        count, steps, kept = len(op.region.inputs), [], []
        is_pooling = all(step.name in _POOLING for step in op.region.nodes)
        for var, copy, takes_int8 in zip(
            node.inputs[count:], op.copies, op.takes_int8, strict=True
        ):
            if copy and not (any(op.takes_int8) or copy.dtype == F16):
                return node
            if is_pooling and self._is_f16_relu(var):
                steps += self._again[var]  # type: ignore[index]
            elif copy := copy or self._copy(var, takes_int8, has_f16_digits(self._graph, var)):
                steps.append(self._restoring(var, copy, node))  # type: ignore[arg-type]
                var = steps[-1].result
            kept.append(var)
        if not steps:
            return node
        inputs = [Var(var.aval) for var in op.region.inputs]
        steps.append(node.beside(Call(op.restore), kept, inputs))
        again = [*steps, node.beside(Call(op.region), inputs, node.outputs)]
        self._again |= dict.fromkeys(node.outputs, again)
        copied = (var for var, copy in zip(node.inputs[count:], op.copies, strict=True) if copy)
        is_of_wide = any(op.takes_int8) and any(
            not (is_narrow(x) or widening_steps(self._graph, x)) for x in copied
        )
        node = self._recomputed(node, op.region, node.inputs[:count], steps, inputs)
        return node.replace(op=dataclasses.replace(node.op, encodes_first=is_of_wide))

    def _is_f16_relu(self, atom: Atom) -> bool:
        """Whether it is a ReLU's result with an f16 copy. Codes of 8 bits would tie too often."""
        node = self._graph.producer(atom, Relu.name)
        return bool(node and atom in self._again and not saves_int8(self._policies[node]))

    def _relu(self, node: Node) -> Node:
        """A ReLU has the same slope at its result as at its operand."""
        result, rounded = node.outputs
        if not self._copy(rounded, saves_int8(self._policies[node]), False):
            return node
        plain, value, narrow = node.op.steps, Var(result.aval), Var(rounded.aval)
        self._nodes += [node.beside(Call(plain), node.inputs, [value]), node.cast(value, narrow)]
        restoring = self._restoring(narrow, plain_copy(narrow), node)
        self._again[rounded] = [restoring.replace(outputs=(rounded,))]
        widening = node.cast(restoring.result, Var(result.aval))
        nodes = [node.beside(Call(plain), node.inputs, [result]), node.cast(result, rounded)]
        region = extract(nodes, node.inputs, node.outputs)  # type: ignore[arg-type]
        return self._recomputed(node, region, node.inputs, [restoring, widening], widening.outputs)

    def _from_result(self, node: Node) -> Node:
        """`node`, with its derivative taken from the copy of its result that a matmul reads too."""
        takes_int8 = isinstance(node.op, Relu) and saves_int8(self._policies[node])
        if not (copy := self._copy(node.result, takes_int8, True)):
            return node
        value = Var(node.result.aval)
        self._nodes.append(node.beside(Call(node.op.steps), node.inputs, [value]))
        restoring = self._restoring(value, copy, node)
        self._again[node.result] = [restoring.replace(outputs=node.outputs)]
        op = dataclasses.replace(node.op, restore=restoring.op)
        return node.replace(op=op, inputs=(*node.inputs, *restoring.inputs))

    def _matmul(self, node: Node) -> Node:
        spec = node.op.spec
        operands = [atom for atom in node.inputs[:2] if self._is_activation[atom]]
        takes_int8 = len(operands) == 1 and saves_int8(self._policies.get(node))
        # A frozen matrix has no gradient to save for, and a head must be found to be chunked.
        is_f16 = kinds.scales_to_f16(node) and not may_be_cut(node)
        is_f16 &= not self._is_frozen.union(node.inputs)
        steps: list[Node] = []
        for atom in dict.fromkeys(variables(operands)):
            if self._copy(atom, takes_int8, is_f16):
                again = self._from_codes(atom, node, takes_int8, is_f16) or ()
                steps += [step for step in again if step not in steps]
        if not steps:
            return node
        inputs = free_variables([node])
        region = extract([node.unnamed()], inputs, node.outputs)
        # The backward pass rounds each weight again, but for the head's, which it needs at once.
        for weight in variables(node.inputs[:2]) if node.record.is_head and not is_f16 else ():
            if not is_narrow(weight):
                rounded = like(weight, spec.operand_dtype)
                self._nodes.append(node.cast(weight, rounded))
                steps = [*steps, node.cast(rounded, weight)]
        return self._recomputed(node, region, inputs, steps, inputs)

    def _from_codes(
        self, atom: Any, reader: Node, takes_int8: bool, is_f16: bool
    ) -> list[Node] | None:
        """Returns nodes that make `atom` again, unless something else keeps it as it is."""
        later: list[Node] = []
        has_saver = self._leads_back_to_a_saver(atom)
        while atom not in self._again:
            node = self._graph.producer(atom)
            if node and getattr(node.op, "saves_its_result", False) and not is_f16:
                return None
            # An f16 copy is made beside its matmul, which says what a token is.
            if not (node and node.name in _PASSED_ON) or not (
                has_saver or (not is_f16 and self._copy(node.inputs[0], takes_int8, is_f16))
            ):
                copy = self._copy(atom, takes_int8, is_f16)
                first = copy and self._restoring(atom, copy, reader).replace(outputs=(atom,))
                return [first, *later[::-1]] if first else None
            later.append(node if node.name in kinds.MOVES else node.cast(node.inputs[0], atom))
            atom = node.inputs[0]
        return [*self._again[atom], *later[::-1]]

    def _leads_back_to_a_saver(self, atom: Atom) -> bool:
        while node := self._graph.producer(atom):
            if atom in self._again or node.name not in _PASSED_ON:
                return atom in self._again or node.name == "attention"
            atom = node.inputs[0]
        return False

    def _recomputed(
        self,
        node: Node,
        region: Graph,
        operands: Sequence[Atom],
        restoring: Sequence[Node],
        restored: Sequence[Var],
    ) -> Node:
        """`node` as `region` on `operands`, whose derivative is taken at `restored`."""
        made = {var for step in restoring for var in step.outputs}
        saved = [*free_variables(restoring), *(var for var in restored if var not in made)]
        saved = list(dict.fromkeys(saved))
        restore = extract(restoring, saved, restored)
        # Left free, a GPU's compiler decodes a convolution's activations in the forward pass.
        # Between dots it does not, and a barrier would make it write the cotangents wide.
        waits = self._last_matmuls.union(node.outputs) == {lax.conv_general_dilated_p}
        waits &= any(dtype_of(var) == INT8 for var in saved)
        op = Recomputed(region, restore, (None,) * len(saved), waits=waits)
        op = sharing_traces(op, self._twins)
        return node.beside(op, [*operands, *saved], node.outputs)
