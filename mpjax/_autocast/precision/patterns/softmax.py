"""A softmax, JAX's or written out."""

import dataclasses
import math

import jax

from mpjax._autocast.precision.facts import VECTORS, Demand, Origin
from mpjax._autocast.precision.patterns.base import Pattern
from mpjax._jaxpr import kinds
from mpjax._jaxpr.graph import Atom, Graph, Node, Var, is_narrow, shape_of
from mpjax._jaxpr.matching import (
    between,
    constant,
    is_constant_along,
    operand_orders,
    source,
    spread_reduction,
)
from mpjax._ops.attention.blocks import softmax_derivative
from mpjax._ops.recomputed import FromResult


@dataclasses.dataclass(frozen=True)
class Softmax(Pattern, FromResult):
    """A softmax over `axes`.

    Attributes:
        sink: One more logit in each row's denominator: an operand's position, or a float.
    """

    axes: tuple[int, ...]
    sink: int | float | None = None
    name = "softmax"

    @classmethod
    def match(cls, graph: Graph, last: Node) -> Node | None:
        """Matches `e / e.sum(axes)` where `e = exp(x)`, or `exp(x - c)` with one `c` for a row.

        The sum may leave out what is -inf in `x`, or have `exp(sink - c)` added to it.
        """
        if last.name not in ("div", "mul"):
            return None
        numerator, denominator = _as_quotient(graph, last)
        exp = graph.producer(numerator, "exp")
        if not exp or not isinstance(logits := exp.inputs[0], Var):
            return None
        casts = ("convert_element_type",) if is_narrow(numerator) else ()  # JAX sums 16 bits wide.
        add = graph.producer(denominator, "add")
        for term, rest in operand_orders(add) if add else [(denominator, None)]:
            total = spread_reduction(graph, source(graph, term, casts), "reduce_sum")
            if total is None or shape_of(last.result) != shape_of(logits):
                continue
            axes = tuple(total.params["axes"])
            operand, shift = _unshifted(graph, logits, axes)
            if not _is_sum_of(graph, source(graph, total.inputs[0], casts), numerator, operand):
                continue
            if rest is None:
                # Code that takes off the maximum may then call JAX's. Any other term stays a
                # step of its own, since a large one absorbs its row.
                while _is_maximum(graph, *(earlier := _unshifted(graph, operand, axes)), axes):
                    operand = earlier[0]
                return cls.collapse(operand, between(graph, [operand], last.outputs), axes)
            if is_constant_along(graph, rest, axes):
                return cls._with_sink(graph, last, operand, axes, _sink(graph, rest, shift))
        return None

    @classmethod
    def _with_sink(
        cls, graph: Graph, last: Node, operand: Var, axes: tuple[int, ...], sink: Var | float | None
    ) -> Node | None:
        if not isinstance(sink, Var):
            nodes = between(graph, [operand], last.outputs)
            return None if sink is None else cls.collapse(operand, nodes, axes, sink)
        if between(graph, [operand], [sink]) or between(graph, [sink], [operand]):
            return None
        node = cls.collapse(operand, between(graph, [operand, sink], last.outputs), axes)
        return node.replace(op=dataclasses.replace(node.op, sink=node.inputs.index(sink)))

    def origin(self, of_operands: Origin) -> Origin:
        attention = Origin.ATTENTION if Origin.MATMUL in of_operands else Origin.CONSTANT
        return of_operands & ~VECTORS | Origin.EXPONENTIAL | attention

    def demand(self, on_result: Demand) -> Demand:
        attention = Demand.ATTENTION if Demand.MIXING in on_result else Demand.NONE
        return super().demand(on_result) | Demand.LOGITS | Demand.SQUASHED | attention

    def can_save_narrow(self, graph: Graph, node: Node, demand: Demand) -> bool:
        """Anything else, such as a logarithm, may need the weights that f16 rounds to zero."""
        return self.sink is None and Demand.MATMUL in demand and Demand.COMPUTED not in demand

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


def _unshifted(graph: Graph, logits: Var, axes: tuple[int, ...]) -> tuple[Var, Atom | None]:
    """`x` and `c` if `logits` are `x - c` with one `c` for a row. Else `logits` and None."""
    if shift := graph.producer(logits, "sub"):
        x, c = shift.inputs
        is_shift = shape_of(x) == shape_of(logits) and is_constant_along(graph, c, axes)
        if is_shift and isinstance(x, Var) and all(map(kinds.is_cheap, between(graph, [x], [c]))):
            return x, c
    return logits, None


def _is_maximum(graph: Graph, logits: Var, shift: Atom | None, axes: tuple[int, ...]) -> bool:
    """Whether `shift` is the maximum of `logits` over `axes`."""
    if shift is None:
        return False
    peak = source(graph, shift, ("broadcast_in_dim", "stop_gradient"))
    if (start := graph.producer(peak, "max")) and constant(graph, start.inputs[0]) == -math.inf:
        peak = start.inputs[1]
    node = graph.producer(peak, "reduce_max")
    return node is not None and node.inputs[0] is logits and tuple(node.params["axes"]) == axes


def _is_sum_of(graph: Graph, terms: Atom, numerator: Atom, logits: Var) -> bool:
    """Whether `terms` are `numerator`, but for zeros put where `logits` are set to -inf."""
    if terms is numerator:
        return True
    cleared, struck = (graph.producer(atom, "select_n") for atom in (terms, logits))
    if not (cleared and struck and cleared.inputs[2:] == (numerator,) and len(struck.inputs) == 3):
        return False
    fills = [constant(graph, node.inputs[1]) for node in (cleared, struck)]
    return fills == [0, -math.inf] and _is_same(graph, cleared.inputs[0], struck.inputs[0])


def _is_same(graph: Graph, first: Atom, second: Atom) -> bool:
    """Whether they are one value, or equal broadcasts of one."""
    ours, theirs = (graph.producer(atom, "broadcast_in_dim") for atom in (first, second))
    if first is second or not (ours and theirs):
        return first is second
    is_alike = all(
        ours.params[key] == theirs.params[key] for key in ("shape", "broadcast_dimensions")
    )
    return is_alike and _is_same(graph, ours.inputs[0], theirs.inputs[0])


def _sink(graph: Graph, term: Atom, shift: Atom | None) -> Var | float | None:
    """The logit that `term` is the exponential of, once `shift` is taken off it."""
    exp = graph.producer(term, "exp")
    if exp is None:
        number = constant(graph, term) if shift is None else None
        return math.log(number) if number is not None and number > 0 else None
    logit = exp.inputs[0]
    if shift is not None:
        node = graph.producer(logit, "sub", "neg")
        if node is None or not _is_same(graph, node.inputs[-1], shift):
            return None
        if node.name == "neg":
            return 0.0
        logit = node.inputs[0]
    return logit if isinstance(logit, Var) else constant(graph, logit)
