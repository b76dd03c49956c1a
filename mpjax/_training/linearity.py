"""Noticing a `custom_vjp` rule that a loss scale changes, such as one that clips its gradient."""

import warnings
from collections.abc import Sequence

from mpjax._jaxpr import compat, flow, kinds
from mpjax._jaxpr.graph import Graph, Node, is_inexact
from mpjax._jaxpr.matching import constant

_NONLINEAR = kinds.names(
    "acos acosh asin asinh atan atan2 atanh cbrt ceil clamp cos cosh erf erfc exp exp2 expm1 floor "
    "integer_pow log log1p logistic pow rem round rsqrt sign sin sinh sqrt square tan tanh"
)
_AGAINST_A_BOUND = kinds.names("max min ge gt le lt")  # A scale changes nothing at a bound of zero.


def warn_of_nonlinear_rules(graph: Graph) -> None:
    """`graph` is a loss with its gradient, and its one input is the loss scale."""
    is_scaled = flow.forward(graph, [True], False, _passes_on_the_scale)
    for node, around in graph.walk():
        is_solver = any(each.name == "custom_linear_solve" for each in around)
        scope = next((b for n in around[-1:] for b in n.bodies if node in b.positions), graph)
        if not is_solver and _is_nonlinear(scope, node, is_scaled.of(node.inputs)):
            warnings.warn(
                f"A custom_vjp rule applies `{node.name}` to its gradient, at "
                f"{compat.source_line(node.traceback)}. It is handed that gradient times the "
                "loss scale, so a threshold in it is that much too low. Clip in the optimizer "
                "instead, use a policy with no f16, or pass loss_scale=1 to mpjax.optimizer.",
                stacklevel=2,
            )
            return


def _passes_on_the_scale(node: Node, is_scaled: flow.Facts[bool]) -> bool:
    return is_scaled.union(node.inputs) and any(map(is_inexact, node.outputs))


def _is_nonlinear(graph: Graph, node: Node, is_scaled: Sequence[bool]) -> bool:
    if not any(is_scaled):
        return False
    if node.name in _AGAINST_A_BOUND:
        bounds = [atom for atom, yes in zip(node.inputs, is_scaled, strict=True) if not yes]
        return any(constant(graph, bound) != 0 for bound in bounds)
    if node.name in ("mul", *kinds.MATMULS):
        return all(is_scaled[:2])
    return node.name in _NONLINEAR or (node.name == "div" and is_scaled[1])
