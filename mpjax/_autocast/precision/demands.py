"""What is asked of each value of a program, by all that reads it up to the next matmul."""

from collections.abc import Callable, Sequence

import numpy as np
from jax.extend import core

from mpjax._autocast.context import Context
from mpjax._autocast.precision.facts import (
    CANCELLING,
    CHOOSING,
    DIRECT,
    RETURNED,
    Demand,
    Origin,
)
from mpjax._autocast.precision.patterns import Pattern
from mpjax._jaxpr import flow, kinds
from mpjax._jaxpr.graph import Atom, Graph, Node, is_float, is_inexact, is_narrow, shape_of

_COPYING = kinds.COPIES | {"reduce_window_max"}
_KEEPING_CANCELLATION = kinds.SUMS | kinds.EXTREMES | {"square"}
_FROM_LAYER = Origin.FEATURES | Origin.MATMUL
# A power or a `log1p` makes no more than a few times as much of a relative error.
_STEEP = kinds.STEEP - {"pow", "cbrt", "log1p"}
_LINEAR = kinds.LINEAR | kinds.SCATTERED_SUMS
_NEED_ABSOLUTE_PRECISION = (
    kinds.EXPONENTIALS | kinds.PERIODIC_OR_STEPPED | kinds.EXTREMES | {"cumlogsumexp"}
)
# A small relative error in the operands of these is one in their results.
_HARMLESS = kinds.ELEMENTWISE | kinds.REDUCTIONS | kinds.POOLS


def find_demands(
    graph: Graph,
    context: Context,
    origins: flow.Facts[Origin],
    of_matmul: Callable[[Node, Demand], Demand],
) -> flow.Facts[Demand]:
    """Returns each value's demand. `of_matmul` gives a matmul's operands' from its result's."""
    sampling = _sampling(graph)

    def step(node: Node, demands: flow.Facts[Demand]) -> Demand | list[Demand]:
        demand = demands.union(filter(is_inexact, node.outputs))
        if node.name in kinds.MATMULS:
            return of_matmul(node, demand)
        if isinstance(node.op, Pattern):
            return node.op.demand(demand)
        if node in sampling:
            return Demand.SAMPLED | Demand.LOGITS | Demand.COMPUTED
        common = _of_operands(node, demand)
        if node.name == "div":
            return [common, _shifted(common)]
        if node.name in ("add", "sub") and shape_of(node.result):  # `add_any` sums cotangents.
            a, b = node.inputs
            return [beside(a, b, common), beside(b, a, common)]
        # The largest cosine cancels as each one does, and so does the square of a mean.
        kept_by = Origin.UNIT | Origin.SUM if node.name == "square" else Origin.UNIT
        if node.name in _KEEPING_CANCELLATION and origins[node.inputs[0]] & kept_by:
            return common | demand & Demand.CANCELLED
        return common

    def beside(term: Atom, other: Atom, demand: Demand) -> Demand:
        """Returns the demand on one term of a sum, given the other. Their signs do not count."""
        own, others = origins[term], origins[other]
        is_offset = others == Origin.OFFSET or (not shape_of(other) and others == Origin.INPUT)
        is_of_cosine = Origin.UNIT in own and (is_offset or (not shape_of(other) and bool(others)))
        # A softmax is the same under any offset.
        if Origin.MOMENT in others or (is_of_cosine and Demand.ATTENTION not in demand):
            return demand | Demand.CANCELLED
        if is_offset:
            is_negative = isinstance(other, core.Literal) and np.real(other.val) < 0
            return _shifted(demand | Demand.SUBTRACTED if is_negative else demand)
        if context.is_weight(others) and 1 in shape_of(other):  # An offset only adds to a bias.
            return demand & ~Demand.SHIFTED
        # A layer's error is only a part of a residual stream, whatever reads that.
        is_stream = _FROM_LAYER in own & others and Origin.SCORES not in own
        return demand & ~(Demand.STEEP | Demand.UNKNOWN) if is_stream else demand

    return flow.backward(graph, context.demands, Demand.NONE, step)


def _shifted(demand: Demand) -> Demand:
    """Adds `SHIFTED`, unless the shifted value is a gate, or a feature for the next matmul."""
    is_feature = Demand.MATMUL in demand and Demand.LOGITS not in demand
    return demand if is_feature or Demand.SQUASHED in demand else demand | Demand.SHIFTED


def _sampling(graph: Graph) -> set[Node]:
    """Each `argmax` that steers no matmul, but for those of a loop's next round."""
    found = {node for node, _ in graph.walk() if node.name == "argmax"}
    if not found:
        return found

    def step(node: Node, steers: flow.Facts[bool]) -> bool:
        return node.name in (*kinds.MATMULS, "finished") or steers.union(node.outputs)

    steers = flow.backward(graph, [False] * len(graph.outputs), False, step, goes_round_loops=False)
    return {node for node in found if not steers[node.result]}


def written_demands(
    graph: Graph, outputs: Sequence[Demand], bears_rounding: Callable[[Node], bool]
) -> flow.Facts[Demand]:
    """Returns each value's demand, once the matmuls have their precisions and casts."""

    def step(node: Node, demands: flow.Facts[Demand]) -> Demand:
        if node.name in (*kinds.MATMULS, "attention"):
            return Demand.MATMUL if bears_rounding(node) else RETURNED
        if node.name == "amax":
            return Demand.NONE
        wide = [var for var in node.outputs if is_inexact(var) and not is_narrow(var)]
        rounding = Demand.MATMUL if any(map(is_narrow, node.outputs)) else Demand.NONE
        if rounding and not wide:
            return rounding
        demand = demands.union(wide) | rounding
        return (
            node.op.demand(demand) if isinstance(node.op, Pattern) else _of_operands(node, demand)
        )

    return flow.backward(graph, outputs, Demand.NONE, step)


def _of_operands(node: Node, demand: Demand) -> Demand:
    """Returns the demand on the operands of a step that is no matmul, from that on its results."""
    name, nonlinear = node.name, demand & ~DIRECT | Demand.COMPUTED
    if name in kinds.CHOICES:
        return nonlinear | Demand.LOGITS | (Demand.NEAREST if name == "argmin" else Demand.LARGEST)
    if name in kinds.CASTS:
        return demand if is_float(node.result) else nonlinear | Demand.LOGITS
    if name in _COPYING:
        return demand
    if name in kinds.EXPONENTIALS and Demand.MIXING in demand:
        return nonlinear | Demand.LOGITS | Demand.WEIGHTING
    if name in _NEED_ABSOLUTE_PRECISION:
        return nonlinear | Demand.LOGITS
    if name in kinds.SUMS:  # Errors of rounding average out in it, as in a running statistic.
        averaged = Demand.RESULT | Demand.CANCELLED | Demand.SHIFTED
        return demand & ~averaged | Demand.SUMMED | Demand.COMPUTED
    if name in _LINEAR:
        return demand | Demand.COMPUTED | (Demand.SUBTRACTED if name == "sub" else Demand.NONE)
    if name == "select_n" or (name in kinds.FACTORS and _by_scalar(node)):
        return demand | Demand.SCALED
    if name == "mul":
        return demand & ~CANCELLING | Demand.SCALED
    if name == "div" or name in kinds.KINKS:
        return demand & ~CANCELLING | Demand.COMPUTED
    if name in _STEEP:
        return nonlinear | Demand.STEEP
    if name in kinds.SQUASHING:
        return nonlinear | Demand.SQUASHED
    if name in kinds.POWERS and Demand.SUMMED in demand:  # A norm ranks no single feature.
        return nonlinear & ~CHOOSING
    if name in _HARMLESS:
        return nonlinear
    if not node.outputs:  # Printing changes no value.
        return Demand.NONE
    return nonlinear | RETURNED | (Demand.NONE if kinds.is_known(node) else Demand.UNKNOWN)


def _by_scalar(node: Node) -> bool:
    first, second = (not shape_of(atom) for atom in node.inputs)
    return second or (first and node.name == "mul")
