"""Which products go narrow, and how the others are kept truly wide."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from mpjax._autocast import lowering
from mpjax._autocast.context import Context
from mpjax._autocast.jaxprs import bind, dtype_of, shape_of
from mpjax._autocast.matmul import Product, product_like
from mpjax._autocast.origins import Origin, Origins, union
from mpjax._autocast.scaled import is_eligible
from mpjax._autocast.scopes import wide_scope
from mpjax._formats.precision import Precision
from mpjax._policy.leaves import is_float_dtype

lowering.register()

_DEFAULT = (lax.Precision.DEFAULT, lax.Precision.DEFAULT)
_HIGHEST = (lax.Precision.HIGHEST, lax.Precision.HIGHEST)


@dataclasses.dataclass(frozen=True)
class Stock:
    """A product that stays JAX's own, with these settings, for this reason."""

    reason: str
    precision: Any
    dtype: Any = None  # If set, the operands are cast to it, and the result is cast back.

    def apply(self, eqn: core.JaxprEqn, operands: list[Any]) -> list[Any]:
        with wide_scope(self.reason):
            if self.dtype is None:
                return bind(eqn, operands, precision=self.precision)
            cast = [*(jnp.asarray(x).astype(self.dtype) for x in operands[:2]), *operands[2:]]
            (result,) = bind(eqn, cast, precision=self.precision, preferred_element_type=self.dtype)
            return [result.astype(dtype_of(eqn.outvars[0]))]


def choose(eqn: core.JaxprEqn, origins: Origins, context: Context) -> Product | Stock:
    """How the product `eqn`, whose operands have `origins`, runs under the context's policy."""
    policy, asked = context.policy, eqn.params["precision"]
    dtypes = [dtype_of(atom) for atom in eqn.invars[:2]]
    out_dtype = dtype_of(eqn.outvars[0])
    if asked not in (None, _DEFAULT, lax.DotAlgorithmPreset.DEFAULT):
        return Stock("its author asked for a precision", asked)
    if eqn.params.get("reduction_order") is not None:
        return Stock("its author asked for an order of summation", _HIGHEST)
    if policy.is_off:
        return Stock("the policy is off", asked or context.ambient_precision)
    if not any(jnp.issubdtype(dtype, jnp.inexact) for dtype in dtypes):
        return Stock("its operands are integers", asked)
    floats = [dtype for dtype in dtypes if is_float_dtype(dtype)]
    is_cast = bool(floats) and all(dtype.itemsize < 4 for dtype in floats)
    if is_cast and any(dtype != policy.compute_dtype for dtype in floats):
        return Stock("its author cast it", asked)
    if reason := _reason_to_stay_wide(eqn, origins, context):
        return Stock(reason, asked if is_cast else _HIGHEST)

    precision = policy.compute_precision
    if precision in (Precision.FP32, Precision.FP64):
        is_as_traced = all(dtype == policy.compute_dtype for dtype in (*dtypes, out_dtype))
        return Stock("its policy is wide", _HIGHEST, None if is_as_traced else policy.compute_dtype)
    if precision.is_scaled and not _can_be_scaled(eqn, origins, context):
        precision = Precision.BF16
    # A lone number is a sum, often the loss, and costs nothing to keep wide.
    keeps_dtype = is_cast or out_dtype.itemsize < 4 or shape_of(eqn.outvars[0]) == ()
    return product_like(eqn, precision, out_dtype if keeps_dtype else policy.compute_dtype)


def is_weight(origin: Origin, context: Context) -> bool:
    """Whether an operand is, or in a plain function may be, the same for every batch."""
    if context.knows_parameters:
        return Origin.PARAMETER in origin and Origin.INPUT not in origin
    return Origin.PRODUCT not in origin


def ambient_precision() -> Any:
    """The precision that JAX gives a matmul here, as its primitives spell it."""
    if jax.config.jax_default_matmul_precision is None:
        return None
    traced = jax.make_jaxpr(lambda x: lax.dot(x, x))(jax.ShapeDtypeStruct((1,), jnp.float32))
    return traced.eqns[0].params["precision"]


def _reason_to_stay_wide(eqn: core.JaxprEqn, origins: Origins, context: Context) -> str | None:
    if context.wide_reason:
        return context.wide_reason
    if not is_float_dtype(dtype_of(eqn.outvars[0])):
        return "its operands are complex"
    if _is_outer_product(eqn):
        return "it is an outer product"
    if Origin.FIELD in union(origins[:2]):
        return "an operand is a field with a role"
    if context.knows_parameters and Origin.PARAMETER not in union(origins):
        return "no parameter feeds it"
    return None


def _can_be_scaled(eqn: core.JaxprEqn, origins: Origins, context: Context) -> bool:
    """Whether `eqn` is a weight matmul, and not attention's own, of a size that hardware takes."""
    if eqn.primitive is not lax.dot_general_p:
        return False
    contracted, batch = eqn.params["dimension_numbers"]
    if batch[0] and not context.knows_parameters:
        return False
    shapes = [shape_of(atom) for atom in eqn.invars]
    precision = context.policy.compute_precision
    if is_weight(origins[1], context):
        return is_eligible(precision, shapes[0], shapes[1], (contracted, batch))
    swapped = (contracted[::-1], batch[::-1])
    return is_weight(origins[0], context) and is_eligible(precision, shapes[1], shapes[0], swapped)


def _is_outer_product(eqn: core.JaxprEqn) -> bool:
    if eqn.primitive is not lax.dot_general_p:
        return False
    (contracted, _), _ = eqn.params["dimension_numbers"]
    return math.prod(shape_of(eqn.invars[0])[axis] for axis in contracted) == 1
