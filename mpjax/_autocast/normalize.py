"""The first pass: opens plain calls, and gives reciprocals, powers and broadcasts one spelling."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jax import lax

from mpjax._autocast.context import Context, changes_no_bit
from mpjax._jaxpr import kinds
from mpjax._jaxpr.control import has_rule
from mpjax._jaxpr.graph import (
    Atom,
    Graph,
    Lifted,
    Node,
    Op,
    Var,
    is_float,
    is_inexact,
    map_nodes,
    shape_of,
)
from mpjax._jaxpr.inlining import inline, is_plain_call
from mpjax._jaxpr.matching import constant
from mpjax._jaxpr.record import Reason
from mpjax._jaxpr.replay import apply

_LOOPS = kinds.names("scan while cond")
_MATMULS_OF_LINALG = kinds.names("matmul multi_dot tensordot vecdot")


@dataclasses.dataclass(frozen=True)
class Finished(Op):
    """A node that an inner autocast wrote. The innermost policy wins, so no pass looks inside."""

    node: Node
    name = "finished"

    def __call__(self, *operands: Any) -> Sequence[Any]:
        return apply(self.node, list(operands))


def normalize(graph: Graph, context: Context) -> Graph:
    # A program with nothing to rewrite keeps its calls, and so compiles to the very same bits.
    opens_calls = not changes_no_bit(context.policy) or bool(context.rewritten_nodes(graph))
    graph = inline(graph, lambda node: _opened(node, opens_calls, context.is_traced)).splice(
        _closed
    )
    rewritten = context.rewritten_nodes(graph)
    return graph.splice(lambda node, graph: _respelt(node, graph) if node in rewritten else None)


def _opened(node: Node, opens_calls: bool, is_traced: bool) -> Graph | None:
    if opens_calls and _is_jaxs_softmax(node):
        return node.bodies[0].splice(_with_fixed_maximum)
    if is_plain_call(node):
        # One on integers, such as for random bits, has nothing to rewrite, and is lowered once.
        is_worthwhile = opens_calls and any(map(is_inexact, node.inputs))
        if opens_calls or _is_linear_algebra(node):
            is_worthwhile = is_worthwhile or kinds.holds(node, kinds.MATMULS)
        # Outside a call, an eager gradient of a loop compiles again each time.
        if not is_worthwhile or kinds.holds(node, _LOOPS):
            return None
    # Bound again, `optimize_remat` would swap in the original function when no residual is used.
    elif node.name != "remat_opt" and (is_traced or not (has_rule(node) or node.name == "remat2")):
        return None
    return (_kept_wide(node) if _is_linear_algebra(node) else node).bodies[0]


def _kept_wide(node: Node) -> Node:
    return map_nodes(node, lambda each: each.noting(wide_reason=Reason.LINEAR_ALGEBRA))


def _is_jaxs_softmax(node: Node) -> bool:
    """With `jax_softmax_custom_jvp`, JAX gives its softmax a rule, which is just the derivative."""
    return kinds.jax_rule(node) == "_softmax"


def _with_fixed_maximum(node: Node, _: Graph) -> list[Node] | None:
    if node.name != "reduce_max":
        return None
    peak = Var(node.result.aval)
    return [node.replace(outputs=(peak,)), node.beside(lax.stop_gradient_p, [peak], node.outputs)]


def _closed(node: Node, _: Graph) -> list[Node] | None:
    if node.record.written_under or isinstance(node.op, Lifted):
        return [node.replace(op=Finished(node), params={}, bodies=())]
    return [_kept_wide(node)] if _is_linear_algebra(node) else None


def _is_linear_algebra(node: Node) -> bool:
    """Whether `node` is a solver or a routine of JAX's `linalg` modules, other than a matmul."""
    file, name = kinds.jax_function(node)
    is_routine = file == "linalg.py" and name not in _MATMULS_OF_LINALG
    return is_routine or node.name == "custom_linear_solve"


def _respelt(node: Node, graph: Graph) -> list[Node] | None:
    if node.name == "reshape":
        return _as_broadcast(node, graph)
    base, exponent = _as_power(node, graph)
    if exponent is None or not is_float(node.result) or node.result.aval != base[0].aval:
        return None
    if exponent == 2:
        return [node.beside(lax.square_p, base, node.outputs)]
    if exponent == -1:
        return [node.beside(lax.integer_pow_p, base, node.outputs, y=-1)]
    if root := {0.5: lax.sqrt_p, -0.5: lax.rsqrt_p}.get(exponent):
        return [node.beside(root, base, node.outputs, accuracy=None)]
    return None


def _as_power(node: Node, graph: Graph) -> tuple[tuple[Atom, ...], float | None]:
    """The base, and the exponent if `node` is a fixed power of it."""
    match node.name:
        case "integer_pow":
            return node.inputs, node.params["y"]
        case "pow":
            return node.inputs[:1], constant(graph, node.inputs[1])
        case "mul" if node.inputs[0] is node.inputs[1]:
            return node.inputs[:1], 2
        case "div" if constant(graph, node.inputs[0]) == 1:
            return node.inputs[1:], -1
    return node.inputs, None


def _as_broadcast(node: Node, graph: Graph) -> list[Node] | None:
    """A reshape that puts a reduction's axes back, as `keepdims` does."""
    reduction, shape = graph.producer(node.inputs[0], *kinds.REDUCTIONS), shape_of(node.result)
    if reduction is None or node.params["dimensions"] or node.params["sharding"]:
        return None
    axes, whole = reduction.params["axes"], shape_of(reduction.inputs[0])
    if shape != tuple(1 if axis in axes else n for axis, n in enumerate(whole)):
        return None
    kept = tuple(axis for axis in range(len(whole)) if axis not in axes)
    params = {"shape": shape, "broadcast_dimensions": kept, "sharding": None}
    return [node.beside(lax.broadcast_in_dim_p, node.inputs, node.outputs, **params)]
