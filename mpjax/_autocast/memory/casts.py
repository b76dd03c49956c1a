"""A pass that rounds each value once, and reuses a 16-bit copy where there is one.

It changes no value. All that read a value then share one copy, in memory and in what is saved.
"""

from collections.abc import Collection
from typing import Any

from mpjax._autocast.context import Context
from mpjax._autocast.precision.patterns import FromResult
from mpjax._jaxpr import kinds
from mpjax._jaxpr.graph import Atom, Graph, Node, Var, dtype_of, like, map_bodies, renamed
from mpjax._ops.identities import WithGradientOf


def share_casts(graph: Graph, context: Context) -> Graph:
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
        """`var` in `dtype`, for one of its readers."""
        copy = self._copy(var, dtype)
        if copy is None:
            copy = self._copies[var, dtype] = like(var, dtype)
            self._add(reader.cast(var, copy))
        if len(self._graph.users[var]) == 1 or not self._is_traced:
            return copy
        own = like(var, dtype)  # The cotangents of several readers are summed wide.
        self._add(reader.beside(WithGradientOf(), [copy, var], [own]))
        return own

    def _copy(self, var: Var, dtype: Any) -> Atom | None:
        """A copy that takes no new rounding, if there is one."""
        node = self._graph.producer(var)
        if (var, dtype) in self._copies or node is None:
            return self._copies.get((var, dtype))
        if kinds.is_widening(node) and dtype_of(node.inputs[0]) == dtype:
            return renamed(node.inputs, self._names)[0]
        if isinstance(node.op, FromResult) and dtype_of(node.outputs[-1]) == dtype:
            return node.outputs[-1]
        if node.name not in kinds.MOVES or not isinstance(source := node.inputs[0], Var):
            return None
        if self._copy(source, dtype) is None:
            return None
        moved = tuple(like(result, dtype) for result in node.outputs)
        self._add(node.replace(inputs=(self._read(node, source, dtype),), outputs=moved))
        self._copies.update(
            ((old, dtype), new) for old, new in zip(node.outputs, moved, strict=True)
        )
        return self._copies[var, dtype]
