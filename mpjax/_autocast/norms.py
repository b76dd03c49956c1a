"""The 16-bit copy of a wide residual stream that a norm in front of a product reads.

The stream itself stays wide, so that it neither overflows nor stalls, and the backward pass keeps
only the copy. The copy is the normalised row but for a factor, so rounding it costs no more than
rounding the norm's result, which the product does anyway.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from mpjax._autocast.jaxprs import Atom, shape_of, size, variables
from mpjax._autocast.operations import LINEAR
from mpjax._autocast.residuals import fence, pin, share


class Packed(NamedTuple):
    values: jax.Array
    mean: jax.Array
    scale: jax.Array

    def stand_in_for(self, exact: jax.Array) -> jax.Array:
        """The values of this copy, with the derivative of `exact`."""
        return share(fence(self.values).astype(exact.dtype) * self.scale + self.mean, exact)


def pack(var: core.Var, x: jax.Array, eqns: Sequence[core.JaxprEqn], dtype: Any) -> Packed | None:
    """A copy in `dtype` of `x`, the value of `var`, if `eqns` do no more than normalise it."""
    sums = [eqn for eqn in eqns if eqn.primitive.name == "reduce_sum"]
    axes = {tuple(eqn.params["axes"]) for eqn in sums if shape_of(eqn.invars[0]) == x.shape}
    has_root = any(eqn.primitive.name in ("rsqrt", "sqrt") for eqn in eqns)
    if not (len(axes) == 1 and has_root and x.dtype == jnp.float32):
        return None
    makers = {result: eqn for eqn in eqns for result in eqn.outvars}
    full_size = [eqn for eqn in eqns if size(eqn.outvars[0]) >= size(var)]
    readings = {_reading(eqn, var, makers) for eqn in full_size if var in variables(eqn.invars)}
    if not all(map(_is_polynomial, full_size)):
        return None
    if readings - {"squared"} not in ({"centred"}, {"scaled"}):
        return None
    constant, (axis,) = lax.stop_gradient(x), axes
    power = lax.square(constant).mean(axis, keepdims=True)
    mean = constant.mean(axis, keepdims=True) if "centred" in readings else jnp.zeros_like(power)
    scale = jnp.sqrt(jnp.where(power > 0, power, 1))
    return Packed(pin(((x - mean) * (1 / scale)).astype(dtype)), mean, scale)


def _reading(eqn: core.JaxprEqn, var: core.Var, makers: dict[core.Var, core.JaxprEqn]) -> str:
    """What `eqn` does to `var`. Adding anything else to it could cancel, and bare the rounding."""
    name, first, last = eqn.primitive.name, eqn.invars[0], eqn.invars[-1]
    if name in ("square", "integer_pow") or (name == "mul" and first is last):
        return "squared"
    if name in ("mul", "div"):
        return "scaled"
    if name == "sub" and first is var:
        source = _source(last, makers)
        if isinstance(source, core.Literal):
            # Flax's RMSNorm subtracts zeros.
            return "scaled" if size(source) == 1 and source.val == 0 else "other"
        total = makers.get(source)
        if total and total.primitive.name == "reduce_sum" and total.invars[0] is var:
            return "centred"
    return "other"


def _source(atom: Atom, makers: dict[core.Var, core.JaxprEqn]) -> Atom:
    """What `atom` is a broadcast, or a fixed fraction, of."""
    while isinstance(atom, core.Var) and (eqn := makers.get(atom)):
        is_fraction = eqn.primitive.name == "div" and isinstance(eqn.invars[1], core.Literal)
        if not is_fraction and eqn.primitive.name not in ("broadcast_in_dim", "reshape"):
            break
        atom = eqn.invars[0]
    return atom


def _is_polynomial(eqn: core.JaxprEqn) -> bool:
    """Whether a small error in the full-size operands of `eqn` stays small."""
    match eqn.primitive.name:
        case "div":
            return size(eqn.invars[1]) < size(eqn.outvars[0])
        case "integer_pow":
            return bool(eqn.params["y"] >= 0)
    return eqn.primitive.name in LINEAR | {"mul", "square"}
