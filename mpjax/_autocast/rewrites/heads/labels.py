"""Picking each row's label from the logits, with a gradient that fuses.

The gradient of a gather is a scatter, for which a compiler writes all the logits' gradients in f32
and reads them again. As a comparison with the label, it is part of the kernel that rounds them.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mpjax._jaxpr import kinds
from mpjax._jaxpr.graph import Atom, Graph, Node, Var, is_float, shape_of, size, variables
from mpjax._jaxpr.inlining import free_variables, inline, is_plain_call
from mpjax._jaxpr.matching import constant, reached
from mpjax._jaxpr.replay import evaluate
from mpjax._jaxpr.tracing import trace_in_place_of
from mpjax._ops import thresholds


def fuse_labels(step: Graph) -> Graph:
    """Rewrites picks, their gradients and writes of labels to take one index for each row."""
    step = inline(step, _opened)
    makers = {var: node for node in step.nodes for var in node.outputs}

    def rewritten(node: Node) -> Graph | None:
        own = makers.get(node.result) if node.outputs else None  # With its operands as they were.
        if own is None or not _picks_one_from_each_row(step, own):
            return None
        if node.name == "gather" and shape_of(node.inputs[1])[-1] == 1:
            return None
        is_from_zeros = constant(step, own.inputs[0]) == 0
        fn = _gather if node.name == "gather" else functools.partial(_scatter, is_from_zeros)
        return trace_in_place_of(node, functools.partial(fn, node))

    return inline(step, rewritten).pruned()


def _opened(node: Node) -> Graph | None:
    is_pick = is_plain_call(node) and kinds.jax_function(node)[1] == "take_along_axis"
    return node.bodies[0] if is_pick else None


def _labels(node: Node, logits: jax.Array, indices: jax.Array) -> jax.Array:
    labels = lax.slice_in_dim(indices, indices.shape[-1] - 1, None, axis=-1)
    labels = labels.reshape(*logits.shape[:-1], 1)
    # A gather sees to its own bounds, which `checkify` checks. A comparison drops what is beyond.
    is_clipped = node.params["mode"] is lax.GatherScatterMode.CLIP and node.name != "gather"
    return labels.clip(0, logits.shape[-1] - 1) if is_clipped else labels


def _gather(node: Node, logits: jax.Array, indices: jax.Array) -> jax.Array:
    rows = tuple(range(logits.ndim - 1))
    picked = lax.gather(
        logits,
        _labels(node, logits, indices),
        lax.GatherDimensionNumbers((), (len(rows),), (len(rows),), rows, rows),
        (1,) * logits.ndim,
        mode=node.params["mode"],
        fill_value=node.params["fill_value"],
    )
    return picked.reshape(shape_of(node.result))


def _scatter(
    is_from_zeros: bool, node: Node, operand: jax.Array, indices: jax.Array, updates: jax.Array
) -> jax.Array:
    labels = _labels(node, operand, indices)
    is_label = lax.broadcasted_iota(labels.dtype, operand.shape, operand.ndim - 1) == labels
    updates = jnp.broadcast_to(updates.reshape(labels.shape), operand.shape)
    if node.name == "scatter":  # As in labels that are made one-hot by `at[...].set`.
        return lax.select(is_label, updates, operand)
    spread = lax.select(is_label, updates, jnp.zeros_like(updates))
    return spread if is_from_zeros else operand + spread


def _picks_one_from_each_row(graph: Graph, node: Node) -> bool:
    is_write = node.name == "scatter" and kinds.is_copy(node)
    if not (is_write or node.name in ("gather", "scatter-add")) or not is_float(node.result):
        return False
    logits, indices, *updates = node.inputs
    aval: Any = indices.aval
    if not thresholds.PICKED_LOGITS <= size(logits) < math.inf or aval.sharding.mesh.explicit_axes:
        return False
    *rows, classes = shape_of(logits)
    _, dropped, indexed, batch, of_indices = node.params["dimension_numbers"]
    is_one_each = size((*updates, node.result)[0]) * classes == size(logits)
    is_one_each &= math.prod(aval.shape[:-1]) == math.prod(rows) and len(rows) in dropped
    if not is_one_each or aval.dtype.itemsize < 4:
        return False
    if tuple(indexed) == (len(rows),):
        long = [axis for axis, length in enumerate(rows) if length != 1]
        return [a for a in batch if a in long] == long and sorted(of_indices) == [*of_indices]
    # As in `logits[jnp.arange(n), labels]`.
    columns = graph.producer(indices, "concatenate")
    if not (columns and tuple(indexed) == tuple(range(len(rows) + 1))):
        return False
    return len(columns.inputs) == len(indexed) and all(
        size(column) == math.prod(rows) and _is_fixed_at(graph, column, wanted)
        for column, wanted in zip(columns.inputs, np.indices(rows), strict=False)
    )


def _is_fixed_at(graph: Graph, atom: Atom, wanted: np.ndarray) -> bool:
    """Whether `atom` is computed from constants alone, and has these elements."""
    nodes = list(reached([graph.producer(atom)], lambda n: map(graph.producer, n.inputs)))
    if any(not kinds.is_cheap(node) or node.bodies or node.name == "pvary" for node in nodes):
        return False
    read = free_variables(nodes) if nodes else variables([atom])
    values = {var: graph.consts.get(var) for var in read}
    is_unknown = any(x is None or isinstance(x, jax.core.Tracer) for x in values.values())
    if is_unknown or not isinstance(atom, Var):
        return False
    with jax.ensure_compile_time_eval():
        found = evaluate(sorted(nodes, key=graph.positions.__getitem__), values)[atom]
    return np.array_equal(np.ravel(found), wanted.ravel())
