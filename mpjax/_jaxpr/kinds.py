"""The one table of what each primitive is, and the questions that the passes ask of a node."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
from jax.extend import core

from mpjax._jaxpr.compat import defined_at
from mpjax._jaxpr.graph import Node, Op, dtype_of, is_float


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# The table. Each primitive is in one row at most. One that is in none is unknown: it runs as it
# was traced, no rewrite passes through it, and a matmul whose result reaches it stays wide.

MATMULS = names("dot_general conv_general_dilated ragged_dot_general matmul")  # The last is ours.

# Steps that compute nothing.
RESHAPES = names("reshape transpose squeeze")
SLICES = names("rev slice split unstack")
BROADCASTS = names("broadcast_in_dim")
JOINS = names("concatenate stack pad")
LOOKUPS = names("gather dynamic_slice")
WRITES = names("dynamic_update_slice scatter")
EXCHANGES = names("tile all_gather all_to_all ppermute optimization_barrier")
PLACEMENTS = names("copy name pvary reshard sharding_constraint")
OTHER_ANNOTATIONS = names("layout_constraint device_put stop_gradient")
CASTS = names("convert_element_type")

# Elementwise steps.
ADDITIONS = names("add add_any sub")
FACTORS = names("mul div neg")
POWERS = names("square integer_pow one_minus_square")
KINKS = names("abs max min clamp select_n")
SQUASHING = names("tanh logistic erf erfc")
SMOOTH = names("expm1 atan atan2 asinh")
# An absolute error in the operand is what counts in the next two rows.
EXPONENTIALS = names("exp exp2")
PERIODIC_OR_STEPPED = names("sin cos tan sinh cosh floor ceil round rem")
# The next two rows make much of a small error.
STEEP_AT_ZERO = names("log sqrt rsqrt cbrt pow")
STEEP_AT_ONE = names("log1p acos asin acosh atanh")
COMPARISONS = names("lt le gt ge eq ne is_finite")
LOGICAL = names("and or not xor sign")

# Steps along an axis.
SUMS = names("reduce_sum psum psum_invariant reduce_scatter")
RUNNING_SUMS = names("cumsum reduce_window_sum")
SCATTERED_SUMS = names("scatter-add")
EXTREMES = names("reduce_max reduce_min")
POOLS = names("reduce_window_max reduce_window_min")
OTHER_REDUCTIONS = names("reduce_prod reduce_and reduce_or cumlogsumexp")
CHOICES = names("argmax argmin top_k approx_top_k sort")

# Code that cannot be rewritten, and that may well multiply matrices.
KERNELS = names("pallas_call ffi_call custom_partitioning pure_callback io_callback")
# Steps that make no more of an error than a sum or an activation does, but that no pass opens.
# The last line has Equinox's.
OPAQUE = names(
    "iota fft real imag complex conj cumprod cummax cummin reduce reduce_window reduce_precision "
    "nextafter bitcast_convert_type fma fmuladd reciprocal log2 exp2m1 sinpi cospi lgamma digamma "
    "erf_inv bessel_i0e bessel_i1e random_gamma random_poisson scatter-sub scatter-mul scatter-min "
    "scatter-max select_and_scatter_add select_and_gather_add custom_lin linear_call call_exported "
    "pmax pmin pbroadcast preduced psend precv all_gather_invariant all_gather_reduced "
    "ragged_all_to_all unreduced_psum unreduced_reduce_scatter reduced_vary_cast "
    "vary_unreduced_cast broadcast_to relayout stage tie xla_metadata_value "
    "with_memory_space_constraint new_ref get swap addupdate freeze "
    "nonbatchable nondifferentiable_backward select_if_vmap maybe_set unvmap_max"
)

# What the rows have in common.

# These move each value to at most one place, so they and their gradients are exact in 16 bits.
MOVES = RESHAPES | SLICES
# These pass their first operand on as it is, but for where it lives or what it is called.
ANNOTATIONS = PLACEMENTS | OTHER_ANNOTATIONS
# Each of their results is a copy of some element of an operand.
COPIES = MOVES | ANNOTATIONS | BROADCASTS | JOINS | LOOKUPS | WRITES | EXCHANGES
# Their gradients need none of their operands.
LINEAR = (MOVES | BROADCASTS | JOINS | CASTS | ADDITIONS | RUNNING_SUMS) | names(
    "neg copy iota stop_gradient reduce_sum pvary round_cotangent"
)
STEEP = STEEP_AT_ZERO | STEEP_AT_ONE
REDUCTIONS = EXTREMES | OTHER_REDUCTIONS - {"cumlogsumexp"} | names("reduce_sum argmax argmin")
ELEMENTWISE = frozenset({"copy", "stop_gradient"}).union(
    *(CASTS, ADDITIONS, FACTORS, POWERS, KINKS, SQUASHING, SMOOTH),
    *(EXPONENTIALS, PERIODIC_OR_STEPPED, STEEP, COMPARISONS, LOGICAL),
)
_CHEAP = LINEAR | REDUCTIONS | ELEMENTWISE | POOLS
_KNOWN = _CHEAP.union(MATMULS, COPIES, SUMS, SCATTERED_SUMS, OTHER_REDUCTIONS, CHOICES, OPAQUE)


def is_known(node: Node) -> bool:
    """Whether `node` is in the table, is a kernel, or is one of mpjax's own operations."""
    is_ours = isinstance(node.op, Op) or node.name.startswith("mpjax_")
    return node.name in _KNOWN or is_ours or is_kernel(node)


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
    if node.name in KERNELS or node.name.startswith(("dot_product_attention", "scaled_")):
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


def jax_rule(node: Node) -> str:
    """The name of the function whose derivative rule `node` has, if JAX wrote that rule too.

    An author may give a rule to a function of JAX's, as in `jax.custom_jvp(jnp.round)`.
    """
    file, name = jax_function(node)
    if node.name not in ("custom_jvp_call", "custom_vjp_call") or not name:
        return ""
    is_private = name.startswith("_") or file == "other.py"  # That has `logaddexp`'s rule.
    public = (getattr(module, name, None) for module in (jax.nn, jax.scipy.special))
    has_one = is_private or any(hasattr(each, "defjvp") for each in public)
    return name if has_one and name not in map(jax_rule, node.bodies[0].nodes) else ""


def is_in_jax(filename: str) -> bool:
    return filename.startswith(jax.__file__.removesuffix("__init__.py"))
