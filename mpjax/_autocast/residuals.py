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
_stand_in_p = core.Primitive("mpjax_stand_in")
_share_p = core.Primitive("mpjax_share")


def fence(x: jax.Array) -> jax.Array:
    """`x`, which a checkpoint around this call reads through a barrier in the backward pass.

    Without one, XLA's GPU compiler merges the recomputation with the forward pass and keeps its
    f32 intermediates. The barrier of `jax.checkpoint` would hold the cotangents too, and stop
    them from fusing. The other compilers do best with none.
    """
    return _fence_p.bind(x, is_backward=False)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def round_cotangent(x: jax.Array, dtype: Any) -> jax.Array:
    """`x`, whose cotangent reaches a GPU's memory in `dtype`, and not wide."""
    return x


def stand_in(exact: jax.Array, copy: jax.Array) -> jax.Array:
    """`exact`, in place of which a checkpoint around this call keeps what `copy` is made from."""
    return _stand_in_p.bind(exact, copy)


def share(narrow: jax.Array, wide: jax.Array) -> jax.Array:
    """`narrow`, with the derivative of `wide`, the same value in its traced dtype.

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


def _stand_in_jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
    return stand_in(*primals), tangents[0]


def _stand_in_remat(_: Any, unknown: Any, present: Any, eqn: core.JaxprEqn) -> tuple:
    if any(unknown):
        missing = [var for var, is_there in zip(eqn.invars, present, strict=True) if not is_there]
        return None, eqn, [True], [True], missing
    copy = eqn.invars[1]
    return eqn, eqn.replace(invars=[copy, copy]), [False], [True], [] if present[1] else [copy]


def _share_jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
    result = share(*primals)
    if isinstance(tangents[1], ad.Zero):
        return result, ad.Zero(jax.typeof(result).to_tangent_aval())
    return result, tangents[1].astype(result.dtype)


def _share_transpose(cotangent: Any, _: Any, wide: Any) -> list[Any]:
    return [None, None if isinstance(cotangent, ad.Zero) else cotangent.astype(wide.aval.dtype)]


def _batch_pair(primitive: core.Primitive, _: Any, args: Any, dims: Any) -> tuple[Any, Any]:
    """Both operands hold one value, so both are batched or neither is."""
    first, second = args
    if dims[0] != dims[1]:
        second = jnp.moveaxis(second, dims[1], dims[0])
    return primitive.bind(first, second), dims[0]


for _primitive in (_fence_p, _stand_in_p, _share_p):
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

ad.primitive_jvps[_share_p] = _share_jvp
ad.primitive_transposes[_share_p] = _share_transpose

ad.primitive_jvps[_stand_in_p] = _stand_in_jvp
pe.partial_eval_jaxpr_custom_rules[_stand_in_p] = _stand_in_remat

for _primitive in (_stand_in_p, _share_p):
    batching.fancy_primitive_batchers[_primitive] = functools.partial(_batch_pair, _primitive)
