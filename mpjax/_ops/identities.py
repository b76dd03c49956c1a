"""Identities that shape what the backward pass keeps, writes and sums."""

import dataclasses
from collections.abc import Callable
from typing import Any

import chex
import jax
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from mpjax._jaxpr.graph import Lifted
from mpjax._ops import taylor

FEWEST_NARROW_GRADIENTS = 2**12  # Elements of a matrix whose gradient `grads=bf16` rounds.
MANY_CLASSES = 2**14


def _barrier_on(
    name: str, platforms: tuple[str, ...], barrier: Callable = lax.optimization_barrier
) -> core.Primitive:
    """An identity that the compilers of these platforms cannot see through."""
    primitive = _identity(name)
    batching.defvectorized(primitive)
    rule = mlir.lower_fun(barrier, multiple_results=False)
    for platform in platforms:
        mlir.register_lowering(primitive, rule, platform=platform)
    return primitive


def _identity(name: str) -> core.Primitive:
    primitive = core.Primitive(name)
    primitive.def_impl(lambda x, *_, **__: x)
    primitive.def_abstract_eval(lambda x, *_, **__: x)
    mlir.register_lowering(primitive, lambda _, x, *__, **___: [x])
    return primitive


def _rounded_if_cotangent(x: jax.Array, *, dtype: Any, is_cotangent: bool, **_: Any) -> jax.Array:
    return lax.optimization_barrier(x.astype(dtype)).astype(x.dtype) if is_cotangent else x


_round_cotangent_p = _barrier_on("mpjax_round_cotangent", ("cuda", "rocm"), _rounded_if_cotangent)
_backward_barrier_p = _barrier_on("mpjax_backward_barrier", ("cuda", "rocm"))
_materialize_p = _barrier_on("mpjax_materialize", ("cuda", "rocm", "tpu"))
_kept_narrow_p = _barrier_on(
    "mpjax_kept_narrow", ("cuda", "rocm"), lambda x: lax.reduce_precision(x, 8, 7)
)
_with_gradient_of_p = _identity("mpjax_with_gradient_of")


def backward_barrier(x: jax.Array) -> jax.Array:
    """`x`, as the backward pass reads it to compute something again.

    Without a barrier, XLA's GPU compiler merges the recomputation with the forward pass and keeps
    its f32 intermediates. That of `jax.checkpoint` would hold the cotangents too, and stop them
    from fusing. The other compilers do best with none.
    """
    return _backward_barrier_p.bind(x)


def materialize(x: jax.Array) -> jax.Array:
    """`x`, which an accelerator must write to memory, and not compute again from wider values."""
    return _materialize_p.bind(x)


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


@dataclasses.dataclass(frozen=True)
class KeptNarrow(Lifted):
    """Its bf16 operand. No compiler cancels the casts around it, or around its cotangent.

    Unlike `materialize`, it leaves a GPU's compiler free to fuse.
    """

    name = "kept_narrow"
    primitive = _kept_narrow_p


@dataclasses.dataclass(frozen=True)
class RoundCotangent(Lifted):
    """Its operand, whose cotangent reaches an accelerator's memory in `dtype`, and not wide."""

    dtype: Any
    is_result: bool
    is_cotangent: bool = False
    name = "round_cotangent"
    primitive = _round_cotangent_p


def _rounded_on_a_tpu(
    x: jax.Array, *, dtype: Any, is_cotangent: bool, is_result: bool
) -> jax.Array:
    """A TPU computes a cotangent inside each matmul that reads it. That pays, but for logits."""
    is_logits = is_result and isinstance(x.shape[-1], int) and x.shape[-1] >= MANY_CLASSES
    return _rounded_if_cotangent(x, dtype=dtype, is_cotangent=is_cotangent and is_logits)


def _transpose_rounding(cotangent: Any, _: Any, *, is_cotangent: bool, **params: Any) -> list[Any]:
    return [_round_cotangent_p.bind(cotangent, is_cotangent=not is_cotangent, **params)]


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


ad.deflinear2(_backward_barrier_p, lambda cotangent, _: [backward_barrier(cotangent)])
ad.deflinear2(_kept_narrow_p, lambda cotangent, _: [_kept_narrow_p.bind(cotangent)])
mlir.register_lowering(_kept_narrow_p, mlir.lower_fun(materialize, False), platform="tpu")
mlir.register_lowering(
    _round_cotangent_p, mlir.lower_fun(_rounded_on_a_tpu, multiple_results=False), platform="tpu"
)
ad.deflinear2(_round_cotangent_p, _transpose_rounding)
ad.defjvp(_materialize_p, lambda tangent, _: tangent)
ad.primitive_jvps[_with_gradient_of_p] = _jvp
ad.primitive_transposes[_with_gradient_of_p] = _transpose
batching.fancy_primitive_batchers[_with_gradient_of_p] = _batch
taylor.define_copy(_with_gradient_of_p, operand=1)
for _primitive in (_backward_barrier_p, _kept_narrow_p, _materialize_p, _round_cotangent_p):
    taylor.define_copy(_primitive)
