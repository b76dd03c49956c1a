"""Telling which constants an array is filled with, even while a `jit` traces it."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mpjax._jaxpr import flow, kinds
from mpjax._jaxpr.compat import traced_so_far
from mpjax._jaxpr.control import read
from mpjax._jaxpr.graph import Node, is_float, is_narrow

Fills = frozenset[float | None]
_UNKNOWN: Fills = frozenset({None})


def find_fills(arrays: Sequence[Any]) -> list[Fills]:
    """For each array, the constants that it may hold. None stands for any other contents.

    A tracer is known by the steps that made it, so `jnp.zeros` gives the same in and out of `jit`.
    """
    fills = list(map(_of_constant, arrays))
    for positions, jaxpr in traced_so_far(arrays):
        graph = read(jaxpr).pruned()
        graph = graph.replace(consts={v: x for v, x in graph.consts.items() if graph.users[v]})
        inputs = [_UNKNOWN] * len(graph.inputs)
        found = flow.forward(graph, inputs, frozenset(), _step, _of_constant)
        for position, atom in zip(positions, graph.outputs, strict=True):
            fills[position] = found[atom]
    return fills


def _of_constant(x: Any) -> Fills:
    if isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct | jax.Ref) or not np.size(x):
        return _UNKNOWN
    if not any(jnp.issubdtype(jax.typeof(x).dtype, kind) for kind in (jnp.floating, jnp.integer)):
        return _UNKNOWN
    with jax.core.eval_context():
        xp = jnp if isinstance(x, jax.Array) else np
        least, most = float(xp.min(x)), float(xp.max(x))
    return frozenset({least}) if least == most else _UNKNOWN


def _step(node: Node, fills: flow.Facts[Fills]) -> Fills:
    if node.name in kinds.MOVES | kinds.ANNOTATIONS | {"broadcast_in_dim", "concatenate", "stack"}:
        return fills.union(node.inputs)
    is_cast = node.name == "convert_element_type" and is_float(node.result)
    return fills[node.inputs[0]] if is_cast and not is_narrow(node.result) else _UNKNOWN
