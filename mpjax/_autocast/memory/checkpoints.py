"""Saving the wide input of a checkpointed layer in 16 bits, or in 8.

The forward pass reads the input itself. Only the recomputation starts from the copy.
"""

import jax.numpy as jnp

from mpjax._autocast.context import Context
from mpjax._autocast.memory.copying import (
    Saved,
    plain_copy,
    saves_int8,
    suits_int8,
)
from mpjax._autocast.memory.tolerance import tolerates_copy
from mpjax._autocast.precision.demands import demands_within
from mpjax._autocast.precision.facts import Demand, may_be_rounded
from mpjax._autocast.precision.origins import find_activations
from mpjax._autocast.precision.patterns import Norm
from mpjax._jaxpr import kinds
from mpjax._jaxpr.graph import Graph, Node, Var, is_float, is_narrow, renamed, shape_of, size
from mpjax._ops import thresholds
from mpjax._ops.copies import INT8, Copy
from mpjax._ops.remat import ForRecomputation
from mpjax._policy import PrecisionPolicy


def with_narrow_checkpoints(graph: Graph, context: Context) -> Graph:
    if not any(node.name == "remat2" for node, _ in graph.walk()):
        return graph
    is_activation = find_activations(graph, context.origins, context.knows_parameters)
    narrow = context.narrow_nodes(graph)
    made: dict[tuple[Var, Copy], Saved] = {}

    def narrowed(node: Node, _: Graph) -> list[Node] | None:
        if node.name != "remat2":
            return None
        (body,) = node.bodies
        policy = next(
            (narrow[n] for n, _ in body.walk() if n in narrow and n.name == "matmul"), None
        )
        demands = demands_within(body)
        if policy is None:
            return None
        nodes: list[Node] = []
        for atom, var in zip(node.inputs, body.inputs, strict=True):
            is_served = may_be_rounded(demands[var])
            if not (is_served and isinstance(atom, Var) and is_activation[atom]):
                continue
            if atom in graph.inputs or not (copy := _copy_for(body, var, demands[var], policy)):
                continue
            is_int8 = copy.dtype == INT8
            if not tolerates_copy(body, var, is_centred=copy.is_centred, is_int8=is_int8):
                continue
            if (atom, copy) not in made:
                made[atom, copy] = Saved.of(atom, copy, node)
                nodes.append(made[atom, copy].node)
            node = _recomputing_from(made[atom, copy], var, node)
        return [*nodes, node]

    return graph.splice(narrowed)


def _copy_for(body: Graph, var: Var, demand: Demand, policy: PrecisionPolicy) -> Copy | None:
    if not is_float(var) or size(var) < thresholds.RECOMPUTED_ELEMENTS:
        return None
    norms = (user.op for user in body.users[var] if user and user.inputs[0] is var)
    norm = next((op for op in norms if isinstance(op, Norm)), None)
    is_int8 = saves_int8(policy) and suits_int8(var, norm.shape if norm else shape_of(var))
    if is_narrow(var):
        return plain_copy(var) if is_int8 else None
    dtype, is_centred = INT8 if is_int8 else policy.compute_dtype, Demand.SUMMED in demand
    if norm:
        return Copy(norm.shape, norm.axes, norm.is_centred, dtype)
    # Its row's mean and scale must not come from values that the layer drops, such as markers.
    users = list(filter(None, body.users[var]))
    is_read_whole = any(kinds.is_narrowing(n) or kinds.scales_to_f16(n) for n in users) or (
        dtype == jnp.float16 and not is_centred and all(map(_drops_nothing, users))
    )
    if not is_read_whole and (is_centred or dtype != jnp.bfloat16):
        return None
    return Copy(shape_of(var), (len(shape_of(var)) - 1,), is_centred, dtype)


def _drops_nothing(node: Node) -> bool:
    is_activation = len(node.inputs) == 1 and shape_of(node.inputs[0]) == shape_of(node.outputs[0])
    return is_activation or node.name == "add"


def _recomputing_from(saved: Saved, var: Var, node: Node) -> Node:
    (body,) = node.bodies
    parts = [Var(part.aval) for part in saved.node.outputs]
    given, restored = Var(var.aval), Var(var.aval)
    inside = node.unnamed()
    reading = (
        inside.beside(saved.restore, parts, [restored]),
        inside.beside(ForRecomputation(), [given, restored], [var]),
    )
    inputs = (*renamed(body.inputs, {var: given}), *parts)
    params = dict(node.params)
    if isinstance(params["prevent_cse"], tuple):
        params["prevent_cse"] += (params["prevent_cse"][body.inputs.index(var)],) * len(parts)
    return node.replace(
        inputs=(*node.inputs, *saved.node.outputs),
        params=params,
        bodies=(body.replace(inputs=inputs, nodes=(*reading, *body.nodes)),),
    )
