"""One matmul in a quantized format, as each platform runs it best."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from mpjax._formats import Format, Precision, devices
from mpjax._jaxpr.compat import TRITON_SUMS_FP8_NARROW
from mpjax._ops.quantized import mx, quantize, rotation
from mpjax._ops.quantized.axes import (
    Axes,
    Operand,
    contract,
    contraction_last,
    operand_axes,
    spread_over_result,
)
from mpjax._ops.quantized.integer import int8_dot
from mpjax._ops.quantized.support import GPUS, MX, may_have_mx


def quantized_dot(
    lhs: jax.Array,
    rhs: jax.Array,
    dimension_numbers: lax.DotDimensionNumbers,
    *,
    precision: Precision,
    gradient_operand: int | None,
    out_dtype: DTypeLike,
    platform: str | None,
    is_sharded: bool = False,
) -> jax.Array:
    """`lax.dot_general` on operands quantized with scales taken from their own values.

    Args:
        lhs: The left operand. Both are rounded to bf16 first.
        rhs: The right operand.
        dimension_numbers: As for `lax.dot_general`.
        precision: A quantized format.
        gradient_operand: Which operand, 0 or 1, is a cotangent, if any.
        out_dtype: The result's dtype. The sum is always wide.
        platform: The platform being compiled for. It changes the operations, not the numbers.
        is_sharded: Whether the program runs on several devices. That too changes no number.
    """
    left, right = operand_axes(lhs.ndim, rhs.ndim, dimension_numbers)
    if precision is Precision.INT8:
        return int8_dot([(lhs, left), (rhs, right)], platform).astype(out_dtype)
    block = _rotated_block(lhs, left, precision, gradient_operand)
    operands = [
        (_rotated(x, axes, block, platform), axes) for x, axes in ((lhs, left), (rhs, right))
    ]
    formats = [element_format(precision, i == gradient_operand, platform) for i in range(2)]
    # bf16 has f32's range, so rounding to it commutes with scaling by a power of two.
    dtype = jnp.bfloat16 if out_dtype == jnp.bfloat16 and platform in GPUS else jnp.float32
    if precision in MX:
        # XLA cannot compile its block-scaled matmul in a program that it has to partition.
        is_native = may_have_mx(platform) and not is_sharded
        may_clip = mx.may_clip(precision, gradient_operand)
        product = mx.dot(operands, formats, dtype, platform, is_native, may_clip)
    else:
        product = _fp8_dot(operands, formats, precision is Precision.FP8_ROW, dtype, platform)
    return rotation.rescaled(product, block).astype(out_dtype)


def count_lost(
    x: jax.Array, axes: Axes, precision: Precision, slot: int, gradient_operand: int | None
) -> jax.Array:
    """How many values of the bf16 operand at `slot` are rounded to zero, after any rotation."""
    fmt = element_format(precision, slot == gradient_operand, None)
    x = _rotated(x, axes, _rotated_block(x, axes, precision, gradient_operand), None)
    if precision is Precision.INT8:
        values = quantize.to_int8(x, axes.contracting)[0]
    elif precision in MX:
        x, _ = contraction_last(x, axes, mx.BLOCK)
        may_clip = mx.may_clip(precision, gradient_operand)
        values = mx.to_blocks(x, mx.BLOCK, fmt, may_clip)[0].reshape(x.shape)
    else:
        values = _to_fp8(x, axes, precision is Precision.FP8_ROW, fmt)[0]
    return ((x != 0) & (values == 0)).sum(dtype=np.uint32)


def _rotated_block(x: jax.Array, axes: Axes, precision: Precision, gradient: int | None) -> int:
    length = x.shape[axes.contracting[-1]] if axes.contracting else 1
    return rotation.block_size(precision, gradient, length)


def _rotated(x: jax.Array, axes: Axes, block: int, platform: str | None) -> jax.Array:
    x = x.astype(jnp.bfloat16)
    return x if block == 1 else rotation.rotate(x, axes.contracting[-1], block, platform)


def _to_fp8(x: jax.Array, axes: Axes, by_row: bool, fmt: Format) -> tuple[jax.Array, jax.Array]:
    return quantize.to_float(x, axes.contracting + (() if by_row else axes.free), fmt)


def element_format(precision: Precision, is_gradient: bool, platform: str | None) -> Format:
    """The float format of one operand's values."""
    if precision is Precision.MXFP4:
        return Format.E4M3 if is_gradient else Format.FP4  # With fp4 gradients, training diverges.
    if precision is Precision.MXFP8:
        return Format.E4M3  # A scale for each block gives gradients the range that they need.
    device = devices.first_device(platform) if platform == "rocm" else None
    if device is not None and devices.uses_fnuz(device):
        return Format.E5M2FNUZ if is_gradient else Format.E4M3FNUZ
    return Format.E5M2 if is_gradient else Format.E4M3


def fp8_sum_precision(platform: str | None) -> lax.Precision | lax.DotAlgorithmPreset:
    """What makes an fp8 dot sum in f32. At the default precision, a GPU sums in fewer bits."""
    device = devices.first_device(platform) if platform == "cuda" else None
    if TRITON_SUMS_FP8_NARROW and device is not None and devices.is_hopper(device):
        return lax.DotAlgorithmPreset.ANY_F8_ANY_F8_F32  # Only cuBLAS takes this.
    return lax.Precision.HIGHEST if platform in GPUS else lax.Precision.DEFAULT


def _fp8_dot(
    operands: list[Operand],
    formats: list[Format],
    by_row: bool,
    dtype: DTypeLike,
    platform: str | None,
) -> jax.Array:
    values, scales = [], []
    for (x, axes), fmt in zip(operands, formats, strict=True):
        narrow, scale = _to_fp8(x, axes, by_row, fmt)
        values.append(narrow.astype(fmt.dtype) if platform in (*GPUS, "tpu") else narrow)
        scales.append(scale)
    (_, left), (_, right) = operands
    product = contract((values[0], left), (values[1], right), dtype, fp8_sum_precision(platform))
    lhs_scale, rhs_scale = spread_over_result(scales[0], scales[1], left, right)
    return product.astype(np.float32) * lhs_scale * rhs_scale
