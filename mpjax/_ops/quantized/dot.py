"""One matmul in a quantized format, as each platform runs it best."""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from mpjax._formats import Precision, devices
from mpjax._formats.quantizers import INT8_MAX, Quantized, Quantizer
from mpjax._jaxpr.compat import TRITON_SUMS_FP8_NARROW
from mpjax._ops.dot_axes import (
    Axes,
    Operand,
    contract,
    contraction_last,
    operand_axes,
    size_of,
    spread_over_result,
)
from mpjax._ops.quantized import blocks
from mpjax._ops.quantized.steps import by_rows, under_amax
from mpjax._ops.quantized.support import ACCELERATORS, may_have_blocks, quantizers_of
from mpjax._ops.xla_workarounds import GPUS

INT32_TERMS = (2**31 - 1) // INT8_MAX**2  # A longer sum of int8 products can overflow.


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
    is_export: bool = False,
    amaxes: Mapping[int, jax.Array] | None = None,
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
        is_export: Whether it is lowered for `jax.export`, which takes no layouts.
        amaxes: Those that are known, by their operands' places. Such an operand may be codes.
    """
    left, right = operand_axes(lhs.ndim, rhs.ndim, dimension_numbers)
    quantizers = quantizers_of(precision, gradient_operand, platform)
    operands = [
        _quantized(_rotated(x, axes, each, platform), axes, each, (amaxes or {}).get(slot))
        for slot, x, axes, each in zip((0, 1), (lhs, rhs), (left, right), quantizers, strict=True)
    ]
    rotated = _rotated_block(lhs, left, quantizers[0])
    # bf16 has f32's range, so rounding to it commutes with scaling by a power of two.
    commutes = out_dtype == jnp.bfloat16 and quantizers[0].scale_dtype == jnp.float8_e8m0fnu
    dtype = jnp.bfloat16 if commutes and platform in GPUS else jnp.float32
    (a, left), (b, right) = operands
    # XLA cannot compile its block-scaled matmul in a program that it has to partition.
    is_native = may_have_blocks(precision, platform) and not is_sharded
    if is_native and all(map(blocks.fit_scaled_dot, (a, b), quantizers)):
        product = blocks.scaled_dot(operands, quantizers, dtype)
    elif quantizers[0].block:
        lhs, rhs = (blocks.multiplied_out(x, platform) for x in (a, b))
        product = contract((lhs, left), (rhs, right), dtype)
    else:
        lhs, rhs = (
            _for_the_kernel(x.values, quantizer, platform, is_export)
            for x, quantizer in zip((a, b), quantizers, strict=True)
        )
        if lhs.dtype == np.int8:
            product = _int8_dot((lhs, left), (rhs, right), platform)
        else:
            product = contract((lhs, left), (rhs, right), dtype, fp8_sum_precision(platform))
    lhs_scale, rhs_scale = spread_over_result(a.scale, b.scale, left, right)
    product = product.astype(np.float32) * lhs_scale * rhs_scale
    return blocks.rescaled(product, rotated).astype(out_dtype)


def count_lost(
    x: jax.Array, axes: Axes, precision: Precision, slot: int, gradient_operand: int | None
) -> jax.Array:
    """How many values of the bf16 operand at `slot` are rounded to zero, after any rotation."""
    quantizer = quantizers_of(precision, gradient_operand, None)[slot]
    x = _rotated(x, axes, quantizer, None)
    values = _quantized(x, axes, quantizer)[0].values
    if quantizer.block:
        x = contraction_last(x, axes, values.shape[-1])[0].reshape(values.shape)
    return ((x != 0) & (values == 0)).sum(dtype=np.uint32)


def _for_the_kernel(
    values: jax.Array, quantizer: Quantizer, platform: str | None, is_export: bool
) -> jax.Array:
    if platform not in ACCELERATORS and quantizer.dtype != np.int8:
        return values.astype(np.float32)
    # Codes are shared, and all must read them as they are.
    is_shared = values.dtype == quantizer.dtype != np.int8
    return values if is_shared else by_rows(values.astype(quantizer.dtype), platform, is_export)


def _rotated_block(x: jax.Array, axes: Axes, quantizer: Quantizer) -> int:
    return blocks.rotated_size(quantizer, x.shape[axes.contracting[-1]] if axes.contracting else 1)


def _rotated(x: jax.Array, axes: Axes, quantizer: Quantizer, platform: str | None) -> jax.Array:
    block = _rotated_block(x, axes, quantizer)
    x = x if x.dtype.itemsize == 1 else x.astype(jnp.bfloat16)
    return x if block == 1 else blocks.rotate(x, axes.contracting[-1], block, platform)


def _quantized(
    x: jax.Array, axes: Axes, quantizer: Quantizer, amax: jax.Array | None = None
) -> tuple[Quantized, Axes]:
    if amax is not None:
        return under_amax(x, amax, quantizer), axes
    if x.dtype == np.int8:  # The codes of a frozen matrix.
        return Quantized(x, jnp.ones((1,) * x.ndim, np.float32)), axes
    if quantizer.block:
        return blocks.quantize(x, axes, quantizer)
    return quantizer(x, axes.scaled_by(quantizer)), axes


def fp8_sum_precision(platform: str | None) -> lax.Precision | lax.DotAlgorithmPreset:
    """What makes an fp8 dot sum in f32. At the default precision, a GPU sums in fewer bits."""
    device = devices.first_device(platform) if platform == "cuda" else None
    if TRITON_SUMS_FP8_NARROW and device is not None and devices.is_hopper(device):
        return lax.DotAlgorithmPreset.ANY_F8_ANY_F8_F32  # Only cuBLAS takes this.
    return lax.Precision.HIGHEST if platform in GPUS else lax.Precision.DEFAULT


def _int8_dot(lhs: Operand, rhs: Operand, platform: str | None) -> jax.Array:
    """The product of int8 operands as f32, however long the sum."""
    terms = size_of(lhs[0].shape, lhs[1].contracting)
    if not isinstance(terms, int):  # A symbolic size has no bound.
        lhs, rhs = ((x.astype(jnp.bfloat16), axes) for x, axes in (lhs, rhs))
        return contract(lhs, rhs, np.float32)
    if terms > INT32_TERMS:
        parts = 2 ** math.ceil(math.log2(terms / INT32_TERMS))
        return _int8_dot(_split(*lhs, parts), _split(*rhs, parts), platform).sum(0)
    if platform == "cpu":
        # The int8 kernel takes only these layouts, and XLA multiplies any other in int32. Fixing
        # the layout before a transpose too keeps the quantizer out of its slow loop.
        lhs, rhs = _row_major(*lhs), _row_major(*rhs)
        lhs = _row_major(*contraction_last(*lhs))
        if len(rhs[1].contracting) != 1:
            rhs = _row_major(*contraction_last(*rhs))
    return contract(lhs, rhs, np.int32).astype(np.float32)


def _row_major(x: jax.Array, axes: Axes) -> Operand:
    """A reshape resets the layout. `with_layout_constraint` would too, but cannot be exported."""
    return lax.optimization_barrier(x[None])[0], axes


def _split(x: jax.Array, axes: Axes, parts: int) -> Operand:
    """Cuts the contraction into parts, which become the first batch axis."""
    x, axes = contraction_last(x, axes, parts)
    x = x.reshape(*x.shape[:-1], parts, x.shape[-1] // parts)
    return x, Axes((x.ndim - 2, *axes.batch), axes.free, (x.ndim - 1,))
