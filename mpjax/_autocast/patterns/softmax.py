"""A softmax, JAX's or written out."""

import dataclasses

import jax

from mpjax._autocast.facts import Demand, Origin
from mpjax._autocast.patterns.base import FromResult
from mpjax._jaxpr import kinds
from mpjax._jaxpr.graph import Atom, Graph, Node, Var, is_narrow, shape_of
from mpjax._jaxpr.matching import (
    between,
    is_constant_along,
    operand_orders,
    source,
    spread_reduction,
)
from mpjax._ops.softmax import softmax_derivative


@dataclasses.dataclass(frozen=True)
class Softmax(FromResult):
    axes: tuple[int, ...]
    name = "softmax"

    @classmethod
    def match(cls, graph: Graph, last: Node) -> Node | None:
        """Matches `e / e.sum(axes)` where `e = exp(x)`, or `exp(x - c)` with one `c` for a row."""
        if last.name not in ("div", "mul"):
            return None
        numerator, denominator = _as_quotient(graph, last)
        exp = graph.producer(numerator, "exp")
        casts = ("convert_element_type",) if is_narrow(numerator) else ()  # JAX sums 16 bits wide.
        total = exp and spread_reduction(graph, source(graph, denominator, casts), "reduce_sum")
        if not (exp and total and source(graph, total.inputs[0], casts) is numerator):
            return None
        axes, (operand,) = tuple(total.params["axes"]), exp.inputs
        if not isinstance(operand, Var) or shape_of(last.result) != shape_of(operand):
            return None
        if shift := graph.producer(operand, "sub"):
            x, c = shift.inputs
            is_shift = shape_of(x) == shape_of(operand) and is_constant_along(graph, c, axes)
            if (
                is_shift
                and isinstance(x, Var)
                and all(map(kinds.is_cheap, between(graph, [x], [c])))
            ):
                operand = x
        return cls.collapse(operand, between(graph, [operand], last.outputs), axes)

    def origin(self, of_operands: Origin) -> Origin:
        return of_operands | Origin.ATTENTION if Origin.SCORES in of_operands else of_operands

    def demand(self, on_result: Demand) -> Demand:
        attention = Demand.ATTENTION if Demand.MIXING in on_result else Demand.NONE
        return super().demand(on_result) | Demand.LOGITS | attention

    def can_save_narrow(self, graph: Graph, node: Node, demand: Demand) -> bool:
        """Anything else, such as a logarithm, may need the weights that f16 rounds to zero."""
        return Demand.MATMUL in demand and Demand.COMPUTED not in demand

    def derivative(self, result: jax.Array, tangent: jax.Array) -> jax.Array:
        return softmax_derivative(result, tangent, self.axes)


def _as_quotient(graph: Graph, node: Node) -> tuple[Atom, Atom]:
    if node.name == "div":
        return node.inputs[0], node.inputs[1]
    for factor, other in operand_orders(node):
        reciprocal = graph.producer(other, "integer_pow")
        if reciprocal and reciprocal.params["y"] == -1:
            return factor, reciprocal.inputs[0]
    return node.result, node.result
