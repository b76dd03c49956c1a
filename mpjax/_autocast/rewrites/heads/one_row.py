"""A node of a head's region, as it runs on one row. Each value keeps its rank."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from mpjax._autocast.rewrites.heads.following import Followed
from mpjax._jaxpr import kinds
from mpjax._jaxpr.graph import Lifted, Node, Op, shape_of
from mpjax._jaxpr.replay import bind
from mpjax._ops.matmul import RESULT, f16_layer, product_and_scale
from mpjax._ops.xla_workarounds import MANY_CLASSES

Step = Callable[..., Sequence[jax.Array]]


def on_one_row(node: Node, followed: Followed) -> Step:
    """A function of a row of each operand. A pad takes last whether its operand has this row."""
    if isinstance(node.op, Op) and not isinstance(node.op, Lifted):
        return node.op
    result: Any = followed[-1]
    first: Any = followed[0]
    shape, params = result.of_one(shape_of(node.outputs[-1])), node.params

    def on_rows(name: str, value: Any) -> tuple[Any, ...]:
        axes = first.axes if first else ()
        return tuple(value if axis in axes else old for axis, old in enumerate(params[name]))

    changes = _unsharded(node)
    match node.name:
        case "reshard":
            return lambda x: [x]
        case "round_cotangent" if math.prod(shape) >= MANY_CLASSES:
            # Left free, a GPU sums the bias's gradient in the kernel that writes such a cotangent.
            return functools.partial(
                lax.platform_dependent, tpu=lambda x: bind(node, [x]), default=lambda x: [x]
            )
        case "sharding_constraint":
            return functools.partial(_constrained, params["sharding"], result.axes)
        case "pad":
            return functools.partial(_padded, on_rows("padding_config", (0, 0, 0)))
        case "broadcast_in_dim" | "iota":
            changes["shape"] = shape
        case "reshape":
            changes["new_sizes"] = shape
        case "gather" | "dynamic_slice":
            changes["slice_sizes"] = on_rows("slice_sizes", 1)
        case "slice":
            changes["start_indices"] = on_rows("start_indices", 0)
            changes["limit_indices"] = on_rows("limit_indices", 1)
    return lambda *operands: bind(node, operands, **changes)


def add_up(node: Node, dtype: Any, *operands: jax.Array) -> jax.Array:
    """`node`, a sum over the rows of a chunk, with a result of `dtype`."""
    changes = _unsharded(node)
    if node.name == "reduce_sum":
        operands = (operands[0].astype(dtype),)
    elif node.name == "dot_general":
        changes["preferred_element_type"] = dtype
    else:
        changes["spec"] = dataclasses.replace(changes["spec"], out_dtype=dtype)
    return bind(node, operands, **changes)[0]


def in_f16(node: Node) -> Callable[..., Any] | None:
    """`node` as a product of codes and a scale, if it is the gradient of an f16 layer's weight."""
    spec = kinds.matmul_spec(node)
    if not f16_layer(node) or spec.weight != RESULT or spec.has_batch_axes:
        return None
    return functools.partial(product_and_scale, _unsharded(node)["spec"])


def _unsharded(node: Node) -> dict[str, Any]:
    """The parameters that describe the shardings of whole values, without those."""
    names = ("sharding", "out_sharding")
    changes: dict[str, Any] = {name: None for name in names if name in node.params}
    if spec := kinds.matmul_spec(node):
        params = tuple((name, None if name in names else old) for name, old in spec.base_params)
        changes["spec"] = dataclasses.replace(spec, base_params=params)
    return changes


def _padded(config: Any, x: jax.Array, fill: jax.Array, has_row: jax.Array) -> list[jax.Array]:
    return [lax.pad(jnp.where(has_row, x, fill), fill, config)]


def _constrained(sharding: Any, rows: tuple[int, ...], x: jax.Array) -> list[jax.Array]:
    """A vocabulary stays sharded as its author asked. The rows follow the head's input."""
    if not isinstance(sharding, jax.NamedSharding):
        return [x]
    spec = [None if axis in rows else names for axis, names in enumerate(sharding.spec)]
    return [lax.with_sharding_constraint(x, sharding.update(spec=jax.P(*spec)))]
