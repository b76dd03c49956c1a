"""Matmuls whose operands were widened from the compute dtype, and so lose nothing in it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from mpjax._jaxpr import kinds
from mpjax._jaxpr.graph import Atom, Graph, Node, Var, dtype_of, shape_of
from mpjax._jaxpr.matching import operand_orders

_MOVES = kinds.RESHAPES | kinds.BROADCASTS | {"slice", "sharding_constraint"}


class Widened(NamedTuple):
    """How an operand is made from the result of a widening cast.

    Attributes:
        moves: In order.
        factors: The multiplications and divisions among them, each with its scalar.
    """

    cast: Node
    moves: tuple[Node, ...] = ()
    factors: tuple[tuple[Node, Atom], ...] = ()


def widened_from(graph: Graph, atom: Atom, dtype: Any) -> Widened | None:
    """Returns how `atom` is made from a value of `dtype`, if it only moves and scales that."""
    moves: list[Node] = []
    factors: list[tuple[Node, Atom]] = []
    while (node := graph.producer(atom)) and not kinds.is_widening(node):
        orders = operand_orders(node) if node.name in ("mul", "div") else ()
        if scaled := next((pair for pair in orders if not shape_of(pair[1])), None):
            atom = scaled[0]
            factors.insert(0, (node, scaled[1]))
        elif node.name in _MOVES:
            atom = node.inputs[0]
            moves.insert(0, node)
        else:
            return None
    is_exact = node is not None and dtype_of(node.inputs[0]) == dtype
    return Widened(node, tuple(moves), tuple(factors)) if node and is_exact else None


def with_factors_last(
    matmul: Node, operands: Sequence[Widened]
) -> tuple[list[Node], Node, list[Node]]:
    """`matmul` on its operands without their factors, and the nodes to put before and after it.

    A scaled operand would have to be rounded again.
    """
    inputs, before = list(matmul.inputs), []
    for position, (cast, moves, factors) in enumerate(operands):
        inputs[position] = cast.result if factors else inputs[position]
        for move in moves if factors else ():
            before.append(
                move.replace(inputs=(inputs[position],), outputs=(Var(move.result.aval),))
            )
            inputs[position] = before[-1].result
    after: list[Node] = []
    result = matmul.result
    for node, scalar in (factor for operand in operands for factor in operand.factors):
        unscaled = Var(result.aval)
        after.insert(0, node.replace(inputs=(unscaled, scalar), outputs=(result,)))
        result = unscaled
    return before, matmul.replace(inputs=tuple(inputs), outputs=(result,)), after
