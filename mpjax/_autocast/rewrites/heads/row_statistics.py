"""Reading each row's maximum, sum of exponentials and label at one go.

A loss and its gradient each spell these out, which would take four passes over the logits.
"""

import collections
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from mpjax._autocast.rewrites.heads.region import Region
from mpjax._jaxpr.graph import Graph, Node, Op, Var, is_narrow, shape_of, size


def share_statistics(region: Region) -> Graph:
    graph, readers = region.graph, collections.defaultdict(list)
    for node in region.members:
        logits = _logits_read_by(graph, node)
        is_wide = logits and region.is_logits(logits) and not is_narrow(logits)
        if is_wide and len(shape_of(logits)) - 1 not in region.rows[logits].axes:
            readers[logits].append(node)
    replaced: dict[Node, list[Node]] = {}
    for logits, own in readers.items():
        if {"reduce_max", "reduce_sum"} <= {node.name for node in own}:
            replaced |= _sharing(graph, logits, own)
    nodes = tuple(new for node in graph.nodes for new in replaced.get(node, [node]))
    return graph.replace(nodes=nodes).pruned()


def _logits_read_by(graph: Graph, node: Node) -> Any:
    """The value of whose last axis `node` takes one of the statistics."""
    if node.name not in ("gather", "reduce_max", "reduce_sum"):
        return None
    rows = shape_of(node.inputs[0])[:-1]
    if node.name == "gather":
        _, dropped, indexed, batch, of_labels = node.params["dimension_numbers"]
        is_pick = dropped == indexed == (len(rows),) and batch == of_labels == (*range(len(rows)),)
        is_one = size(node.result) * shape_of(node.inputs[0])[-1] == size(node.inputs[0])
        return node.inputs[0] if is_pick and is_one else None
    if tuple(node.params["axes"]) != (len(rows),):
        return None
    if node.name == "reduce_max":
        return node.inputs[0]
    shifted = _shifted(graph, node)
    return shifted.inputs[0] if shifted and shape_of(shifted.inputs[1]) == (*rows, 1) else None


def _shifted(graph: Graph, total: Node) -> Any:
    exp = graph.producer(total.inputs[0], "exp")
    return exp and graph.producer(exp.inputs[0], "sub")


def _sharing(graph: Graph, logits: Var, readers: list[Node]) -> dict[Node, list[Node]]:
    """A label is shared if it is picked first, and so is there in time."""
    first, aval = readers[0], next(n.result.aval for n in readers if n.name == "reduce_max")
    peak, total = Var(aval), Var(aval)
    if first.name == "gather":
        is_clipped = first.params["mode"] is not lax.GatherScatterMode.FILL_OR_DROP
        op = RowStatistics(None if is_clipped else float(first.params["fill_value"]))
        shared = first.beside(op, first.inputs, [peak, total, first.result])
    else:
        shared = first.beside(RowStatistics(), [logits], [peak, total])
    replaced: dict[Node, list[Node]] = {first: [shared]}
    for node in readers:
        if node.name == "reduce_max":
            own = node.beside(lax.copy_p, [peak], node.outputs)
        elif node.name == "reduce_sum":
            shift = _shifted(graph, node).inputs[1]
            own = node.beside(ShiftedSum(), [peak, total, shift], node.outputs)
        else:
            continue
        replaced.setdefault(node, []).append(own)
    return replaced


@dataclasses.dataclass(frozen=True)
class RowStatistics(Op):
    """Along the last axis: the maximum, the sum of exponentials less it, and each label's logit.

    Takes the logits, and perhaps the indices of a gather that picks one from each row.

    Attributes:
        fill: What is picked by a label that is out of bounds. With none, it is clipped.
    """

    fill: float | None = None
    name = "row_statistics"

    def __call__(self, *operands: Any) -> list[jax.Array]:
        logits, *indices = operands
        for x in indices:
            _pick(logits, x)  # Only `checkify` reads this: it has the labels before the clip.
        labels = [x.reshape(logits.shape[:-1]).clip(0, logits.shape[-1] - 1) for x in indices]
        peak, total, *picked = lax.platform_dependent(
            logits, *labels, cuda=_at_once, rocm=_at_once, default=_in_turn
        )
        if picked and self.fill is not None:
            is_within = labels[0] == indices[0].reshape(peak.shape)
            picked = [jnp.where(is_within, picked[0], self.fill)]
        return [peak, total, *(x.reshape(indices[0].shape[:-1]) for x in picked)]


@dataclasses.dataclass(frozen=True)
class ShiftedSum(Op):
    """The sum of exponentials less any shift, from the maximum, the sum less it, and the shift."""

    name = "shifted_sum"

    def __call__(self, *operands: Any) -> list[jax.Array]:
        peak, total, shift = operands
        return [total * jnp.exp(peak - lax.squeeze(shift, [-1]))]


def _pick(logits: jax.Array, labels: jax.Array) -> jax.Array:
    labels = labels.reshape(*logits.shape[:-1], 1)
    return jnp.take_along_axis(logits, labels, -1, "clip", wrap_negative_indices=False)[..., 0]


def _finite(peak: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(peak), peak, 0)


def _in_turn(logits: jax.Array, *labels: jax.Array) -> list[jax.Array]:
    peak = logits.max(-1)
    total = jnp.exp(logits - _finite(peak)[..., None]).sum(-1)
    return [peak, total, *(_pick(logits, y) for y in labels)]


@jax.custom_jvp
def _at_once(logits: jax.Array, *labels: jax.Array) -> list[jax.Array]:
    """A GPU waits on memory, so a running maximum beats a second pass."""

    def join(left: Any, right: Any) -> Any:
        peak = jnp.maximum(left[0], right[0])
        terms = [total * jnp.exp(own - _finite(peak)) for own, total, *_ in (left, right)]
        return [peak, terms[0] + terms[1], *map(jnp.add, left[2:], right[2:])]

    last = logits.ndim - 1
    classes = lax.broadcasted_iota(jnp.int32, logits.shape, last)
    picked = [jnp.where(classes == y[..., None], logits, 0) for y in labels]
    start = [jnp.array(x, logits.dtype) for x in (-jnp.inf, 0, *[0] * len(labels))]
    return lax.reduce([logits, jnp.ones_like(logits), *picked], start, join, [last])


# JAX cannot differentiate a reduction of which one operand is constant.
_at_once.defjvp(lambda primals, tangents: jax.jvp(_in_turn, primals, tangents))
