"""A softmax, JAX's or written out."""

import dataclasses

import jax

from mpjax._autocast.facts import Demand, Origin
from mpjax._autocast.patterns.base import FromResult
from mpjax._jaxpr import kinds
from mpjax._jaxpr.graph import Atom, Graph, Node, Var, shape_of
from mpjax._jaxpr.matching import between, is_constant_along, operand_orders, spread_reduction


@dataclasses.dataclass(frozen=True)
class Softmax(FromResult):
    axes: tuple[int, ...]
    name = "softmax"

    @classmethod
    def match(cls, graph: Graph, last: Node) -> Node | None:
        """Matches `e / e.sum(axes)` where `e = exp(x)`, or `exp(x - c)` with one `c` for a row."""
        if last.name == "custom_jvp_call":
            return cls._match_jaxs(last)
        if last.name not in ("div", "mul"):
            return None
        numerator, denominator = _as_quotient(graph, last)
        exp = graph.producer(numerator, "exp")
        total = exp and spread_reduction(graph, denominator, "reduce_sum")
        if not (exp and total and total.inputs[0] is numerator):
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

    @classmethod
    def _match_jaxs(cls, call: Node) -> Node | None:
        """With `jax_softmax_custom_jvp`, JAX gives its softmax a rule, which is the derivative."""
        if kinds.jax_function(call)[1] != "_softmax" or len(call.inputs) != 1:
            return None
        (body,), (operand,) = call.bodies, call.inputs
        inner = cls.match(body, body.nodes[-1])
        if inner is None or inner.inputs[0] is not body.inputs[0] or not isinstance(operand, Var):
            return None
        return cls.collapse(operand, [call], inner.op.axes)

    def origin(self, of_operands: Origin) -> Origin:
        return of_operands | Origin.ATTENTION if Origin.SCORES in of_operands else of_operands

    def demand(self, on_result: Demand) -> Demand:
        attention = Demand.ATTENTION if Demand.MIXING in on_result else Demand.NONE
        return super().demand(on_result) | Demand.LOGITS | attention

    def can_save_narrow(self, graph: Graph, node: Node, demand: Demand) -> bool:
        """Anything else, such as a logarithm, may need the weights that f16 rounds to zero."""
        return Demand.MATMUL in demand and Demand.COMPUTED not in demand

    def derivative(self, result: jax.Array, tangent: jax.Array) -> jax.Array:
        weights = result.astype(tangent.dtype)
        # Rounded weights do not sum to one, and for a peaked row that error exceeds the
        # derivative. Centring a second time leaves only its square.
        for _ in range(2):
            weighted = weights * tangent
            # tangent - sum(weighted), spelt so that its transpose holds `x - sum(x)`. XLA's GPU
            # compiler makes one kernel of that shape, and two of the plain one.
            tangent = (tangent - weighted) + (weighted - weighted.sum(self.axes, keepdims=True))
        return weights * tangent


def _as_quotient(graph: Graph, node: Node) -> tuple[Atom, Atom]:
    if node.name == "div":
        return node.inputs[0], node.inputs[1]
    for factor, other in operand_orders(node):
        reciprocal = graph.producer(other, "integer_pow")
        if reciprocal and reciprocal.params["y"] == -1:
            return factor, reciprocal.inputs[0]
    return node.result, node.result
