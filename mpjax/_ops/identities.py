"""An identity that takes its value from one array, and its derivative from another."""

import dataclasses
from typing import Any

import chex
import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from mpjax._jaxpr.graph import Lifted
from mpjax._ops import taylor

FEWEST_NARROW_GRADIENTS = 2**12  # Elements of a matrix whose gradient `grads=bf16` rounds.

_with_gradient_of_p = core.Primitive("mpjax_with_gradient_of")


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


def _batch(axis: Any, args: Any, dims: Any, *, is_opaque: bool) -> tuple[Any, Any]:
    if dims[0] == dims[1]:
        return with_gradient_of(args[0], args[1], is_opaque), dims[0]
    value, original = map(batching.bdim_at_front, args, dims, [axis.size] * 2)
    return with_gradient_of(value, original, is_opaque), 0


_with_gradient_of_p.def_impl(lambda value, _, **__: value)
_with_gradient_of_p.def_abstract_eval(lambda value, _, **__: value)
mlir.register_lowering(_with_gradient_of_p, lambda _, value, __, **___: [value])
ad.primitive_jvps[_with_gradient_of_p] = _jvp
ad.primitive_transposes[_with_gradient_of_p] = _transpose
batching.fancy_primitive_batchers[_with_gradient_of_p] = _batch
taylor.define_copy(_with_gradient_of_p, operand=1)
