"""The kinds of operation that the passes tell apart, by their primitives' names."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
from jax.extend import core

from mpjax._jaxpr.compat import defined_at
from mpjax._jaxpr.graph import Node, dtype_of, is_float


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


MATMULS = names("dot_general conv_general_dilated ragged_dot_general matmul")  # The last is ours.

# These move each value to at most one place, so they and their gradients are exact in 16 bits.
MOVES = names("reshape transpose squeeze rev slice split unstack")

# These pass their first operand on as it is, but for where it lives or what it is called.
ANNOTATIONS = names(
    "copy name pvary reshard sharding_constraint layout_constraint device_put stop_gradient"
)

# Each of their results is a copy of some element of an operand.
COPIES = (MOVES | ANNOTATIONS) | names(
    "broadcast_in_dim concatenate stack tile pad gather dynamic_slice dynamic_update_slice scatter "
    "all_gather all_to_all ppermute optimization_barrier"
)

# Their gradients need none of their operands.
LINEAR = MOVES | names(
    "add add_any sub neg broadcast_in_dim concatenate stack pad convert_element_type copy iota "
    "stop_gradient reduce_sum reduce_window_sum cumsum pvary round_cotangent"
)

REDUCTIONS = names(
    "reduce_sum reduce_max reduce_min reduce_prod reduce_and reduce_or argmax argmin"
)

ELEMENTWISE = names(
    "abs acos acosh add add_any and asin asinh atan atan2 atanh cbrt ceil clamp "
    "convert_element_type copy cos cosh div eq erf erfc exp exp2 expm1 floor ge gt integer_pow "
    "is_finite le log log1p logistic lt max min mul ne neg not one_minus_square or pow rem round "
    "rsqrt select_n sign sin sinh sqrt square stop_gradient sub tan tanh xor"
)

_CHEAP = LINEAR | REDUCTIONS | ELEMENTWISE | names("reduce_window_max reduce_window_min")

_KERNELS = names("pallas_call ffi_call custom_partitioning pure_callback io_callback")


def matmul_spec(node: Node) -> Any:
    """The spec of a narrow matmul. Anything else has none."""
    return node.op.spec if node.name == "matmul" else None


def scales_to_f16(node: Node) -> bool:
    """Whether it is a matmul or an attention in f16, which rounds its wide operands by itself."""
    return node.name in ("matmul", "attention") and node.op.spec.precision.value == "f16"


def as_jaxs_own(node: Node) -> tuple[str, Mapping[str, Any]]:
    """The name and parameters of `node`, or of the primitive that a narrow matmul stands for."""
    spec = matmul_spec(node)
    return (spec.base.name, spec.params) if spec else (node.name, node.params)


def is_cheap(node: Node) -> bool:
    """Whether `node` is pure, and cheaper to compute again than to keep the result of."""
    if node.has_effects:
        return False
    if node.bodies and node.name in ("jit", "custom_jvp_call"):
        return all(map(is_cheap, node.bodies[0].nodes))
    return node.name in _CHEAP


def is_copy(node: Node) -> bool:
    """Whether it is one of `COPIES`. The scatter of `x.at[i].apply(fn)` computes, and is not."""
    return node.name in COPIES and node.params.get("update_jaxpr") is None


def is_widening(node: Node) -> bool:
    return _is_float_cast(node) and _width(node.inputs[0]) < _width(node.result)


def is_narrowing(node: Node) -> bool:
    return _is_float_cast(node) and _width(node.inputs[0]) > _width(node.result)


def _is_float_cast(node: Node) -> bool:
    if node.name != "convert_element_type" or not is_float(node.inputs[0]):
        return False
    # The transpose of a cast names the sharding that its operand has anyway.
    unmoved = None, node.inputs[0].aval.sharding  # type: ignore[attr-defined]
    return is_float(node.result) and node.params.get("sharding") in unmoved


def _width(atom: core.Var | core.Literal) -> int:
    return int(dtype_of(atom).itemsize)


def holds(node: Node, wanted: frozenset[str]) -> bool:
    """Whether `node` is, or has in a body, an operation with one of these names."""
    inner = (each for body in node.bodies for each, _ in body.walk())
    return node.name in wanted or any(each.name in wanted for each in inner)


def is_kernel(node: Node) -> bool:
    """Whether `node` runs code that cannot be rewritten, and that may well multiply matrices."""
    if node.name in _KERNELS or node.name.startswith(("dot_product_attention", "scaled_")):
        return True
    return not node.bodies and any(map(_multiplies, core.jaxprs_in_params(dict(node.params))))


def _multiplies(jaxpr: core.Jaxpr) -> bool:
    is_here = any(eqn.primitive.name in MATMULS for eqn in jaxpr.eqns)
    return is_here or any(map(_multiplies, core.subjaxprs(jaxpr)))


def jax_function(node: Node) -> tuple[str, str]:
    """The file and name of the function that a call runs, if it is JAX's own, or blanks."""
    body = node.params.get("call_jaxpr") or node.params.get("jaxpr")
    if body is not None and node.bodies:
        file, name = defined_at(body)
        if is_in_jax(file):
            return Path(file).name, name
    return "", ""


def is_in_jax(filename: str) -> bool:
    return filename.startswith(jax.__file__.removesuffix("__init__.py"))
