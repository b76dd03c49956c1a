"""A norm: values, centred or not, over a root of the sum of their squares."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from mpjax._autocast.precision.facts import CANCELLING, Demand
from mpjax._autocast.precision.patterns.base import Pattern
from mpjax._jaxpr import kinds
from mpjax._jaxpr.graph import Atom, Graph, Node, Var, is_float, is_narrow, shape_of
from mpjax._jaxpr.matching import between, constant, operand_orders, source

# What may stand between the sums and the factor. None of it makes much of a small error.
_STEPS = frozenset({"max", "select_n", "sqrt", "rsqrt", "reduce_sum", "reshape", "squeeze"}).union(
    kinds.ADDITIONS, kinds.FACTORS - {"neg"}, kinds.POWERS, kinds.BROADCASTS, kinds.CASTS
)


@dataclasses.dataclass(frozen=True)
class Norm(Pattern):
    """Layer, RMS, group and batch norms alike.

    Attributes:
        shape: The operand's shape where it is summed.
        axes: The axes that are summed over.
        is_centred: Whether the operand's mean is taken too.
    """

    shape: tuple[Any, ...]
    axes: tuple[int, ...]
    is_centred: bool
    name = "norm"

    @classmethod
    def match(cls, graph: Graph, last: Node) -> Node | None:
        if last.name not in ("mul", "div") or not is_float(last.result) or is_narrow(last.result):
            return None
        for values, factor in operand_orders(last):
            if shape_of(values) == shape_of(last.result) and _has_root(graph, factor):
                for operand in _operands(graph, values):
                    if match := cls._match_on(graph, last, operand, values):
                        return match
        return None

    @classmethod
    def _match_on(cls, graph: Graph, last: Node, operand: Var, values: Atom) -> Node | None:
        nodes = between(graph, [operand], last.outputs)
        sums = [node for node in nodes if node.name == "reduce_sum"]
        layouts = {(shape_of(node.inputs[0]), tuple(node.params["axes"])) for node in sums}
        if len(layouts) != 1 or any(node.name not in _STEPS for node in nodes):
            return None
        # The operand itself may only be reshaped, shifted, squared and summed, until `last`.
        whole, moments = {operand: 1}, set()
        for node in nodes[:-1]:
            degree = next((whole[a] for a in node.inputs if isinstance(a, Var) and a in whole), 0)
            is_shift = node.name == "sub" and node.inputs[0] is operand
            if degree and node.name == "reduce_sum":
                moments.add(degree)
            elif degree and (node.name in ("reshape", "square") or is_shift):
                whole[node.result] = degree * (2 if node.name == "square" else 1)
            elif degree:
                return None
        others = [atom for atom in last.inputs if atom is not values]
        if moments - {1} != {2} or any(isinstance(a, Var) and a in whole for a in others):
            return None
        if 1 in moments and values is operand:
            return None  # It scales before it centres, and the two terms cancel later.
        shifts = [node for node in nodes if node.name == "sub" and node.inputs[0] is operand]
        for _, shift in (node.inputs for node in shifts):
            # A shift by anything but its own mean could cancel. Flax's RMSNorm subtracts zeros.
            if constant(graph, shift) != 0 and not (
                1 in moments and between(graph, [operand], [shift])
            ):
                return None
        return cls.collapse(operand, nodes, *layouts.pop(), 1 in moments)

    def demand(self, on_result: Demand) -> Demand:
        return super().demand(on_result) | (Demand.SUMMED if self.is_centred else Demand.NONE)

    def can_save_narrow(self, graph: Graph, node: Node, demand: Demand) -> bool:
        bares_rounding = Demand.LOGITS if self.is_centred else Demand.LOGITS | CANCELLING
        return Demand.MATMUL in demand and not demand & bares_rounding


def _operands(graph: Graph, values: Atom) -> Iterator[Var]:
    """What `values` may be the centred form of, and then they themselves."""
    centring = graph.producer(values, "sub")
    for atom in (*(centring.inputs[:1] if centring else ()), values):
        if isinstance(atom, Var) and shape_of(atom) == shape_of(values):
            yield atom


def _has_root(graph: Graph, factor: Atom, depth: int = 3) -> bool:
    """A quick look, so that few multiplications need the whole search."""
    node = graph.producer(source(graph, factor, ("broadcast_in_dim", "reshape", "integer_pow")))
    if node is None or node.name in ("sqrt", "rsqrt"):
        return node is not None
    is_open = depth > 0 and node.name in ("mul", "div", "add", "max")
    return is_open and any(_has_root(graph, atom, depth - 1) for atom in node.inputs)
