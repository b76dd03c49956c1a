"""`saved=int8`: what would be saved for the backward pass in 16 bits is saved in 8.

A region saves codes in place of its inputs. The matmul after it saves nothing of its own, and
computes its operand again from the same codes. What is saved wide needs its digits, and stays.
"""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from jax import lax

from mpjax._autocast.context import Context
from mpjax._autocast.patterns import Relu
from mpjax._autocast.saving.copying import (
    Saved,
    find_activations,
    plain_copy,
    saves_int8,
    suits_int8,
)
from mpjax._jaxpr import flow, kinds
from mpjax._jaxpr.control import has_rule
from mpjax._jaxpr.graph import (
    Atom,
    Graph,
    Node,
    Var,
    is_narrow,
    like,
    map_bodies,
    shape_of,
    variables,
)
from mpjax._jaxpr.inlining import extract, free_variables
from mpjax._jaxpr.replay import Call
from mpjax._jaxpr.widenings import widening_steps
from mpjax._ops.copies import Copy
from mpjax._ops.recomputed import Recomputed, sharing_traces
from mpjax._policy import PrecisionPolicy

_PASSED_ON = kinds.MOVES | kinds.names("with_gradient_of convert_element_type")


def in_8_bits(graph: Graph, context: Context) -> Graph:
    policies = context.narrow_nodes(graph)
    if not any(map(saves_int8, policies.values())):
        return graph
    last_matmuls: flow.Facts[frozenset] = flow.forward(
        graph, [frozenset()] * len(graph.inputs), frozenset(), _kinds_before
    )
    compressor = _Compressor(graph, policies, find_activations(graph, context), last_matmuls, {})
    return compressor.compressed()


def _kinds_before(node: Node, known: flow.Facts[frozenset]) -> frozenset:
    """The primitives of the matmuls from which a value comes with no other in between."""
    return frozenset([node.op.spec.base]) if node.name == "matmul" else known.union(node.inputs)


class _Compressor:
    def __init__(
        self,
        graph: Graph,
        policies: Mapping[Node, PrecisionPolicy],
        is_activation: flow.Facts[bool],
        last_matmuls: flow.Facts[frozenset],
        twins: dict[Hashable, Recomputed],
    ) -> None:
        self._graph, self._policies, self._is_activation = graph, policies, is_activation
        self._last_matmuls, self._twins = last_matmuls, twins
        self._head = next((node for node in graph.nodes[::-1] if node.name == "matmul"), None)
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
            elif saves_int8(self._policies.get(node)):
                if node.name == "matmul":
                    node = self._matmul(node)
                elif isinstance(node.op, Relu) and node.op.dtype is not None:
                    node = self._relu(node)
            self._nodes.append(node)
        return self._graph.replace(nodes=tuple(self._nodes))

    def _body(self, body: Graph) -> Graph:
        shared = self._policies, self._is_activation, self._last_matmuls, self._twins
        return _Compressor(body, *shared).compressed()

    def _restoring(self, var: Var, copy: Copy, reader: Node) -> Node:
        """A node that gives a stand-in for `var` from its copy."""
        if (var, copy) not in self._saved:
            self._saved[var, copy] = Saved.of(var, copy, reader)
            self._nodes.append(self._saved[var, copy].node)
        saved = self._saved[var, copy]
        return reader.beside(saved.restore, saved.node.outputs, [Var(var.aval)])

    def _can_compress(self, atom: Any) -> bool:
        return self._is_activation[atom] and is_narrow(atom) and suits_int8(atom, shape_of(atom))

    def _region(self, node: Node) -> Node:
        op: Recomputed = node.op
        if not any(op.takes_int8):
            return node
        count, steps, kept = len(op.region.inputs), [], []
        for var, copy, takes_int8 in zip(
            node.inputs[count:], op.copies, op.takes_int8, strict=True
        ):
            if copy or (takes_int8 and self._can_compress(var)):
                steps.append(self._restoring(var, copy or plain_copy(var), node))  # type: ignore[arg-type]
                var = steps[-1].result
            kept.append(var)
        if not steps:
            return node
        inputs = [Var(var.aval) for var in op.region.inputs]
        steps.append(node.beside(Call(op.restore), kept, inputs))
        again = [*steps, node.beside(Call(op.region), inputs, node.outputs)]
        self._again |= dict.fromkeys(node.outputs, again)
        copied = (var for var, copy in zip(node.inputs[count:], op.copies, strict=True) if copy)
        is_of_wide = any(not (is_narrow(x) or widening_steps(self._graph, x)) for x in copied)
        node = self._recomputed(node, op.region, node.inputs[:count], steps, inputs)
        return node.replace(op=dataclasses.replace(node.op, encodes_first=is_of_wide))

    def _relu(self, node: Node) -> Node:
        """A ReLU has the same slope at its result as at its operand."""
        result, rounded = node.outputs
        if not self._can_compress(rounded):
            return node
        plain, value, narrow = node.op.steps, Var(result.aval), Var(rounded.aval)
        self._nodes += [node.beside(Call(plain), node.inputs, [value]), node.cast(value, narrow)]
        restoring = self._restoring(narrow, plain_copy(narrow), node)
        self._again[rounded] = [restoring.replace(outputs=(rounded,))]
        widening = node.cast(restoring.result, Var(result.aval))
        nodes = [node.beside(Call(plain), node.inputs, [result]), node.cast(result, rounded)]
        region = extract(nodes, node.inputs, node.outputs)  # type: ignore[arg-type]
        return self._recomputed(node, region, node.inputs, [restoring, widening], widening.outputs)

    def _matmul(self, node: Node) -> Node:
        operands = [atom for atom in node.inputs[:2] if self._is_activation[atom]]
        if len(operands) != 1 or not self._can_compress(operands[0]):
            return node
        if (steps := self._from_codes(operands[0], node)) is None:
            return node
        inputs = free_variables([node])
        region = extract([node.unnamed()], inputs, node.outputs)
        # The backward pass rounds each weight again, but for the head's, which it needs at once.
        for weight in variables(node.inputs[:2]) if node is self._head else ():
            if not is_narrow(weight):
                rounded = like(weight, node.op.spec.operand_dtype)
                self._nodes.append(node.cast(weight, rounded))
                steps = [*steps, node.cast(rounded, weight)]
        return self._recomputed(node, region, inputs, steps, inputs)

    def _from_codes(self, atom: Any, reader: Node) -> list[Node] | None:
        """Nodes that make `atom` again, unless something else keeps it as it is."""
        if atom in self._again:
            return self._again[atom]
        node = self._graph.producer(atom)
        if node and getattr(node.op, "saves_its_result", False):
            return None
        source = node.inputs[0] if node and node.name in _PASSED_ON else None
        if node and source and (self._leads_back_to_a_saver(source) or self._can_compress(source)):
            steps = self._from_codes(source, reader)
            return steps and [*steps, node if node.name in kinds.MOVES else node.cast(source, atom)]
        return [self._restoring(atom, plain_copy(atom), reader).replace(outputs=(atom,))]

    def _leads_back_to_a_saver(self, atom: Atom) -> bool:
        node = self._graph.producer(atom)
        if node is None or atom in self._again or node.name == "attention":
            return node is not None
        return node.name in _PASSED_ON and self._leads_back_to_a_saver(node.inputs[0])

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
        op = Recomputed(region, restore, (None,) * len(saved), waits=waits)
        op = sharing_traces(op, self._twins)
        return node.beside(op, [*operands, *saved], node.outputs)
