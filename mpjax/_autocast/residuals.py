"""Two identities that shape what the backward pass keeps, and how it sums."""

from typing import Any

import jax
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jax.interpreters import partial_eval as pe
import os

_fence_p = core.Primitive("mpjax_fence")
_share_p = core.Primitive("mpjax_share")


def fence(x: jax.Array) -> jax.Array:
    """`x`, which a checkpoint around this call reads through a barrier in the backward pass.

    Without one, XLA merges the recomputation with the forward pass and keeps its f32
    intermediates. The barrier of `jax.checkpoint` also holds the cotangents, which stops them
    from fusing.
    """
    return _fence_p.bind(x, is_backward=False)


def share(narrow: jax.Array, wide: jax.Array) -> jax.Array:
    """`narrow`, with the derivative of `wide`, the same value in its traced dtype.

    All users of a value then keep one 16-bit copy, while their cotangents are summed wide.
    """
    return _share_p.bind(narrow, wide)


def _fence_jvp(primals: Any, tangents: Any, **params: Any) -> tuple[Any, Any]:
    return _fence_p.bind(*primals, **params), tangents[0]


def _fence_remat(_: Any, unknown: Any, present: Any, eqn: core.JaxprEqn) -> tuple:
    residuals = [] if present[0] else list(eqn.invars)
    if unknown[0]:
        return None, eqn, [True], [True], residuals
    return eqn, eqn.replace(params={"is_backward": True}), [False], [True], residuals


def _fence_with_barrier(x: jax.Array, *, is_backward: bool) -> jax.Array:
    return lax.optimization_barrier(x) if is_backward else x


def _share_jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
    result = share(*primals)
    if isinstance(tangents[1], ad.Zero):
        return result, ad.Zero(jax.typeof(result).to_tangent_aval())
    return result, tangents[1].astype(result.dtype)


def _share_transpose(cotangent: Any, _: Any, wide: Any) -> list[Any]:
    return [None, None if isinstance(cotangent, ad.Zero) else cotangent.astype(wide.aval.dtype)]


def _share_batch(axis: Any, args: Any, dims: Any) -> tuple[Any, Any]:
    (narrow, wide), (narrow_dim, wide_dim) = args, dims
    if narrow_dim != wide_dim:
        wide = jax.numpy.moveaxis(wide, wide_dim, narrow_dim)
    return share(narrow, wide), narrow_dim


for _primitive in (_fence_p, _share_p):
    _primitive.def_impl(lambda x, *_, **__: x)
    _primitive.def_abstract_eval(lambda x, *_, **__: x)
    mlir.register_lowering(_primitive, lambda _, x, *__, **___: [x])

ad.primitive_jvps[_fence_p] = _fence_jvp
ad.primitive_transposes[_fence_p] = lambda cotangent, *_, **__: [cotangent]
batching.defvectorized(_fence_p)
pe.partial_eval_jaxpr_custom_rules[_fence_p] = _fence_remat
for _platform in os.environ.get("FENCE", "cuda rocm").split():
    mlir.register_lowering(
        _fence_p, mlir.lower_fun(_fence_with_barrier, multiple_results=False), platform=_platform
    )

ad.primitive_jvps[_share_p] = _share_jvp
ad.primitive_transposes[_share_p] = _share_transpose
batching.fancy_primitive_batchers[_share_p] = _share_batch
