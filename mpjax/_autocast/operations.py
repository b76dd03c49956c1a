"""The kinds of operation that autocast tells apart, by their primitives' names."""

from pathlib import Path
from typing import Any

import jax
from jax.extend import core

from mpjax._autocast.compat import split_consts
from mpjax._autocast.jaxprs import cached_on_jaxpr


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


PRODUCTS = frozenset({"dot_general", "conv_general_dilated", "ragged_dot_general"})

# These move each value to at most one place, so they and their gradients are exact in 16 bits.
MOVES = frozenset({"reshape", "transpose", "squeeze", "rev", "slice", "split", "unstack"})

# Their gradients need none of their operands.
LINEAR = MOVES | _names(
    "add add_any sub neg broadcast_in_dim concatenate stack pad convert_element_type copy iota "
    "stop_gradient reduce_sum reduce_window_sum cumsum pvary"
)

REDUCTIONS = _names(
    "reduce_sum reduce_max reduce_min reduce_prod reduce_and reduce_or argmax argmin"
)

# Cheaper to compute again in the backward pass than to keep.
_CHEAP = (LINEAR | REDUCTIONS) | _names(
    "abs acos acosh and asin asinh atan atan2 atanh cbrt ceil clamp cos cosh div eq erf erfc exp "
    "exp2 expm1 floor ge gt integer_pow is_finite le log log1p logistic lt max min mul ne not or "
    "pow reduce_window_max reduce_window_min rem round rsqrt select_n sign sin sinh sqrt square "
    "tan tanh xor"
)

# Where each primitive that autocast enters keeps the jaxprs that it runs.
BODIES = {
    "jit": ("jaxpr",),
    "closed_call": ("call_jaxpr",),
    "eval_jaxpr": ("call_jaxpr",),
    "remat2": ("jaxpr",),
    "scan": ("jaxpr",),
    "while": ("cond_jaxpr", "body_jaxpr"),
    "cond": ("branches",),
    "shard_map": ("jaxpr",),
    "custom_jvp_call": ("call_jaxpr",),
    "custom_vjp_call": ("call_jaxpr",),
    "remat_opt": ("fwd_jaxpr",),
    "custom_linear_solve": ("jaxprs",),
}

_MATMULS_OF_LINALG = frozenset({"matmul", "multi_dot", "tensordot", "vecdot"})


def bodies(eqn: core.JaxprEqn) -> list[core.Jaxpr]:
    """The jaxprs inside `eqn`. An operation that autocast does not know has none."""
    found: list[Any] = []
    for name in BODIES.get(eqn.primitive.name, ()):
        held = eqn.params[name]
        found += held if isinstance(held, tuple) else [held]
    return [split_consts(body)[0] for body in found if body is not None]


def holds_product(eqn: core.JaxprEqn) -> bool:
    """Whether `eqn` may run a product. A custom backward pass is not yet traced, so it may."""
    if eqn.primitive.name in PRODUCTS or eqn.primitive.name == "custom_vjp_call":
        return True
    return any(map(_body_holds_product, bodies(eqn)))


def commutes_with_rounding(eqn: core.JaxprEqn) -> bool:
    """Whether `eqn` only picks among its operand's values, and so can run on them narrow."""
    return eqn.primitive.name in MOVES or eqn.primitive.name == "reduce_window_max"


def takes_extremum(eqn: core.JaxprEqn) -> bool:
    """Whether `eqn` is or holds a maximum or minimum over an axis, as a softmax does."""
    inner = (step for body in bodies(eqn) for step in body.eqns)
    return eqn.primitive.name in ("reduce_max", "reduce_min") or any(map(takes_extremum, inner))


def is_cheap(eqn: core.JaxprEqn) -> bool:
    """Whether `eqn` is pure, and fuses with its neighbours or nearly so."""
    if eqn.effects:
        return False
    if eqn.primitive.name in ("jit", "custom_jvp_call"):
        return all(map(_body_is_cheap, bodies(eqn)))
    return eqn.primitive.name in _CHEAP


def is_linear_algebra(eqn: core.JaxprEqn) -> bool:
    """Whether `eqn` is a solver or a routine of JAX's `linalg` modules, other than a matmul."""
    if eqn.primitive.name == "custom_linear_solve":
        return True
    if eqn.primitive.name not in ("jit", "custom_jvp_call"):
        return False
    name, path = jax_function(bodies(eqn)[0])
    return path.name == "linalg.py" and name not in _MATMULS_OF_LINALG


def jax_function(jaxpr: core.Jaxpr) -> tuple[str, Path]:
    """The name and file of the function that `jaxpr` came from, if it is JAX's own, or blanks."""
    path = Path(jaxpr.debug_info.func_filename or "")
    if path.is_relative_to(Path(jax.__file__).parent):
        return jaxpr.debug_info.func_name, path
    return "", Path()


@cached_on_jaxpr
def _body_holds_product(jaxpr: core.Jaxpr) -> bool:
    return any(map(holds_product, jaxpr.eqns))


@cached_on_jaxpr
def _body_is_cheap(jaxpr: core.Jaxpr) -> bool:
    return all(map(is_cheap, jaxpr.eqns))
