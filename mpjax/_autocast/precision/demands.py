"""What is asked of each value of a program, by all that reads it up to the next matmul."""

from collections.abc import Callable

from mpjax._autocast.context import Context
from mpjax._autocast.precision.facts import CANCELLING, CHOOSING, RETURNED, Demand, Origin
from mpjax._autocast.precision.patterns import Pattern
from mpjax._jaxpr import flow, kinds
from mpjax._jaxpr.graph import Graph, Node, is_float, is_inexact, is_narrow, shape_of

_CHOICES = {
    **dict.fromkeys(kinds.names("argmax top_k approx_top_k sort"), Demand.LARGEST),
    "argmin": Demand.NEAREST,
}
_NEED_ABSOLUTE_PRECISION = kinds.names(
    "exp exp2 sin cos tan sinh cosh floor ceil round rem reduce_max reduce_min cumlogsumexp"
)
_FACTORIZATIONS = kinds.names("cholesky lu qr geqrf eig eigh svd schur triangular_solve")
_SUMS = kinds.names("reduce_sum psum psum_invariant reduce_scatter")
_LINEAR = kinds.LINEAR | kinds.names("scatter-add")
# A small relative error in the operands of these is one in their results.
_HARMLESS = kinds.ELEMENTWISE | kinds.REDUCTIONS | kinds.names("reduce_window_min")


def find_demands(
    graph: Graph,
    context: Context,
    origins: flow.Facts[Origin],
    of_matmul: Callable[[Node, Demand], Demand],
) -> flow.Facts[Demand]:
    """`of_matmul` gives the demand on a matmul's operands from that on its result."""
    sampling = _sampling(graph)

    def step(node: Node, demands: flow.Facts[Demand]) -> Demand:
        demand = demands.union(filter(is_inexact, node.outputs))
        if node.name in kinds.MATMULS:
            return of_matmul(node, demand)
        if isinstance(node.op, Pattern):
            return node.op.demand(demand)
        if node in sampling:
            return Demand.SAMPLED | Demand.LOGITS | Demand.COMPUTED
        is_sum = node.name in ("add", "sub") and shape_of(node.result)
        if is_sum and Origin.SUM_OF_SQUARES in origins.union(node.inputs):
            demand |= Demand.DISTANCE
        return _of_operands(node, demand)

    return flow.backward(graph, context.demands, Demand.NONE, step)


def _sampling(graph: Graph) -> set[Node]:
    """Each `argmax` that steers no matmul, but for those of a loop's next round."""
    found = {node for node, _ in graph.walk() if node.name == "argmax"}
    if not found:
        return found

    def step(node: Node, steers: flow.Facts[bool]) -> bool:
        return node.name in (*kinds.MATMULS, "finished") or steers.union(node.outputs)

    steers = flow.backward(graph, [False] * len(graph.outputs), False, step, goes_round_loops=False)
    return {node for node in found if not steers[node.result]}


def demands_within(body: Graph) -> flow.Facts[Demand]:
    """What a body asks of its values, once its roundings are written out, but for its results."""

    def step(node: Node, demands: flow.Facts[Demand]) -> Demand:
        if node.name in (*kinds.MATMULS, "attention"):
            return Demand.MATMUL if kinds.scales_to_f16(node) else RETURNED  # It is still wide.
        wide = [var for var in node.outputs if is_inexact(var) and not is_narrow(var)]
        rounding = Demand.MATMUL if any(map(is_narrow, node.outputs)) else Demand.NONE
        if rounding and not wide:
            return rounding
        demand = demands.union(wide) | rounding
        return (
            node.op.demand(demand) if isinstance(node.op, Pattern) else _of_operands(node, demand)
        )

    return flow.backward(body, [Demand.NONE] * len(body.outputs), Demand.NONE, step)


def _of_operands(node: Node, demand: Demand) -> Demand:
    name, nonlinear = node.name, demand & ~CANCELLING | Demand.COMPUTED
    if name in _CHOICES:
        return nonlinear | _CHOICES[name] | Demand.LOGITS
    if name == "convert_element_type":
        return demand if is_float(node.result) else nonlinear | Demand.LOGITS
    if name in kinds.COPIES or name == "reduce_window_max":
        return demand
    if name in ("exp", "exp2") and Demand.MIXING in demand:
        return nonlinear | Demand.LOGITS | Demand.WEIGHTING
    if name in _NEED_ABSOLUTE_PRECISION:
        return nonlinear | Demand.LOGITS
    if name in _SUMS:  # Errors of rounding average out in it, as in a running statistic.
        averaged = Demand.RESULT | Demand.DISTANCE | Demand.ANGLE | CHOOSING
        return demand & ~averaged | Demand.SUMMED | Demand.COMPUTED
    if name == "acos":
        return nonlinear | Demand.ANGLE | Demand.LOGITS
    if name == "sub":
        demand |= Demand.NONE if shape_of(node.inputs[0]) else Demand.ANGLE
        return demand | Demand.SUBTRACTED | Demand.COMPUTED
    if name in _LINEAR:
        return demand | Demand.COMPUTED
    if name == "select_n" or (name in ("mul", "div") and _by_scalar(node)):
        return demand | Demand.SCALED
    if name == "mul":
        return demand & ~CANCELLING | Demand.SCALED
    if name in ("max", "min"):  # A cosine is clipped before its angle is taken.
        return nonlinear | demand & Demand.ANGLE
    if name in _FACTORIZATIONS:
        return nonlinear | RETURNED | Demand.FACTORIZED
    if name in _HARMLESS:
        return nonlinear
    return nonlinear | RETURNED if node.outputs else Demand.NONE  # Printing changes no value.


def _by_scalar(node: Node) -> bool:
    first, second = (not shape_of(atom) for atom in node.inputs)
    return second or (first and node.name == "mul")
