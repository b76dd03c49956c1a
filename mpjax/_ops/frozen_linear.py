"""A function that is linear in an activation, and dequantizes a frozen matrix each time it runs.

JAX would keep the dequantized matrix for the backward pass. Even under `jax.checkpoint`, XLA may
merge the two dequantizations, or run those of all the layers first. So each one here is made to
wait for the activation or the cotangent that it is multiplied with.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from mpjax._formats import matrix_codes
from mpjax._jaxpr.compat import mesh_axis_of
from mpjax._ops import taylor
from mpjax._ops.xla_workarounds import ACCELERATORS, EVERYWHERE, wait

_dequantize_p = core.Primitive("mpjax_dequantize")
_linear_p = core.Primitive("mpjax_frozen_linear")


def dequantize(codes: Any, scales: Any) -> jax.Array:
    """The matrix, as one operation. Of several, JAX would hoist wide constants out of a scan."""
    return _dequantize_p.bind(codes, scales)


def matrix_type(codes: Any, scales: Any) -> Any:
    return codes.update(shape=matrix_codes.matrix_shape(codes, scales), dtype=scales.dtype)


def _batch_dequantize(axis: Any, operands: Any, dims: Any) -> tuple[jax.Array, Any]:
    if all(dim is None for dim in dims):
        return dequantize(*operands), None
    stacks = (
        jnp.broadcast_to(x, (axis.size, *x.shape)) if dim is None else jnp.moveaxis(x, dim, 0)
        for x, dim in zip(operands, dims, strict=True)
    )
    return dequantize(*stacks), 0


def frozen_linear(fn: Callable[..., jax.Array], x: Any, codes: Any, scales: Any, *rest: Any) -> Any:
    """`fn(x, codes, scales, *rest)`, which has a derivative in `x` alone."""

    def in_turn(x: Any, codes: Any, scales: Any, *rest: Any) -> jax.Array:
        return fn(x, *_after(codes, scales, lax.stop_gradient(x)), *rest)

    def jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[jax.Array, Any]:
        result = in_turn(*primals)
        if isinstance(tangents[0], SymbolicZero):
            return result, SymbolicZero(jax.typeof(result).to_tangent_aval())
        return result, _bind(fn, tangents[0], *primals[1:])

    call = jax.custom_jvp(in_turn)
    call.defjvp(jvp, symbolic_zeros=True)
    return call(x, codes, scales, *rest)


def _bind(fn: Callable[..., jax.Array], *operands: Any) -> jax.Array:
    return _linear_p.bind(*operands, jaxpr=jax.make_jaxpr(fn)(*operands))


def _run(jaxpr: core.ClosedJaxpr, *operands: Any) -> jax.Array:
    return core.jaxpr_as_fun(jaxpr)(*operands)[0]


def _run_in_turn(x: Any, codes: Any, scales: Any, *rest: Any, jaxpr: Any) -> jax.Array:
    return _run(jaxpr, x, *_after(codes, scales, x), *rest)


def _jvp(primals: Any, tangents: Any, *, jaxpr: Any) -> tuple[jax.Array, jax.Array]:
    tangent = ad.instantiate_zeros(tangents[0])
    return _linear_p.bind(*primals, jaxpr=jaxpr), _linear_p.bind(tangent, *primals[1:], jaxpr=jaxpr)


def _transpose(cotangent: Any, x: Any, *matrix: Any, jaxpr: Any) -> list[Any]:
    def transposed(cotangent: Any, *matrix: Any) -> jax.Array:
        return jax.linear_transpose(lambda x: _run(jaxpr, x, *matrix), x.aval)(cotangent)[0]

    is_zero = isinstance(cotangent, ad.Zero)
    return [None if is_zero else _bind(transposed, cotangent, *matrix), *[None] * len(matrix)]


def _batch(axis: Any, operands: Any, dims: Any, *, jaxpr: Any) -> tuple[jax.Array, Any]:
    if all(dim is None for dim in dims):
        return _linear_p.bind(*operands, jaxpr=jaxpr), None
    mapped = jax.vmap(
        lambda *args: _run(jaxpr, *args), tuple(dims), spmd_axis_name=mesh_axis_of(axis)
    )
    return _bind(mapped, *operands), 0


def _after(codes: Any, scales: Any, x: Any) -> tuple[jax.Array, jax.Array]:
    """A CPU reads int8 codes only with their scales. Its lookup of nf4's levels reads no scale."""
    platforms = ACCELERATORS if codes.dtype == jnp.int8 else EVERYWHERE
    return wait(codes, x, on=platforms), wait(scales, x, on=EVERYWHERE)


_dequantize_p.def_impl(matrix_codes.dequantize)
_dequantize_p.def_abstract_eval(matrix_type)
batching.fancy_primitive_batchers[_dequantize_p] = _batch_dequantize
mlir.register_lowering(
    _dequantize_p, mlir.lower_fun(matrix_codes.dequantize, multiple_results=False)
)

_linear_p.def_impl(_run_in_turn)
_linear_p.def_abstract_eval(lambda *_, jaxpr: jaxpr.out_avals[0])
ad.primitive_jvps[_linear_p] = _jvp
ad.primitive_transposes[_linear_p] = _transpose
batching.fancy_primitive_batchers[_linear_p] = _batch
mlir.register_lowering(_linear_p, mlir.lower_fun(_run_in_turn, multiple_results=False))

taylor.define_constant(_dequantize_p)
taylor.define_as(_linear_p, _run_in_turn)
