"""Which f32 layers may run as 16-bit matmuls, and which of their weights are exact in 16 bits.

The policy does not show that a weight is exact, since a caller may pass wider ones, or change them
on the way. Only the program does: `value_and_grad` widens them outside the model, so its whole step
is searched again.
"""

from typing import Any

import numpy as np

from mpjax._autocast.context import saved_dtype
from mpjax._autocast.precision.facts import Origin
from mpjax._autocast.precision.matmul_rules import Site
from mpjax._formats import Precision
from mpjax._jaxpr import flow, kinds
from mpjax._jaxpr.graph import Graph, Node, dtype_of, is_float, is_narrow
from mpjax._ops.matmul import Matmul, Splitting

Dtypes = frozenset[Any]
_KEEP_VALUES = kinds.CASTS | kinds.names("neg select_n")
_GIVE_THE_FIRST = kinds.names("with_gradient_of wait")


def splitting_of(site: Site) -> Splitting | None:
    """Returns how `site` may be split, if it is an f32 layer whose weight is stored in 16 bits."""
    policy, weight = site.policy, site.weight
    is_stored_narrow = policy.store_precision in (Precision.FP16, Precision.BF16)
    if policy.compute_precision is not Precision.FP32 or not is_stored_narrow:
        return None
    if weight is None or not site.may_be_split:
        return None
    # A first layer reads data as it was given, and no copy.
    reads_a_copy = saved_dtype(policy).itemsize < 4 and Origin.MATMUL in site.origins[1 - weight]
    return Splitting(policy.store_precision, weight, reads_a_copy)


def mark_exact_weights(graph: Graph) -> Graph:
    """Notes on each such layer which operand only copies values of its 16-bit dtype."""
    layers = [node for node, _ in graph.walk() if _is_unmarked(node)]
    if not layers:
        return graph
    seeds = [frozenset([dtype_of(var)]) for var in graph.inputs]
    sources = flow.forward(graph, seeds, frozenset(), _sources, _of_constant)
    ops: dict[Node, Matmul] = {}
    for node in layers:
        spec = node.op.spec
        dtype, first = spec.splitting.precision.jax_dtype, int(spec.splitting.weight == 1)
        for place in (first, 1 - first):
            if sources[node.inputs[place]] == {dtype} and place != spec.gradient_operand:
                ops.setdefault(node, Matmul(spec.with_exact(place), node.op.adds_check))
    return _with_ops(graph, ops)


def _is_unmarked(node: Node) -> bool:
    spec = kinds.matmul_spec(node)
    return spec is not None and spec.splitting is not None and spec.exact is None


def _sources(node: Node, sources: flow.Facts[Dtypes]) -> list[Dtypes]:
    """Returns, for each result, the dtypes of the arrays whose values it holds."""
    copied = list(filter(is_float, node.inputs[: 1 if node.name in _GIVE_THE_FIRST else None]))
    return [
        sources.union(copied)
        if _only_copies(node) and copied and not is_narrow(var)
        else frozenset([dtype_of(var)])
        for var in node.outputs
    ]


def _only_copies(node: Node) -> bool:
    if node.name == "reduce_precision":  # A checkpoint puts one on what it saves.
        return bool(node.params["mantissa_bits"] >= 23 and node.params["exponent_bits"] >= 8)
    if node.name == "gather":
        return _is_trivial(node.params["fill_value"] or 0)
    return kinds.is_copy(node) or node.name in _KEEP_VALUES or node.name in _GIVE_THE_FIRST


def _of_constant(value: Any) -> Dtypes:
    return frozenset() if _is_trivial(value) else frozenset([getattr(value, "dtype", float)])


def _is_trivial(value: Any) -> bool:
    """Whether it is a scalar zero or NaN, as a fill is, which every dtype holds."""
    is_at_hand = isinstance(value, float | int | np.generic | np.ndarray)
    return is_at_hand and not np.ndim(value) and bool(value == 0 or value != value)


def _with_ops(graph: Graph, ops: dict[Node, Matmul]) -> Graph:
    """Returns `graph` itself if it holds none of these nodes, so that it is not traced again."""

    def changed(node: Node) -> Node:
        bodies = tuple(_with_ops(body, ops) for body in node.bodies)
        if node in ops:
            return node.replace(op=ops[node])
        return node if bodies == node.bodies else node.replace(bodies=bodies)

    nodes = tuple(map(changed, graph.nodes))
    return graph if nodes == graph.nodes else graph.replace(nodes=nodes, origin=None)
