"""Running a wide layer a chunk of tokens at a time, so that its hidden values never exist whole."""

import dataclasses
import functools
import math
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from mpjax._autocast.memory.planner.survey import Survey, elements
from mpjax._jaxpr import compat, kinds
from mpjax._jaxpr.axes import same_axes
from mpjax._jaxpr.graph import (
    Graph,
    Node,
    Op,
    Var,
    dtype_of,
    is_float,
    renamed,
    shape_of,
    size,
    variables,
)
from mpjax._jaxpr.inlining import free_variables
from mpjax._jaxpr.matching import source
from mpjax._jaxpr.record import BLANK
from mpjax._ops import thresholds
from mpjax._ops.identities import with_gradient_of

_ELEMENTWISE = kinds.names("relu kept_narrow")
_STEPS = (
    kinds.ELEMENTWISE
    | _ELEMENTWISE
    | kinds.names(
        "broadcast_in_dim reshape split slice squeeze sharding_constraint round_cotangent "
        "with_gradient_of"
    )
)
_SIZES = {"broadcast_in_dim": "shape", "reshape": "new_sizes", "slice": "limit_indices"}
_MOST_CHUNKS = 16


@dataclasses.dataclass(frozen=True)
class _InChunks(Op):
    """Runs its body, under a checkpoint, on `count` parts of each operand that has an axis.

    Attributes:
        shards: Each chunk takes as many tokens from each of so many blocks, which devices may hold.
        dtypes: For each operand with no axis, the dtype in which the body takes it, and that to
            which it is rounded before the loop. Its gradient is summed wide.
    """

    count: int
    shards: int
    axes: tuple[int | None, ...]
    dtypes: tuple[Any, ...]
    result_axis: int
    name = "chunks"

    def __call__(self, body: Any, *operands: Any) -> Sequence[Any]:  # type: ignore[override]
        parts, wholes = {}, {}
        arrays = _with_joint_gradients(list(map(jnp.asarray, operands)))
        for i, (x, axis) in enumerate(zip(arrays, self.axes, strict=True)):
            if axis is not None:
                parts[i] = self._cut(x, axis)
            elif self.dtypes[i]:
                wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
                wholes[i] = lax.stop_gradient(x).astype(self.dtypes[i][1]), wide

        def one(parts: dict[int, Any]) -> jax.Array:
            for i, (rounded, wide) in wholes.items():
                parts[i] = with_gradient_of(rounded.astype(self.dtypes[i][0]), wide)
            return body(*(parts.get(i, x) for i, x in enumerate(operands)))[0]

        return [self._joined(lax.map(compat.checkpoint(one, prevent_cse=False), parts))]

    def _cut(self, x: jax.Array, axis: int) -> jax.Array:
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        x = jnp.moveaxis(x.reshape(*before, self.shards, self.count, -1, *after), axis + 1, 0)
        return x.reshape(self.count, *before, -1, *after)

    def _joined(self, y: jax.Array) -> jax.Array:
        axis = self.result_axis
        before, after = y.shape[1 : axis + 1], y.shape[axis + 2 :]
        y = jnp.moveaxis(y.reshape(self.count, *before, self.shards, -1, *after), 0, axis + 1)
        return y.reshape(*before, -1, *after)


@jax.custom_jvp
def _with_joint_gradients(arrays: list[jax.Array]) -> list[jax.Array]:
    """Makes a GPU round the weights' gradients before it goes on, and so free their wide sums."""
    return arrays


@functools.partial(_with_joint_gradients.defjvp, symbolic_zeros=True)
def _behind_one_barrier(primals: Any, tangents: Any) -> Any:
    moving = {i: t for i, t in enumerate(tangents[0]) if not isinstance(t, SymbolicZero)}
    held = lax.optimization_barrier({i: t for i, t in moving.items() if t.dtype == jnp.bfloat16})
    return primals[0], [held.get(i, t) for i, t in enumerate(tangents[0])]


def with_chunks(body: Graph, saved: Collection[Var], survey: Survey) -> Graph:
    """Returns a segment's `body`, with each wide layer in chunks if none of its values is saved."""
    for last in [node for node in body.nodes if _is_layer(node, survey)]:
        if last in body.positions and (found := _wide_layer(body, last, survey)):
            nodes, axes, tokens = found
            is_saved = any(var in saved for node in nodes[:-1] for var in node.outputs)
            if not is_saved and (counts := _counts(last, axes[last.result], tokens)):
                new, dropped = _in_chunks(_on_one_copy(body, nodes), axes, *counts), set(nodes[:-1])
                kept = (new if node is last else node for node in body.nodes if node not in dropped)
                body = body.replace(nodes=tuple(kept))
    return body


def _is_layer(node: Node, survey: Survey) -> bool:
    """A quantized one is not cut: a chunk could get another scale, and so other values."""
    if (
        node.name not in kinds.MATMULS
        or survey.weight_of(node) is None
        or survey.is_left_alone(node)
    ):
        return False
    spec = kinds.matmul_spec(node)
    return kinds.as_jaxs_own(node)[0] == "dot_general" and not (spec and spec.precision.is_scaled)


def _places(node: Node, axis: int) -> list[int | None] | None:
    """Returns where each operand of `node` has this axis of its result."""
    if node.name in _ELEMENTWISE:
        return [axis]
    factors = node.replace(inputs=node.inputs[:2]) if node.name in kinds.MATMULS else node
    found = same_axes(factors, len(factors.inputs))
    if found is None or any(each[axis] is None for each in found[len(factors.inputs) :]):
        return None
    places = [each[axis] for each in found[: len(factors.inputs)]]
    return places + [None] * (len(node.inputs) - len(places))


def _wide_layer(
    body: Graph, last: Node, survey: Survey
) -> tuple[list[Node], dict[Var, Any], int] | None:
    """Returns the steps from the layers that widen the tokens to `last`, their axes and tokens."""
    weight = int(survey.weight_of(last) is last.inputs[1])
    places = [(_places(last, axis), axis) for axis in range(len(shape_of(last.result)))]
    tokens = [axis for found, axis in places if found and found[weight] is None]
    if not tokens or not 0 < size(last.result) < math.inf:
        return None
    axes: dict[Var, Any] = {last.result: max(tokens, key=shape_of(last.result).__getitem__)}
    hidden = {last.result}
    nodes: list[Node] = []
    for node in reversed(body.nodes[: body.positions[last] + 1]):
        made = hidden.intersection(node.outputs)
        if not (made and survey.is_differentiated.union(node.outputs)):
            continue  # A mask is cut as it is.
        is_first = node is not last and node.name in kinds.MATMULS
        is_known = _is_layer(node, survey) if node.name in kinds.MATMULS else node.name in _STEPS
        is_private = all(user in nodes for user in body.readers(node)) or node is last
        if not (is_known and is_private and (found := _places(node, axis := axes[made.pop()]))):
            return None
        if all(place is None for place in found) and node.name != "broadcast_in_dim":
            return None
        axes |= dict.fromkeys(node.outputs, axis)
        for atom, place in zip(node.inputs, found, strict=True):
            if isinstance(atom, Var) and axes.setdefault(atom, place) != place:
                return None
            if isinstance(atom, Var) and place is not None and not is_first:
                hidden.add(atom)
        nodes.insert(0, node)
    is_wide = elements(last.inputs[1 - weight]) >= 2 * elements(last.result)
    has_first = any(node.name in kinds.MATMULS for node in nodes[:-1])
    count = math.prod(shape_of(last.result)[axis] for axis in tokens)
    return (nodes, axes, count) if is_wide and has_first else None


def _counts(last: Node, axis: int, tokens: int) -> tuple[int, int] | None:
    """Returns the numbers of chunks and shards, if a device has enough tokens to gain."""
    aval: Any = last.result.aval
    mesh, fewest = aval.sharding.mesh, thresholds.LAYER_CHUNK
    devices = 1 if mesh.empty or mesh.manual_axes else mesh.size
    # A `jit`'s own shardings show in no type.
    shards = math.gcd(jax.device_count() if mesh.empty else devices, aval.shape[axis])
    own = tokens // devices
    if own < fewest.for_each_output * aval.size // tokens or aval.sharding.spec[axis] is not None:
        return None
    counts = range(min(own // fewest.tokens, _MOST_CHUNKS), 1, -1)
    return next(((n, shards) for n in counts if aval.shape[axis] % (n * shards) == 0), None)


def _on_one_copy(body: Graph, nodes: list[Node]) -> list[Node]:
    """Makes the halves of a gated unit read one operand, so that one cotangent leaves the loop."""
    first: dict[Any, Var] = {}
    names = {
        var: first.setdefault(source(body, var, ["with_gradient_of"]), var)
        for var in free_variables(nodes)
    }
    return [node.replace(inputs=renamed(node.inputs, names)) for node in nodes]


def _in_chunks(nodes: list[Node], axes: dict[Var, Any], count: int, shards: int) -> Node:
    last, inputs = nodes[-1], free_variables(nodes)
    dtypes = [
        _dtypes(var, nodes) if axes[var] is None and is_float(var) else None for var in inputs
    ]

    def part(var: Var) -> Var:
        aval: Any = var.aval
        shape = tuple(n // count if axis == axes[var] else n for axis, n in enumerate(aval.shape))
        own = dtypes[inputs.index(var)] if var in inputs else None
        return Var(aval.update(shape=shape, dtype=own[0] if own else aval.dtype))

    names = {var: part(var) for var in (*inputs, *(v for node in nodes for v in node.outputs))}

    def on_a_part(node: Node) -> Node:
        params = dict(node.params)
        if name := _SIZES.get(node.name):
            axis = axes[node.inputs[0] if node.name == "slice" else node.result]  # type: ignore[index]
            params[name] = tuple(n // count if i == axis else n for i, n in enumerate(params[name]))
        inputs, outputs = (renamed(each, names) for each in (node.inputs, node.outputs))
        return node.replace(inputs=inputs, outputs=outputs, params=params)

    body = Graph(renamed(inputs, names), tuple(map(on_a_part, nodes)), (names[last.result],))
    op = _InChunks(
        count, shards, tuple(axes[var] for var in inputs), tuple(dtypes), axes[last.result]
    )
    return last.beside(op, inputs, last.outputs).replace(record=BLANK, bodies=(body,))


def _dtypes(var: Var, nodes: list[Node]) -> tuple[Any, Any]:
    """A matmul takes its weight wide, so that the gradient is added in its own kernel."""
    specs = [kinds.matmul_spec(node) for node in nodes if var in variables(node.inputs)]
    if all(spec and spec.operand_dtype == jnp.bfloat16 for spec in specs):
        return jnp.promote_types(dtype_of(var), jnp.float32), jnp.dtype(jnp.bfloat16)
    return dtype_of(var), dtype_of(var)
