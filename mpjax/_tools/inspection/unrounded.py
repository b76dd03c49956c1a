"""Runs a traced mixed-precision program with f32 in place of every 16-bit float.

That is the f32 reference, and it has the very matmuls of the real program. So what one of them
would round can be looked at, or its rounding switched back on, with no second trace to match up.
"""

from collections.abc import Callable, Container, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mpjax._jaxpr import kinds
from mpjax._jaxpr.graph import Graph, Lifted, Node, avals_of, like
from mpjax._jaxpr.replay import bind, bind_around, replay
from mpjax._ops.matmul import HIGHEST
from mpjax._optimizer.grid import is_16_bit
from mpjax._tools.inspection.matmul_index import is_bitcast_of_codes

Evaluate = Callable[[Node, list[Any]], jax.Array]

# Like the cheap operations, these take any floating dtype.
_GENERIC = kinds.COPIES - {"scatter"} | kinds.names("sort top_k psum psum_invariant")
_KEPT_AROUND_BODIES = kinds.names("cond scan while shard_map")


def run(graph: Graph, args: Sequence[Any], evaluate: Evaluate, nodes: Container[Node]) -> list[Any]:
    """Evaluates `graph` wide, and leaves `nodes`, among them all its matmuls, to `evaluate`."""

    def apply(node: Node, operands: list[Any]) -> list[Any]:
        operands = _widen(operands)
        if node in nodes:
            return _widen([evaluate(node, operands)])
        if not _changes(node):
            return bind(node, operands)
        if node.bodies and node.name != "custom_linear_solve":
            return _run_nested(node, operands, lambda body, args: run(body, args, evaluate, nodes))
        return _widen(_run_simple(node, operands))

    return _widen(replay(graph, args, apply))


def exact(node: Node, operands: list[Any]) -> jax.Array:
    """The matmul or cast `node` of wide operands, in true f32 or wider."""
    if node.name not in kinds.MATMULS:
        return _run_simple(node, operands)[0]
    if spec := kinds.matmul_spec(node):
        return spec.reference(*operands)
    written = node.params["preferred_element_type"]
    written = np.dtype(np.float32) if _is_16_bit(node.result.aval) else written
    return bind(node, operands, precision=HIGHEST, preferred_element_type=written)[0]


def rounded_matmul(node: Node, operands: list[Any]) -> jax.Array:
    """The matmul `node` of wide operands, rounded as in the real program."""
    return _widen(bind(node, _as_traced(node, operands)))[0]


def _run_simple(node: Node, operands: list[Any]) -> list[Any]:
    if node.name == "convert_element_type" and _is_16_bit(node.result.aval):
        return bind(node, operands, new_dtype=np.dtype(np.float32))
    if is_bitcast_of_codes(node):
        return operands
    is_ours = isinstance(node.op, Lifted) or node.name.startswith("mpjax_")
    if kinds.is_cheap(node) or node.name in _GENERIC or is_ours:
        return bind(node, operands)
    return bind(node, _as_traced(node, operands))  # Such as a kernel that is written for 16 bits.


def _run_nested(node: Node, args: list[Any], run_body: Callable[..., list[Any]]) -> list[Any]:
    def as_function(body: Graph) -> Callable[..., list[Any]]:
        return lambda *args: run_body(body, args)

    def as_jaxpr(body: Graph) -> Any:
        inputs = (like(v, np.float32) if _is_16_bit(v.aval) else v for v in body.inputs)
        return jax.make_jaxpr(as_function(body))(*avals_of(inputs))

    is_batched_loop = node.name == "while" and node.params["cond_jaxpr"].out_avals[0].ndim
    if is_batched_loop:  # It cannot hold the callbacks that count.
        return _widen(bind(node, _as_traced(node, args)))
    if node.name in _KEPT_AROUND_BODIES:
        return bind_around(node, args, as_function, as_jaxpr)
    params = node.params
    is_recomputation = node.name == "remat2" and params["differentiated"] and params["prevent_cse"]
    is_manual = jax.sharding.get_abstract_mesh().manual_axes
    if is_recomputation and not node.has_effects and not is_manual:
        args = lax.optimization_barrier(args)  # Or the memory that remat saves would be spent.
    return run_body(node.bodies[0], args)


def _is_16_bit(value: Any) -> bool:
    dtype = getattr(value, "dtype", None)
    return isinstance(dtype, np.dtype) and is_16_bit(dtype)


def _changes(node: Node) -> bool:
    if node.name in kinds.MATMULS or any(
        _is_16_bit(atom.aval) for atom in (*node.inputs, *node.outputs)
    ):
        return True
    return any(_changes(inner) for body in node.bodies for inner in body.nodes)


def _widen(values: Sequence[Any]) -> list[Any]:
    return [jnp.asarray(x).astype(np.float32) if _is_16_bit(x) else x for x in values]


def _as_traced(node: Any, operands: list[Any]) -> list[Any]:
    return [
        jnp.asarray(x).astype(atom.aval.dtype) if _is_16_bit(atom.aval) else x
        for atom, x in zip(node.inputs, operands, strict=True)
    ]
