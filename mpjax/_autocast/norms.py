"""The 16-bit copy of a wide residual stream that a norm keeps for the backward pass.

The stream itself stays wide, so that it neither overflows nor stalls. A norm's gradient needs it
only to a fraction of each row's spread, which a centred and scaled copy gives at any magnitude.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from mpjax._autocast.jaxprs import size
from mpjax._autocast.operations import LINEAR
from mpjax._autocast.residuals import fence, stand_in

_ARITHMETIC = LINEAR | {"mul", "div", "square", "integer_pow"}


class Packed(NamedTuple):
    values: jax.Array
    mean: jax.Array
    scale: jax.Array

    def stand_in_for(self, exact: jax.Array) -> jax.Array:
        """`exact`, for which the backward pass of a checkpoint reads this copy."""
        return stand_in(exact, fence(self.values).astype(exact.dtype) * self.scale + self.mean)


def pack(var: core.Var, x: jax.Array, eqns: Sequence[core.JaxprEqn], dtype: Any) -> Packed | None:
    """A copy of `x`, the value of `var`, in `dtype`, if all that `eqns` do with it is to normalise it."""
    names = {eqn.primitive.name for eqn in eqns}
    full_size = {eqn.primitive.name for eqn in eqns if size(eqn.outvars[0]) >= size(var)}
    sums = [eqn for eqn in eqns if eqn.primitive.name == "reduce_sum"]
    axes = {tuple(eqn.params["axes"]) for eqn in sums if eqn.invars[0].aval.shape == x.shape}
    is_norm = len(axes) == 1 and names & {"rsqrt", "sqrt"} and full_size <= _ARITHMETIC
    if not (is_norm and x.dtype == jnp.float32):
        return None
    constant, (axis,) = lax.stop_gradient(x), axes
    mean = constant.mean(axis, keepdims=True)
    power = lax.square(constant).mean(axis, keepdims=True)
    scale = jnp.sqrt(jnp.where(power > 0, power, 1))
    return Packed(((x - mean) * (1 / scale)).astype(dtype), mean, scale)
