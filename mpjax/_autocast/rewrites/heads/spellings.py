"""Equal spellings of a head and its labels, in which rows can be followed."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from mpjax._jaxpr import kinds
from mpjax._jaxpr.compat import varying_axes
from mpjax._jaxpr.graph import Graph, Node, Var, dtype_of, is_float, is_narrow, shape_of, size
from mpjax._jaxpr.inlining import free_variables, inline
from mpjax._jaxpr.matching import reached
from mpjax._jaxpr.replay import bind, evaluate
from mpjax._jaxpr.tracing import trace, trace_in_place_of
from mpjax._ops import thresholds
from mpjax._ops.matmul.spec import in_f32, spec_of


def convolutions_as_dots(graph: Graph) -> Graph:
    """Writes each large head that is a 1x1 convolution as a dot, and its two gradients too."""

    def as_dot(node: Node) -> Graph | None:
        return trace_in_place_of(node, functools.partial(_dot, node)) if _is_dot(node) else None

    return inline(graph, as_dot) if any(_is_dot(node) for node, _ in graph.walk()) else graph


def _is_dot(node: Node) -> bool:
    """Whether it is a large head's convolution, whose window on each axis is one or all of it."""
    name, params = kinds.as_jaxs_own(node)
    if name != "conv_general_dilated" or not node.record.is_head or len(node.inputs) != 2:
        return False
    atoms: list[Any] = [*node.inputs, node.result]
    if max(map(size, atoms)) < thresholds.CHUNKED_LOGITS:
        return False
    lhs, rhs, result = (
        [shape_of(atom)[axis] for axis in spec]
        for atom, spec in zip(atoms, params["dimension_numbers"], strict=True)
    )
    if not all(isinstance(length, int) for length in (*lhs, *rhs)):
        return False
    steps = (*params["window_strides"], *params["lhs_dilation"], *params["rhs_dilation"])
    is_plain = {*steps, params["feature_group_count"], params["batch_group_count"]} == {1}
    return (
        is_plain
        and max(lhs[1], *result[:2]) >= thresholds.CHUNKED_CLASSES
        and not any(map(any, params["padding"]))
        and all(window in (1, length) for length, window in zip(lhs[2:], rhs[2:], strict=True))
    )


def _dot(node: Node, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    params = kinds.as_jaxs_own(node)[1]
    left, right, out = params["dimension_numbers"]
    spatial = range(2, lhs.ndim)
    kept = [i for i in spatial if lhs.shape[left[i]] != rhs.shape[right[i]]]
    summed = [i for i in range(1, lhs.ndim) if i not in kept]
    rhs = lax.squeeze(rhs, [right[i] for i in kept])
    remaining = sorted(right[i] for i in (0, *summed))
    pairs = [left[i] for i in summed], [remaining.index(right[i]) for i in summed]
    places = [*(out[i] for i in sorted((0, *kept), key=left.__getitem__)), out[1]]
    aval: Any = node.result.aval
    sharding = aval.sharding.update(spec=jax.P(*(aval.sharding.spec[i] for i in places)))
    dot = functools.partial(
        lax.dot_general,
        dimension_numbers=(pairs, ((), ())),
        out_sharding=sharding if sharding.mesh.explicit_axes else None,
    )
    if spec := kinds.matmul_spec(node):
        plain, _ = trace(dot, in_f32([jax.typeof(lhs), jax.typeof(rhs)]))
        own = spec_of(plain.nodes[-1], spec.precision, spec.out_dtype)
        spec = dataclasses.replace(spec, base=own.base, base_params=own.base_params)
        (result,) = bind(node, [lhs, rhs], spec=spec)
    else:
        result = dot(lhs, rhs, precision=params["precision"], preferred_element_type=aval.dtype)
    order = sorted(range(len(places)), key=places.__getitem__)
    return result.transpose(order).reshape(shape_of(node.result))


def by_rows(node: Node, graph: Graph) -> list[Node] | None:
    """For `Graph.splice`: a step that spans tokens and classes, as steps that keep them apart."""
    if node.name in kinds.REDUCTIONS:
        return _split_sum(node)
    if node.name == "dot_general":
        return _split_dot(node)
    if node.name == "iota":
        return _split_iota(node)
    return _rows_of_table(node, graph) if node.name == "gather" else None


def _unsharded(aval: Any, shape: tuple[int, ...]) -> Var:
    return Var(aval.update(shape=shape, sharding=aval.sharding.update(spec=jax.P())))


def _has_typed_axes(aval: Any) -> bool:
    return bool(aval.sharding.mesh.explicit_axes or varying_axes(aval))


def _split_sum(node: Node) -> list[Node] | None:
    """A reduction over tokens and classes at once becomes one over each."""
    if 2 * size(node.inputs[0]) < thresholds.CHUNKED_LOGITS:
        return None
    (operand,), axes = node.inputs, tuple(node.params["axes"])
    *leading, _ = shape_of(operand)
    aval: Any = operand.aval
    if len(axes) < 2 or len(leading) not in axes or aval.sharding.mesh.explicit_axes:
        return None
    partial = _unsharded(aval, tuple(leading))
    rest = tuple(axis for axis in axes if axis != len(leading))
    return [
        node.replace(outputs=(partial,), params={**node.params, "axes": (len(leading),)}),
        node.replace(inputs=(partial,), params={**node.params, "axes": rest}),
    ]


def _split_dot(node: Node) -> list[Node] | None:
    """A dot with labels that sums over tokens too becomes one for each token, and a sum."""
    (left, right), batch = node.params["dimension_numbers"]
    lhs, rhs = map(shape_of, node.inputs)
    aval: Any = node.result.aval
    has_free_axes = len(lhs) + len(rhs) > 2 * (len(left) + len(batch[0]))
    if has_free_axes or len(left) < 2 or 2 * size(node.inputs[0]) < thresholds.CHUNKED_LOGITS:
        return None
    if is_narrow(node.result) or aval.sharding.mesh.explicit_axes:
        return None
    *others, last = sorted(zip(left, right, strict=True))
    batch = tuple((*own, *(pair[side] for pair in others)) for side, own in enumerate(batch))
    partial = _unsharded(aval, tuple(lhs[axis] for axis in batch[0]))
    params = {**node.params, "dimension_numbers": ((last[:1], last[1:]), batch)}
    total = node.beside(lax.reduce_sum_p, [partial], node.outputs)
    axes = tuple(range(aval.ndim, len(batch[0])))
    summed = trace_in_place_of(total, functools.partial(lax.reduce_sum, axes=axes)).nodes[-1]
    return [node.replace(outputs=(partial,), params=params), total.replace(params=summed.params)]


def _split_iota(node: Node) -> list[Node] | None:
    """Numbers that may count tokens, as those of `jnp.eye` do, become a vector's broadcast."""
    shape, axis = shape_of(node.result), node.params["dimension"]
    is_large = len(shape) > 1 and 2 * size(node.result) >= thresholds.CHUNKED_LOGITS
    if not is_large or node.inputs or (axis == len(shape) - 1 and shape[-1] != shape[-2]):
        return None
    vector = _unsharded(node.result.aval, (shape[axis],))
    own = {**node.params, "shape": (shape[axis],), "dimension": 0, "sharding": None}
    spread = {"shape": shape, "broadcast_dimensions": (axis,), "sharding": node.params["sharding"]}
    return [
        node.replace(outputs=(vector,), params=own),
        node.beside(lax.broadcast_in_dim_p, [vector], node.outputs, **spread),
    ]


def _rows_of_table(node: Node, graph: Graph) -> list[Node] | None:
    """Computes only the rows that are looked up in a table of indices, as in `jnp.eye(n)[y]`."""
    table, indices = node.inputs
    shape, aval = shape_of(table), node.result.aval
    is_large = 2 * size(node.result) >= thresholds.CHUNKED_LOGITS and is_float(node.result)
    if not is_large or len(shape) != 2 or _has_typed_axes(aval):
        return None
    windows, dropped, indexed, *batch = node.params["dimension_numbers"]
    is_of_rows = (dropped, indexed, node.params["slice_sizes"]) == ((0,), (0,), (1, shape[1]))
    if not is_of_rows or any(batch):
        return None

    def makers(step: Node) -> list[Node | None]:
        return list(map(graph.producer, step.inputs)) if _is_by_element(step, shape) else []

    steps = sorted(reached([graph.producer(table)], makers), key=graph.positions.__getitem__)
    if not steps or not all(_is_by_element(step, shape) for step in steps) or free_variables(steps):
        return None
    lookup = node.replace(inputs=(indices,))
    body = trace_in_place_of(lookup, functools.partial(_look_up, node, steps, windows[0]))
    call = Graph((), (lookup,), node.outputs)
    opened = inline(call, lambda each: body if each is lookup else None)
    return [*opened.nodes, node.beside(lax.copy_p, opened.outputs, node.outputs)]


def _is_by_element(node: Node, shape: tuple[int, ...]) -> bool:
    """Whether it is a step on scalars, or one that makes each element of a table by itself."""
    if node.name == "broadcast_in_dim":
        return shape_of(node.result) == shape and not shape_of(node.inputs[0])
    is_known = node.name == "iota" or node.name in kinds.ELEMENTWISE
    return is_known and {*map(shape_of, (*node.inputs, node.result))} <= {(), shape}


def _look_up(gather: Node, steps: list[Node], axis: int, indices: jax.Array) -> jax.Array:
    table, shape = steps[-1].result, shape_of(gather.result)
    numbers = lax.broadcasted_iota(jnp.int32, (shape_of(table)[0], 1), 0)
    mode = gather.params["mode"]
    rows = lax.gather(
        numbers, indices, gather.params["dimension_numbers"], (1, 1), mode=mode, fill_value=-1
    )
    rows = jnp.broadcast_to(rows, shape)

    def on_rows(node: Node, operands: list[Any]) -> list[Any]:
        match node.name:
            case "iota" if node.params["dimension"] == 0:
                return [rows.astype(dtype_of(node.result))]
            case "iota":
                return [lax.broadcasted_iota(dtype_of(node.result), shape, axis)]
            case "broadcast_in_dim":
                return [jnp.broadcast_to(operands[0], shape)]
        return bind(node, operands)

    found = evaluate(steps, {}, on_rows)[table]
    if mode is not lax.GatherScatterMode.FILL_OR_DROP:
        return found
    return lax.select(rows < 0, jnp.full_like(found, gather.params["fill_value"]), found)
