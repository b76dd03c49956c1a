"""How a narrow matmul reaches each platform's fastest kernel.

The choice is made at lowering, because the default back end says nothing of the device that a
program is being compiled for.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.interpreters import mlir

from mpjax._formats import Format, Precision, devices
from mpjax._formats.devices import with_auto_axes
from mpjax._jaxpr.compat import (
    CPU_TAKES_TRANSPOSED_BF16,
    CPU_WIDENS_NARROW_RESULTS,
    is_export,
    is_unreduced,
)
from mpjax._ops import ragged
from mpjax._ops.dot_axes import Axes, merged, operand_axes, size_of
from mpjax._ops.matmul import split
from mpjax._ops.matmul.f16 import scaled_product
from mpjax._ops.matmul.spec import HIGHEST, RESULT, MatmulSpec, dot_spec
from mpjax._ops.quantized.dot import quantized_dot
from mpjax._ops.quantized.experts import quantized_ragged_dot
from mpjax._ops.quantized.support import warn_if_emulated, warn_if_mx_is_unused
from mpjax._ops.xla_workarounds import GPUS, wait

_HIGH = (lax.Precision.HIGH, lax.Precision.HIGH)
_F32 = np.dtype(np.float32)


def lower(context: Any, *operands: Any, spec: MatmulSpec, platform: str | None) -> Any:
    numbers = spec.params.get("ragged_dot_dimension_numbers")
    if numbers and spec.params["group_offset"] is not None:
        raise NotImplementedError("JAX does not implement ragged_dot's group_offset. Drop it.")
    has_scales = spec.precision.is_scaled or spec.precision is Precision.FP16
    if has_scales and is_unreduced(context.avals_out[0]):
        return mlir.lower_fun(unreduced, multiple_results=False)(context, *operands, spec=spec)
    is_tiled = numbers and ragged.can_be_tiled(platform, context.avals_in, numbers)
    is_split = _gains_from_parts(spec, platform, context)
    if spec.precision.is_scaled:
        warn_if_emulated(spec.precision, platform)
        kernel: Callable[..., Any] = functools.partial(_quantized, platform, context)
    else:
        kernel = _kernel(split.of_parts(spec) if is_split else spec, platform, context)
        if is_tiled:
            kernel = functools.partial(_tiled, kernel, _is_partitioned(context), platform)
        if is_split:
            kernel = functools.partial(split.split_product, kernel)
        elif spec.exact is not None:
            kernel = functools.partial(_widened_late, kernel)
        has_scales &= any(aval.dtype != np.float16 for aval in context.avals_in[:2])
        if has_scales:
            kernel = functools.partial(_under_scales, kernel, platform)
    compute: Callable[..., Any] = functools.partial(kernel, spec)
    if is_tiled or has_scales or is_split:
        compute = with_auto_axes(compute, context.avals_out[0].sharding)
    return mlir.lower_fun(compute, multiple_results=False)(context, *operands)


def unreduced(lhs: Any, rhs: Any, *_: Any, spec: MatmulSpec) -> jax.Array:
    """A result that is yet to be summed over devices. JAX cannot scale it, so f16's stays wide."""
    if spec.precision.is_scaled or spec.precision is Precision.TF32:
        raise NotImplementedError(
            f"A {spec.precision} matmul cannot leave its result unreduced. Use bf16 or f16 for "
            "this layer, or drop `reduced` and `unreduced` from its shardings."
        )
    lhs, rhs = (x.astype(spec.operand_dtype) for x in (lhs, rhs))
    return spec.bind_base(lhs, rhs, preferred_element_type=spec.out_dtype)


def _gains_from_parts(spec: MatmulSpec, platform: str | None, context: Any) -> bool:
    """Whether an f32 layer is faster as its few 16-bit matmuls. A CPU's never is."""
    if not spec.splitting or platform not in GPUS or is_unreduced(context.avals_out[0]):
        return False
    device = None if is_export(context) else devices.first_device(platform)
    count = split.count_products(spec, context.avals_in)
    return 0 < count < devices.speedup_over_f32(spec.splitting.precision, device)


def _widened_late(kernel: Callable[..., Any], spec: MatmulSpec, *operands: Any) -> jax.Array:
    """Widens a 16-bit weight for this matmul alone. One copy for all would live through a step."""
    given, place = list(operands), spec.exact or 0
    weight = operands[place].astype(split.of_parts(spec).precision.jax_dtype)
    given[place] = wait(weight, operands[1 - place], on=("cpu", *GPUS)).astype(_F32)
    return kernel(spec, *given)


def _kernel(spec: MatmulSpec, platform: str | None, context: Any) -> Callable[..., Any]:
    """A function of a spec and its operands, for a precision that has no scales."""
    # An exported program may run on another device, and gains more there than it loses here.
    is_portable = is_export(context)
    if spec.is_wide:
        return _as_written
    if _is_emulated(spec.precision, platform, is_portable):
        return _emulated
    if platform == "cpu":
        has_bf16 = is_portable or devices.runs_natively(Precision.BF16, devices.first_device("cpu"))
        shards = getattr(context.module_context.axis_context, "num_devices", 1)
        return functools.partial(_on_a_cpu, has_bf16=has_bf16, shards=shards)
    return functools.partial(_native, platform=platform)


def _under_scales(
    kernel: Callable[..., Any], platform: str | None, spec: MatmulSpec, *operands: Any
) -> jax.Array:
    if _writes_narrow_gradient(spec, platform):
        spec = dataclasses.replace(spec, rounded=(*spec.rounded[:RESULT], True))
    product, scale = scaled_product(kernel, spec, *operands)
    return (product * scale).astype(spec.out_dtype)


def _writes_narrow_gradient(spec: MatmulSpec, platform: str | None) -> bool:
    """For a wide result XLA widens cuDNN's operands, which only a forward result is worth."""
    is_gradient = spec.gradient_operand is not None
    return (
        platform not in ("cpu", "tpu") and spec.base is lax.conv_general_dilated_p and is_gradient
    )


def _tiled(
    kernel: Callable[..., Any],
    is_partitioned: bool,
    platform: str | None,
    spec: MatmulSpec,
    *operands: Any,
) -> Any:
    def dot(lhs: Any, rhs: Any, numbers: Any, dtype: Any) -> Any:
        if spec.is_wide:
            return lax.dot_general(lhs, rhs, numbers, spec.params["precision"]).astype(dtype)
        return kernel(dot_spec(lhs, rhs, numbers, spec.precision, dtype), lhs, rhs)

    lhs, rhs = (x.astype(spec.precision.jax_dtype) for x in operands[:2])
    numbers = spec.params["ragged_dot_dimension_numbers"]
    if numbers.rhs_group_dimensions and operands[1].dtype == _F32 and not spec.is_wide:
        rhs = operands[1]  # Each matmul rounds only the weights that it reads.
    is_transposed = ragged.has_transposed_weights(rhs.ndim, numbers)
    tiled = ragged.Tiled(dot, spec.out_dtype, is_transposed, is_partitioned, platform)
    return ragged.on_matrices(tiled.by_weights, tiled.over_rows, (lhs, rhs, operands[2]), numbers)


def _as_written(spec: MatmulSpec, lhs: Any, rhs: Any, *rest: Any) -> Any:
    lhs, rhs = (x.astype(spec.precision.jax_dtype) for x in (lhs, rhs))
    return spec.bind_base(lhs, rhs, *rest).astype(spec.out_dtype)


def _native(spec: MatmulSpec, lhs: Any, rhs: Any, *rest: Any, platform: str | None) -> Any:
    lhs, rhs = (x.astype(spec.precision.jax_dtype) for x in (lhs, rhs))
    if spec.precision is Precision.TF32:  # On a TPU, that is three bf16 passes.
        return spec.bind_base(lhs, rhs, *rest, precision=_HIGH).astype(spec.out_dtype)
    # Every kernel accumulates in f32, whatever it is asked to write.
    written = spec.out_dtype if spec.out_dtype.itemsize <= 4 else np.dtype(np.float32)
    # Under scales, only `scaled_product` knows whether the result fits f16.
    if _writes_narrow_gradient(spec, platform) and spec.precision is Precision.BF16:
        written = lhs.dtype
    result = spec.bind_base(lhs, rhs, *rest, preferred_element_type=written)
    return result.astype(spec.out_dtype)


def _is_emulated(precision: Precision, platform: str | None, is_portable: bool) -> bool:
    """For a GPU that lacks bf16 or tf32, XLA would drop the roundings and multiply in f32."""
    if platform in ("cuda", "rocm") and precision in (Precision.BF16, Precision.TF32):
        device = None if is_portable else devices.first_device(platform)
        return device is not None and not devices.runs_natively(precision, device)
    return precision is Precision.TF32 and platform in ("cpu", None)


def _emulated(spec: MatmulSpec, lhs: Any, rhs: Any, *rest: Any) -> Any:
    rounded = Format(spec.precision.value).round
    lhs, rhs = (rounded(x.astype(np.float32)) for x in (lhs, rhs))
    result = spec.bind_base(lhs, rhs, *rest, precision=HIGHEST)
    return (rounded(result) if spec.out_dtype.itemsize == 2 else result).astype(spec.out_dtype)


def _quantized(platform: str | None, context: Any, spec: MatmulSpec, *operands: Any) -> Any:
    options: dict[str, Any] = {
        "precision": spec.precision,
        "gradient_operand": spec.gradient_operand,
        "out_dtype": spec.out_dtype,
        "platform": platform,
    }
    (lhs, rhs, *rest), amaxes = spec.split(operands)
    if numbers := spec.params.get("ragged_dot_dimension_numbers"):
        warn_if_mx_is_unused(spec.precision, platform, "in a ragged dot")
        options["is_partitioned"] = _is_partitioned(context)
        return quantized_ragged_dot(lhs, rhs, rest[0], numbers, **options)
    if is_sharded := _device_count(context) > 1:
        warn_if_mx_is_unused(spec.precision, platform, "on several devices")
    options |= {"is_sharded": is_sharded, "is_export": is_export(context), "amaxes": amaxes}
    return quantized_dot(lhs, rhs, spec.params["dimension_numbers"], **options)


def _device_count(context: Any) -> int:
    """That of the whole program. Inside a `shard_map` only its mesh tells."""
    axes = context.module_context.axis_context
    return axes.mesh.size if hasattr(axes, "mesh") else getattr(axes, "num_devices", 1)


def _is_partitioned(context: Any) -> bool:
    """Whether the compiler has devices to shard over, beyond those of a `shard_map`."""
    axes = context.module_context.axis_context
    manual = math.prod(axes.mesh.shape[name] for name in getattr(axes, "manual_axes", ()))
    return bool(_device_count(context) > manual)


def _on_a_cpu(
    spec: MatmulSpec, lhs: Any, rhs: Any, *rest: Any, has_bf16: bool, shards: int
) -> jax.Array:
    """`spec` in 16 bits, in the form that is fastest with or without bf16 instructions."""
    lhs, rhs = (x.astype(spec.precision.jax_dtype) for x in (lhs, rhs))
    written = _F32
    if spec.base is lax.dot_general_p and spec.precision is Precision.BF16:
        # Under an explicit mesh, a reshape may not merge a sharded axis.
        is_explicit = any(jax.typeof(x).sharding.mesh.explicit_axes for x in (lhs, rhs))
        prefers_f32 = not has_bf16 and CPU_WIDENS_NARROW_RESULTS
        terms = size_of(lhs.shape, spec.params["dimension_numbers"][0][0])
        # With AVX2 alone, LLVM aborts the process if it slices and transposes 5 to 7 rows at once.
        if isinstance(terms, int) and 4 < terms < 8 * shards and not (has_bf16 or prefers_f32):
            lhs, rhs = lax.optimization_barrier((lhs, rhs))
        if prefers_f32 and spec.out_dtype == spec.operand_dtype:
            written = spec.operand_dtype  # XLA then runs f32's kernel, and not an emulation.
        # Merging a sharded axis into another would gather it. Left in bf16, the operands may end
        # in a form for which XLA has no kernel.
        elif prefers_f32 and shards > 1:
            lhs, rhs = (Format.BF16.round(x.astype(_F32)) for x in (lhs, rhs))
        elif (has_bf16 or prefers_f32) and not is_explicit:
            return _matrix_dot(spec, has_bf16, lhs, rhs).astype(spec.out_dtype)
    result = spec.bind_base(lhs, rhs, *rest, preferred_element_type=written)
    return result.astype(spec.out_dtype)


def _matrix_dot(spec: MatmulSpec, has_bf16: bool, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    """The bf16 kernel takes matrices and writes f32.

    An older one needs the left operand's contracting axis last, and barriers stop XLA from folding
    a neighbouring transpose into the dot, which would move that axis again. Where the kernel is an
    emulation, the axis goes first instead. XLA then widens the operands for f32's kernel, and only
    afterwards folds the transpose away.
    """
    left, right = operand_axes(lhs.ndim, rhs.ndim, spec.params["dimension_numbers"])
    batch, rows = ([lhs.shape[axis] for axis in axes] for axes in (left.batch, left.free))
    columns = [rhs.shape[axis] for axis in right.free]
    is_free = has_bf16 and CPU_TAKES_TRANSPOSED_BF16 and not batch  # Stacks gain nothing by it.
    is_by_row = not is_free or lhs.ndim - 1 in left.contracting
    is_by_column = rhs.ndim - 1 in right.contracting  # Every kernel takes either orientation.
    lhs, rhs = _matrices(lhs, left, is_by_row), _matrices(rhs, right, is_by_column)
    if not has_bf16:
        lhs, is_by_row = lhs.mT, False
    hold: Any = lax.optimization_barrier if has_bf16 and not is_free else lambda x: x
    leading = (0,) if batch else ()
    first = len(leading)
    result = spec.bind_base(
        hold(lhs),
        hold(rhs),
        dimension_numbers=(((first + is_by_row,), (first + is_by_column,)), (leading, leading)),
        preferred_element_type=_F32,
        out_sharding=None,
    )
    return hold(result).reshape((*batch, *rows, *columns))


def _matrices(x: jax.Array, axes: Axes, contracts_last: bool) -> jax.Array:
    """`x` as one matrix or one stack of them."""
    sides = (axes.free, axes.contracting) if contracts_last else (axes.contracting, axes.free)
    return merged(x, axes.batch, *sides) if axes.batch else merged(x, *sides)
