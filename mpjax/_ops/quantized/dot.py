"""One matmul in a quantized format, as each platform runs it best."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from mpjax._formats import Format, Precision, devices
from mpjax._ops.quantized import quantize
from mpjax._ops.quantized.axes import (
    Axes,
    Operand,
    contract,
    contraction_last,
    operand_axes,
    size_of,
    spread_over_result,
)
from mpjax._ops.quantized.integer import int8_dot

MX_BLOCK = 32
_GPUS = ("cuda", "rocm")


def quantized_dot(
    lhs: jax.Array,
    rhs: jax.Array,
    dimension_numbers: lax.DotDimensionNumbers,
    *,
    precision: Precision,
    gradient_operand: int | None,
    out_dtype: DTypeLike,
    platform: str | None,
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
    """
    left, right = operand_axes(lhs.ndim, rhs.ndim, dimension_numbers)
    if precision is Precision.INT8:
        return int8_dot([(lhs, left), (rhs, right)], platform).astype(out_dtype)
    operands = [(lhs.astype(jnp.bfloat16), left), (rhs.astype(jnp.bfloat16), right)]
    formats = [_element_format(precision, i == gradient_operand, platform) for i in range(2)]
    # bf16 has f32's range, so rounding to it commutes with scaling by a power of two.
    dtype = jnp.bfloat16 if out_dtype == jnp.bfloat16 and platform in _GPUS else jnp.float32
    if precision in (Precision.MXFP8, Precision.MXFP4):
        return _mx_dot(operands, formats, dtype, platform).astype(out_dtype)
    by_row = precision is Precision.FP8_ROW
    return _fp8_dot(operands, formats, by_row, dtype, platform).astype(out_dtype)


def quantized_values(
    x: jax.Array, axes: Axes, precision: Precision, *, is_gradient: bool
) -> jax.Array:
    """The narrow values of one bf16 operand, without their scales, in some order and padded."""
    if precision is Precision.INT8:
        return quantize.to_int8(x, axes.contracting)[0]
    fmt = _element_format(precision, is_gradient, None)
    if precision in (Precision.MXFP8, Precision.MXFP4):
        return _to_blocks(contraction_last(x, axes, MX_BLOCK)[0], MX_BLOCK, fmt)[0]
    return _to_fp8(x, axes, precision is Precision.FP8_ROW, fmt)[0]


def _to_fp8(x: jax.Array, axes: Axes, by_row: bool, fmt: Format) -> tuple[jax.Array, jax.Array]:
    return quantize.to_float(x, axes.contracting + (() if by_row else axes.free), fmt)


def _to_blocks(x: jax.Array, block: int, fmt: Format) -> tuple[jax.Array, jax.Array]:
    return quantize.to_float(x.reshape(*x.shape[:-1], x.shape[-1] // block, block), (-1,), fmt)


def _element_format(precision: Precision, is_gradient: bool, platform: str | None) -> Format:
    if precision is Precision.MXFP4:
        return Format.E4M3 if is_gradient else Format.FP4  # With fp4 gradients, training diverges.
    if precision is Precision.MXFP8:
        return Format.E4M3  # A scale for each block gives gradients the range that they need.
    device = devices.first_device(platform) if platform == "rocm" else None
    if device is not None and devices.uses_fnuz(device):
        return Format.E5M2FNUZ if is_gradient else Format.E4M3FNUZ
    return Format.E5M2 if is_gradient else Format.E4M3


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
        values.append(narrow.astype(fmt.dtype) if platform in (*_GPUS, "tpu") else narrow)
        scales.append(scale)
    (_, left), (_, right) = operands
    # At the default precision, cuBLAS sums fp8 products in fewer bits than f32 has.
    precision = lax.Precision.HIGHEST if platform in _GPUS else lax.Precision.DEFAULT
    product = contract((values[0], left), (values[1], right), dtype, precision)
    lhs_scale, rhs_scale = spread_over_result(scales[0], scales[1], left, right)
    return product.astype(np.float32) * lhs_scale * rhs_scale


def _mx_dot(
    operands: list[Operand], formats: list[Format], dtype: DTypeLike, platform: str | None
) -> jax.Array:
    terms = size_of(operands[0][0].shape, operands[0][1].contracting)
    block = terms if isinstance(terms, int) and 0 < terms < MX_BLOCK else MX_BLOCK
    operands = [contraction_last(x, axes, block) for x, axes in operands]
    quantized = [_to_blocks(x, block, fmt) for (x, _), fmt in zip(operands, formats, strict=True)]
    if block == MX_BLOCK and _may_have_mx(platform):
        return _block_scaled_dot(operands, quantized, formats, dtype)
    carrier = jnp.float32 if platform in ("cpu", None) else jnp.bfloat16  # Either is exact.
    lhs, rhs = (
        ((values * scale).reshape(x.shape).astype(carrier), axes)
        for (x, axes), (values, scale) in zip(operands, quantized, strict=True)
    )
    return contract(lhs, rhs, dtype)


def _may_have_mx(platform: str | None) -> bool:
    if platform not in _GPUS:
        return False
    device = devices.first_device(platform)
    return device is None or devices.runs_natively(Precision.MXFP8, device)


def _block_scaled_dot(
    operands: list[Operand],
    quantized: list[tuple[jax.Array, jax.Array]],
    formats: list[Format],
    dtype: DTypeLike,
) -> jax.Array:
    """Hands MX operands to XLA, which multiplies them in bf16 where it has no kernel for them."""
    values, scales = [], []
    for (x, axes), (narrow, scale), fmt in zip(operands, quantized, formats, strict=True):
        rows = size_of(x.shape, axes.batch), size_of(x.shape, axes.free)
        values.append(narrow.reshape(*rows, x.shape[-1]).astype(fmt.dtype))
        scales.append(quantize.to_e8m0(scale).reshape(*rows, x.shape[-1] // MX_BLOCK))
    product = lax.scaled_dot(
        values[0],
        values[1],
        lhs_scale=scales[0],
        rhs_scale=scales[1],
        dimension_numbers=(((2,), (2,)), ((0,), (0,))),
        preferred_element_type=dtype,
    )
    (lhs, _), (rhs, right) = operands
    return product.reshape(lhs.shape[:-1] + rhs.shape[len(right.batch) : -1])
