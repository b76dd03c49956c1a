"""The 16-bit copy of a wide residual stream that a norm in front of a product reads.

The stream itself stays wide, so that it neither overflows nor stalls, and the backward pass keeps
only the copy. The norm's result is rounded anyway, so it needs each row only to a fraction of its
spread, which a centred and scaled copy gives at any magnitude.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from mpjax._autocast.jaxprs import size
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
    names = {eqn.primitive.name for eqn in eqns}
    full_size = [eqn for eqn in eqns if size(eqn.outvars[0]) >= size(var)]
    sums = [eqn for eqn in eqns if eqn.primitive.name == "reduce_sum"]
    axes = {tuple(eqn.params["axes"]) for eqn in sums if eqn.invars[0].aval.shape == x.shape}
    is_norm = len(axes) == 1 and names & {"rsqrt", "sqrt"} and all(map(_is_polynomial, full_size))
    if not (is_norm and x.dtype == jnp.float32):
        return None
    constant, (axis,) = lax.stop_gradient(x), axes
    mean = constant.mean(axis, keepdims=True)
    power = lax.square(constant).mean(axis, keepdims=True)
    scale = jnp.sqrt(jnp.where(power > 0, power, 1))
    return Packed(pin(((x - mean) * (1 / scale)).astype(dtype)), mean, scale)


def _is_polynomial(eqn: core.JaxprEqn) -> bool:
    """Whether a small absolute error in the full-size operands of `eqn` stays small."""
    match eqn.primitive.name:
        case "div":
            return size(eqn.invars[1]) < size(eqn.outvars[0])
        case "integer_pow":
            return bool(eqn.params["y"] >= 0)
    return eqn.primitive.name in LINEAR | {"mul", "square"}
