"""Picking each row's label from the logits, with a derivative that fuses.

The gradient of a gather is a scatter, for which a compiler writes all the logits' gradients in f32
and reads them again. As a comparison with the label, it is part of the kernel that rounds them.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from mpjax._jaxpr import kinds
from mpjax._jaxpr.graph import Graph, Node, is_float, shape_of, size
from mpjax._jaxpr.inlining import inline, is_plain_call
from mpjax._jaxpr.replay import bind, replay
from mpjax._ops.matmul import matmul_p

FEWEST_LOGITS = 2**16


def replay_with_fused_labels(loss: Graph) -> list[Any]:
    """The outputs of `loss`. One with no narrow matmul runs just as it was written."""
    if not any(node.op is matmul_p for node, _ in loss.walk()):
        return replay(loss, [], bind)
    return replay(inline(loss, _opened), [], _apply)


def _opened(node: Node) -> Graph | None:
    is_pick = is_plain_call(node) and kinds.jax_function(node)[1] == "take_along_axis"
    return node.bodies[0] if is_pick else None


def _apply(node: Node, operands: list[Any]) -> Sequence[Any]:
    if not _picks_one_from_each_row(node):
        return bind(node, operands)

    @jax.custom_jvp
    def pick(logits: jax.Array, labels: jax.Array) -> jax.Array:
        return bind(node, [logits, labels])[0]

    @pick.defjvp
    def jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
        (logits, labels), result = primals, pick(*primals)
        labels = labels.reshape(*logits.shape[:-1], 1)
        if node.params["mode"] is lax.GatherScatterMode.CLIP:
            labels = labels.clip(0, logits.shape[-1] - 1)
        return result, _picked(tangents[0], labels).reshape(result.shape)

    return [pick(*operands)]


@functools.partial(jax.checkpoint, prevent_cse=False)  # Or the comparison would be saved.
def _picked(tangent: jax.Array, labels: jax.Array) -> jax.Array:
    is_label = lax.broadcasted_iota(labels.dtype, tangent.shape, tangent.ndim - 1) == labels
    return jnp.where(is_label, tangent, 0).sum(-1)


def _picks_one_from_each_row(node: Node) -> bool:
    if node.name != "gather" or not is_float(node.result) or size(node.inputs[0]) < FEWEST_LOGITS:
        return False
    logits, labels = node.inputs
    *rows, classes = shape_of(logits)
    numbers, long = node.params["dimension_numbers"], [a for a, n in enumerate(rows) if n != 1]
    aval: Any = labels.aval
    return (
        isinstance(size(logits), int)
        and not (aval.sharding.mesh.explicit_axes or aval.sharding.mesh.manual_axes)
        and aval.dtype.itemsize >= 4
        and numbers.start_index_map == (len(rows),)
        and node.params["slice_sizes"][-1] == 1
        and [axis for axis in numbers.operand_batching_dims if axis in long] == long
        and sorted(numbers.start_indices_batching_dims) == [*numbers.start_indices_batching_dims]
        and size(labels) * classes == size(logits) == size(node.result) * classes
    )
