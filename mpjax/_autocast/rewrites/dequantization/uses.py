"""What a model uses each of its parameters for, which decides whether it may be frozen."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax

from mpjax._autocast.context import Context
from mpjax._autocast.normalize import normalize
from mpjax._autocast.precision.assignment import matmul_roles
from mpjax._autocast.precision.facts import RETURNED, Origin
from mpjax._autocast.precision.patterns import recognize
from mpjax._jaxpr import flow, kinds
from mpjax._jaxpr.graph import Node
from mpjax._jaxpr.record import Role
from mpjax._jaxpr.tracing import is_traced, trace
from mpjax._policy import get_policy

Key = TypeVar("Key")


def find_weight_roles(
    model: Callable[..., Any], parameters: Mapping[Key, Any], *inputs: Any
) -> dict[Key, set[Role]]:
    """For each parameter, the roles of the matmuls of `model(parameters, *inputs)` that it weighs.

    A layer that follows no other parameter is no network's head.
    """
    keys = [key for key, value in parameters.items() for _ in jax.tree.leaves(value)]
    structure: Any
    leaves, structure = jax.tree.flatten((list(parameters.values()), inputs))

    def on_arrays(*arrays: Any) -> Any:
        remaining = iter(arrays)
        values, inputs = structure.unflatten(next(remaining) if is_traced(x) else x for x in leaves)
        return model(dict(zip(parameters, values, strict=True)), *inputs)

    graph, _ = trace(on_arrays, list(filter(is_traced, leaves)))
    seeds = [frozenset(keys[i : i + 1]) for i, leaf in enumerate(leaves) if is_traced(leaf)]
    context = Context(
        get_policy("bf16/f32"),
        origins=tuple(Origin.PARAMETER if own else Origin.INPUT for own in seeds),
        demands=(RETURNED,) * len(graph.outputs),
        passes=lambda graph, _: graph,
        knows_parameters=True,
    )
    graph = recognize(normalize(graph, context), context)

    def step(node: Node, sources: flow.Facts[frozenset]) -> frozenset:
        is_layer = node.name in kinds.MATMULS or node.name == "finished"
        return frozenset([None]) if is_layer else sources.union(node.inputs)

    sources = flow.forward(graph, seeds, frozenset(), step)
    found: dict[Key, set[Role]] = {key: set() for key in parameters}
    for node, (role, weight) in matmul_roles(graph, context).items():
        if weight is not None:
            is_first = role is Role.HEAD and not sources[node.inputs[1 - weight]]
            for key in sources[node.inputs[weight]] - {None}:
                found[key].add(Role.LAYER if is_first else role)
    return found
