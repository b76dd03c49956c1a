"""The two steps of quantizing, as operations of a program, so that matmuls can share them.

An operand's *amax* is the largest magnitude that shares each scale, and its *codes* are its values
under that scale. A matmul that is handed neither finds them for itself, with the same result.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jax.interpreters import partial_eval as pe

from mpjax._formats import Precision
from mpjax._formats.quantizers import Quantized, Quantizer, clipped
from mpjax._jaxpr import compat
from mpjax._jaxpr.graph import Lifted
from mpjax._ops import primitives, taylor
from mpjax._ops.quantized.support import quantizers_of
from mpjax._ops.remat import saved_by_any_policy
from mpjax._ops.xla_workarounds import GPUS

_amax_p = core.Primitive("mpjax_amax")
_encode_p = core.Primitive("mpjax_encode")


@dataclasses.dataclass(frozen=True)
class Amax(Lifted):
    """The amaxes of its operand, which keep `axes` at size 1. A checkpoint saves them."""

    precision: Precision
    axes: tuple[int, ...]
    name = "amax"
    primitive = _amax_p


@dataclasses.dataclass(frozen=True)
class Encode(Lifted):
    """The codes of its first operand under its second, an amax. They have no derivative.

    Attributes:
        is_saved: Whether the backward pass reads them. The compiler may then not make them again.
    """

    precision: Precision
    is_saved: bool
    name = "encode"
    primitive = _encode_p


def has_one_scale(precision: Precision) -> bool:
    """Only then do a matmul and its gradients, which sum over other axes, have the same codes."""
    quantizer = quantizers_of(precision, None, None)[0]
    return not (quantizer.by_row or quantizer.block)


def amax_type(aval: Any, axes: tuple[int, ...]) -> Any:
    shape = tuple(1 if axis in axes else n for axis, n in enumerate(aval.shape))
    spec = (None if axis in axes else name for axis, name in enumerate(aval.sharding.spec))
    sharding = aval.sharding.update(spec=jax.P(*spec))
    return aval.update(shape=shape, dtype=np.dtype(np.float32), weak_type=False, sharding=sharding)


def is_codes(x: Any) -> bool:
    """Of an operand that has an amax."""
    return bool(jax.typeof(x).dtype.itemsize == 1)


def stacked(axis: Any, operands: Any, dims: Any) -> tuple[Any, ...]:
    """For a batching rule: all with the mapped axis first, even those that lacked it."""
    return jax.vmap(lambda *each: each, tuple(dims), spmd_axis_name=axis.spmd_name)(*operands)


def under_amax(x: jax.Array, amax: jax.Array, quantizer: Quantizer) -> Quantized:
    """Quantizes bf16 values, or takes codes as they are.

    A value that was computed again from a rounded copy may pass the forward pass's amax a little.
    """
    if is_codes(x):
        scale = quantizer(amax.astype(jnp.bfloat16), lambda _: amax).scale
        return Quantized(lax.bitcast_convert_type(x, quantizer.dtype), scale)
    return quantizer(clipped(x, amax), lambda _: amax)


def by_rows(codes: jax.Array, platform: str | None, is_export: bool) -> jax.Array:
    """Holds a GPU's compiler to the plain layout. An exported program can have no such step.

    Its 8-bit kernels want the summed axis last. Left free, that layout spreads back to a scanned
    stack of weights, which it then transposes whole.
    """
    if platform not in GPUS or is_export:
        return codes
    return with_layout_constraint(codes, Layout(tuple(range(codes.ndim))))


def _amax(x: jax.Array, *, precision: Precision, axes: tuple[int, ...]) -> jax.Array:
    like = precision if precision.is_scaled else Precision.FP8  # f16 has a NaN too.
    return quantizers_of(like, None, None)[0].amax(x.astype(jnp.bfloat16), axes)


def _encode(
    x: Any, amax: Any, *, precision: Precision, is_saved: bool, platform: Any, is_export: bool
) -> jax.Array:
    """Where a device's own format is another, its bits travel in the precision's dtype."""
    quantizer = quantizers_of(precision, None, platform)[0]
    codes = under_amax(x.astype(jnp.bfloat16), amax, quantizer).values.astype(quantizer.dtype)
    codes = by_rows(lax.bitcast_convert_type(codes, precision.jax_dtype), platform, is_export)
    return lax.optimization_barrier(codes) if is_saved else codes


def _lower_encode(context: Any, *operands: Any, **params: Any) -> Any:
    encode = functools.partial(_encode, **params, is_export=compat.is_export(context))
    return mlir.lower_fun(encode, multiple_results=False)(context, *operands)


def _batch_amax(operands: Any, dims: Any, *, precision: Precision, axes: Any) -> tuple[Any, int]:
    moved = tuple(axis + (axis >= dims[0]) for axis in axes)
    return _amax_p.bind(*operands, precision=precision, axes=moved), dims[0]


def _batch_encode(axis: Any, operands: Any, dims: Any, **params: Any) -> tuple[Any, Any]:
    if all(dim is None for dim in dims):
        return _encode_p.bind(*operands, **params), None
    return _encode_p.bind(*stacked(axis, operands, dims), **params), 0


_amax_p.def_impl(_amax)
_amax_p.def_abstract_eval(lambda x, *, precision, axes: amax_type(x, axes))
mlir.register_lowering(_amax_p, mlir.lower_fun(_amax, multiple_results=False))
ad.defjvp(_amax_p, None)
# A `custom_jvp` rule may multiply a tangent. Its amax only sets how it is rounded.
ad.primitive_transposes[_amax_p] = lambda *_, **__: [None]
batching.primitive_batchers[_amax_p] = _batch_amax
pe.partial_eval_jaxpr_custom_rules[_amax_p] = saved_by_any_policy
taylor.define_constant(_amax_p)

_encode_p.def_abstract_eval(
    lambda x, _, *, precision, is_saved: x.update(dtype=precision.jax_dtype, weak_type=False)
)
primitives.lower_by_platform(_encode_p, _lower_encode)
batching.fancy_primitive_batchers[_encode_p] = _batch_encode
