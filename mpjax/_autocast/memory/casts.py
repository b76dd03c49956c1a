"""Passes that move casts, so that each value is rounded once and is held in 16 bits for longer.

They change no forward value.
"""

import functools
from collections.abc import Collection
from typing import Any

import numpy as np

from mpjax._autocast.context import Context
from mpjax._jaxpr import flow, kinds
from mpjax._jaxpr.compat import scan_layout
from mpjax._jaxpr.control import CONTROL
from mpjax._jaxpr.graph import (
    Atom,
    Graph,
    Node,
    Var,
    dtype_of,
    is_narrow,
    like,
    map_bodies,
    renamed,
    shape_of,
    size,
)
from mpjax._jaxpr.matching import operand_orders, source
from mpjax._jaxpr.retype import retypable, retype, unwidened, widening_steps
from mpjax._ops.identities import WithGradientOf
from mpjax._ops.recomputed import FromResult
from mpjax._ops.xla_workarounds import RoundCotangent

_PASS_COTANGENTS_ON = kinds.MOVES | {"add"}
_UNROUNDED = frozenset(["unrounded"])  # In place of a dtype.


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


def widen_outside(graph: Graph) -> Graph:
    """Moves the cast that widens a result of a call, or a stack of a scan, out of its body."""
    dtypes = {
        result: dtype_of(steps[0].inputs[0])
        for node, _ in retypable(graph)
        if node.name not in ("while", "cond", "shard_map")
        for atom, result in _uncarried(node)
        if (steps := widening_steps(node.bodies[0], atom))
    }
    return widen_outside(retype(graph, dtypes)) if dtypes else graph  # Out of the next level.


def narrow_inside(graph: Graph) -> Graph:
    """Rounds what a scan stacks inside it, where all that read the stack round it anyway."""
    roundings, dtypes = functools.cache(_find_roundings), {}
    for node, around in retypable(graph):
        for _, stack in _uncarried(node) if node.name == "scan" else ():
            if len(found := roundings(around)[stack]) == 1 and found != _UNROUNDED:
                (dtypes[stack],) = found
    return retype(graph, dtypes)


def _uncarried(node: Node) -> list[tuple[Atom, Var]]:
    """Pairs the outputs of a node's one body with its results, but for a scan's carry."""
    first = scan_layout(node.params, node.inputs)[1] if node.name == "scan" else 0
    return list(zip(node.bodies[0].outputs, node.outputs, strict=True))[first:]


def _find_roundings(graph: Graph) -> flow.Facts[frozenset]:
    """Finds the dtypes to which the readers of each value round it."""

    def step(node: Node, roundings: flow.Facts[frozenset]) -> frozenset:
        if node.name in kinds.MOVES:
            return roundings.union(node.outputs)
        return frozenset([dtype_of(node.result)]) if kinds.is_narrowing(node) else _UNROUNDED

    outputs = [_UNROUNDED] * len(graph.outputs)
    return flow.backward(graph, outputs, frozenset(), step, enters_bodies=False)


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


def round_bias_gradients(graph: Graph) -> Graph:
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
            elif isinstance(node.op, FromResult):  # Its derivative reads this copy too.
                self._copies[var, dtype] = rounded = like(var, dtype)
                self._add(node.cast(var, rounded))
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
