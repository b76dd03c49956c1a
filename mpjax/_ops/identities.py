"""Primitives that give their first operand, and differ in their derivatives or lowerings."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import chex
import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from mpjax._jaxpr.graph import Lifted
from mpjax._ops import taylor

FEWEST_NARROW_GRADIENTS = 2**12  # Elements of a matrix whose gradient `grads=bf16` rounds.


def identity(
    name: str, lowerings: Mapping[str, Callable[..., jax.Array]] = {}, *, copied: int = 0
) -> core.Primitive:
    """Returns a primitive that gives its first operand, and is written so on these platforms.

    Its derivatives are those of the operand at `copied`.
    """
    primitive = core.Primitive(name)
    primitive.def_impl(lambda x, *_, **__: x)
    primitive.def_abstract_eval(lambda x, *_, **__: x)
    batching.fancy_primitive_batchers[primitive] = lambda _, operands, dims, **params: (
        primitive.bind(*operands, **params),
        dims[0],
    )
    taylor.define_copy(primitive, copied)
    mlir.register_lowering(primitive, lambda _, x, *__, **___: [x])
    for platform, lowering in lowerings.items():
        mlir.register_lowering(primitive, mlir.lower_fun(lowering, False), platform=platform)
    return primitive


def identity_of_twins(name: str, *, copied: int) -> core.Primitive:
    """Returns an `identity` of two operands of one shape, which `vmap` must keep alike."""
    primitive = identity(name, copied=copied)

    def batch(axis: Any, operands: Any, dims: Any, **params: Any) -> tuple[Any, Any]:
        if dims[0] == dims[1]:
            return primitive.bind(*operands, **params), dims[0]
        return primitive.bind(
            *map(batching.bdim_at_front, operands, dims, [axis.size] * 2), **params
        ), 0

    batching.fancy_primitive_batchers[primitive] = batch
    return primitive


_with_gradient_of_p = identity_of_twins("mpjax_with_gradient_of", copied=1)


def with_gradient_of(value: jax.Array, original: jax.Array, is_opaque: bool = False) -> jax.Array:
    """`value`, with the derivative of `original`, of which it is a copy, rounded or not.

    All users of a value can then keep one 16-bit copy, while their cotangents are summed wide.
    `is_opaque` says that `value` has no derivative of its own, not even for a second one.
    """
    chex.assert_equal_shape([jax.typeof(value), jax.typeof(original)])
    return _with_gradient_of_p.bind(value, original, is_opaque=is_opaque)


@dataclasses.dataclass(frozen=True)
class WithGradientOf(Lifted):
    is_opaque: bool = False
    name = "with_gradient_of"
    primitive = _with_gradient_of_p


def _jvp(primals: Any, tangents: Any, *, is_opaque: bool) -> tuple[Any, Any]:
    # Where it can, it makes no new variable, so that the backward pass keeps the value once.
    result = with_gradient_of(primals[0], primals[1], True) if is_opaque else primals[0]
    if isinstance(tangents[1], ad.Zero):
        return result, ad.Zero(jax.typeof(result).to_tangent_aval())
    return result, tangents[1].astype(result.dtype)


def _transpose(cotangent: Any, _: Any, original: Any, **__: Any) -> list[Any]:
    return [None, None if isinstance(cotangent, ad.Zero) else cotangent.astype(original.aval.dtype)]


ad.primitive_jvps[_with_gradient_of_p] = _jvp
ad.primitive_transposes[_with_gradient_of_p] = _transpose
