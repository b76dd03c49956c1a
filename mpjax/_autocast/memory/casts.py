"""Passes that move casts, so that each value is rounded once and is held in 16 bits for longer.

They change no value.
"""

from collections.abc import Collection
from typing import Any

import numpy as np

from mpjax._autocast.context import Context
from mpjax._autocast.precision.patterns import FromResult
from mpjax._jaxpr import kinds
from mpjax._jaxpr.control import CONTROL
from mpjax._jaxpr.graph import Atom, Graph, Node, Var, dtype_of, like, map_bodies, renamed, shape_of
from mpjax._jaxpr.retype import retypable, retype, unwidened, widening_steps
from mpjax._ops.identities import WithGradientOf


def widen_inside(graph: Graph, *, has_gradients_to_come: bool) -> Graph:
    """Moves the cast that widens an operand of a loop or a call into its bodies.

    With `has_gradients_to_come`, a cast stays outside if cotangents are summed behind it.
    """
    dtypes = {}
    for node, around in retypable(graph):
        links = CONTROL[node.name].links(node)
        carried = {var for _, var in links.repeating}
        for atom, var in links.entering if node.name != "shard_map" else ():
            if var not in carried and (steps := widening_steps(around, atom)):
                is_constant = node.name == "scan" and shape_of(var) == shape_of(atom)
                if not (has_gradients_to_come and (is_constant or _is_shared(around, steps))):
                    dtypes[var] = dtype_of(steps[0].inputs[0])
    if not dtypes:
        return graph
    # The new casts may move on, into bodies that are one level deeper.
    return widen_inside(retype(graph, dtypes), has_gradients_to_come=has_gradients_to_come)


def unwiden_operands(graph: Graph) -> Graph:
    """Hands an f16 matmul the f16 array that its operand was widened from, which needs no scale."""

    def replacement(node: Node, around: Graph) -> list[Node] | None:
        if node.name != "matmul" or not kinds.scales_to_f16(node):
            return None
        nodes: list[Node] = []
        operands = list(node.inputs)
        for position, atom in enumerate(operands[:2]):
            steps = widening_steps(around, atom)
            is_f16 = steps and dtype_of(steps[0].inputs[0]) == np.float16
            if is_f16 and not _is_shared(around, steps):
                operands[position] = unwidened(steps, atom, nodes)
        return [*nodes, node.replace(inputs=tuple(operands))]

    is_needed = any(kinds.scales_to_f16(node) for node, _ in graph.walk())
    return graph.splice(replacement) if is_needed else graph


def _is_shared(graph: Graph, steps: list[Node]) -> bool:
    return any(len(graph.users[var]) > 1 for step in steps for var in step.outputs)


def share_casts(graph: Graph, context: Context) -> Graph:
    """Gives all that round a value one copy of it, in memory and in what is saved."""
    return _Copies(graph, context.narrow_nodes(graph), context.is_traced).shared()


class _Copies:
    def __init__(self, graph: Graph, narrow: Collection[Node], is_traced: bool) -> None:
        self._graph, self._narrow, self._is_traced = graph, narrow, is_traced
        self._nodes: list[Node] = []
        self._names: dict[Var, Atom] = {}
        self._copies: dict[tuple[Var, Any], Atom] = {}

    def shared(self) -> Graph:
        for node in self._graph.nodes:
            if node in self._narrow and kinds.is_narrowing(node) and self._is_plain(node):
                self._names[node.result] = self._read(node, node.inputs[0], dtype_of(node.result))
            else:
                self._add(map_bodies(node, self._shared_body))
        outputs = renamed(self._graph.outputs, self._names)
        return self._graph.replace(nodes=tuple(self._nodes), outputs=outputs).pruned()

    def _shared_body(self, body: Graph) -> Graph:
        return _Copies(body, self._narrow, self._is_traced).shared()

    @staticmethod
    def _is_plain(cast: Node) -> bool:
        is_16_bit = dtype_of(cast.result).itemsize == 2
        return is_16_bit and isinstance(cast.inputs[0], Var) and not cast.params["weak_type"]

    def _add(self, node: Node) -> None:
        self._nodes.append(node.replace(inputs=renamed(node.inputs, self._names)))

    def _read(self, reader: Node, var: Any, dtype: Any) -> Atom:
        """Returns `var` in `dtype`, for one of its readers."""
        if not self._find_copy(var, dtype):
            self._copies[var, dtype] = rounded = like(var, dtype)
            self._add(reader.cast(var, rounded))
        if len(self._graph.users[var]) == 1 or not self._is_traced:
            return self._copies[var, dtype]
        own = like(var, dtype)  # The cotangents of several readers are summed wide.
        self._add(reader.beside(WithGradientOf(), [self._copies[var, dtype], var], [own]))
        return own

    def _find_copy(self, var: Any, dtype: Any) -> bool:
        """Notes a copy that takes no new rounding, and says whether there is one."""
        moves: list[Node] = []
        while (var, dtype) not in self._copies:
            if not (node := self._graph.producer(var)):
                return False
            if kinds.is_widening(node) and dtype_of(node.inputs[0]) == dtype:
                self._copies[var, dtype] = renamed(node.inputs, self._names)[0]
            elif isinstance(node.op, FromResult) and dtype_of(node.outputs[-1]) == dtype:
                self._copies[var, dtype] = node.outputs[-1]
            elif node.name in kinds.MOVES and isinstance(var := node.inputs[0], Var):
                moves.append(node)
            else:
                return False
        for node in reversed(moves):
            moved = {(result, dtype): like(result, dtype) for result in node.outputs}
            operand = self._read(node, node.inputs[0], dtype)
            self._add(node.replace(inputs=(operand,), outputs=tuple(moved.values())))
            self._copies |= moved
        return True
