"""Identities that shape what the backward pass keeps, writes and sums."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jax.interpreters import partial_eval as pe

_fence_p = core.Primitive("mpjax_fence")
_pin_p = core.Primitive("mpjax_pin")
_share_p = core.Primitive("mpjax_share")


def fence(x: jax.Array) -> jax.Array:
    """`x`, which a checkpoint around this call reads through a barrier in the backward pass.

    Without one, XLA's GPU compiler merges the recomputation with the forward pass and keeps its
    f32 intermediates. The barrier of `jax.checkpoint` would hold the cotangents too, and stop
    them from fusing. The other compilers do best with none.
    """
    return _fence_p.bind(x, is_backward=False)


def pin(x: jax.Array) -> jax.Array:
    """`x`, which an accelerator must write to memory, and not compute again from wider values."""
    return _pin_p.bind(x)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def round_cotangent(x: jax.Array, dtype: Any) -> jax.Array:
    """`x`, whose cotangent reaches a GPU's memory in `dtype`, and not wide."""
    return x


def share(narrow: jax.Array, wide: jax.Array) -> jax.Array:
    """`narrow`, with the derivative of `wide`, the same value before it was rounded.

    All users of a value then keep one 16-bit copy, while their cotangents are summed wide.
    """
    return _share_p.bind(narrow, wide)


@round_cotangent.defjvp
def _round_cotangent_jvp(dtype: Any, primals: Any, tangents: Any) -> tuple[Any, Any]:
    (tangent,) = tangents
    return primals[0], _fence_p.bind(tangent.astype(dtype), is_backward=True).astype(tangent.dtype)


def _fence_jvp(primals: Any, tangents: Any, **params: Any) -> tuple[Any, Any]:
    return _fence_p.bind(*primals, **params), tangents[0]


def _fence_transpose(cotangent: Any, _: Any, **params: Any) -> list[Any]:
    return [None if isinstance(cotangent, ad.Zero) else _fence_p.bind(cotangent, **params)]


def _fence_remat(_: Any, unknown: Any, present: Any, eqn: core.JaxprEqn) -> tuple:
    """Splits the equation into its forward and backward copies."""
    residuals = [] if present[0] else list(eqn.invars)
    if unknown[0]:
        return None, eqn, [True], [True], residuals
    return eqn, eqn.replace(params={"is_backward": True}), [False], [True], residuals


def _fence_with_barrier(x: jax.Array, *, is_backward: bool) -> jax.Array:
    return lax.optimization_barrier(x) if is_backward else x


def _share_jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
    result = primals[0]  # And no new variable, so that the backward pass keeps it once.
    if isinstance(tangents[1], ad.Zero):
        return result, ad.Zero(jax.typeof(result).to_tangent_aval())
    return result, tangents[1].astype(result.dtype)


def _share_transpose(cotangent: Any, _: Any, wide: Any) -> list[Any]:
    return [None, None if isinstance(cotangent, ad.Zero) else cotangent.astype(wide.aval.dtype)]


def _share_batch(_: Any, args: Any, dims: Any) -> tuple[Any, Any]:
    """Both operands hold one value, so both are batched or neither is."""
    first, second = args
    if dims[0] != dims[1]:
        second = jnp.moveaxis(second, dims[1], dims[0])
    return share(first, second), dims[0]


for _primitive in (_fence_p, _pin_p, _share_p):
    _primitive.def_impl(lambda x, *_, **__: x)
    _primitive.def_abstract_eval(lambda x, *_, **__: x)
    mlir.register_lowering(_primitive, lambda _, x, *__, **___: [x])

ad.primitive_jvps[_fence_p] = _fence_jvp
ad.primitive_transposes[_fence_p] = _fence_transpose
batching.defvectorized(_fence_p)
pe.partial_eval_jaxpr_custom_rules[_fence_p] = _fence_remat
for _platform in ("cuda", "rocm"):
    mlir.register_lowering(
        _fence_p, mlir.lower_fun(_fence_with_barrier, multiple_results=False), platform=_platform
    )

ad.defjvp(_pin_p, lambda tangent, _: tangent)
batching.defvectorized(_pin_p)
for _platform in ("cuda", "rocm", "tpu"):
    mlir.register_lowering(
        _pin_p, mlir.lower_fun(lax.optimization_barrier, multiple_results=False), platform=_platform
    )

ad.primitive_jvps[_share_p] = _share_jvp
ad.primitive_transposes[_share_p] = _share_transpose
batching.fancy_primitive_batchers[_share_p] = _share_batch
