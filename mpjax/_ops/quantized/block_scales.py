"""The matmul of the formats that have a scale for each block of a row."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from mpjax._formats.quantizers import Quantized, Quantizer
from mpjax._ops.dot_axes import Axes, contraction_last, size_of
from mpjax._ops.quantized.support import carrier


def quantize(x: jax.Array, axes: Axes, quantizer: Quantizer) -> tuple[Quantized, Axes]:
    """`x` as (*batch, *free, blocks, block), and its axes once the last two are merged again."""
    terms = size_of(x.shape, axes.contracting)
    block = terms if isinstance(terms, int) and 0 < terms < quantizer.block else quantizer.block
    x, axes = contraction_last(x, axes, block)
    x = x.reshape(*x.shape[:-1], x.shape[-1] // block, block)
    values, scale, block_scales = quantizer(x, tuple(range(len(axes.batch), x.ndim)))
    return Quantized(values, scale[..., 0], block_scales), axes


def multiplied_out(x: Quantized, platform: str | None) -> jax.Array:
    """The values times their blocks' scales, which is exact."""
    return lax.collapse(x.values * x.block_scales, x.values.ndim - 2).astype(carrier(platform))


def fit_scaled_dot(x: Quantized, quantizer: Quantizer) -> bool:
    """An exported `scaled_dot` of symbolic sizes cannot be called."""
    shape = x.values.shape
    return all(isinstance(size, int) for size in shape) and shape[-1] == quantizer.block


def scaled_dot(
    operands: list[tuple[Quantized, Axes]], quantizers: list[Quantizer], dtype: DTypeLike
) -> jax.Array:
    """Hands the operands to XLA, which multiplies them in bf16 where it has no kernel for them."""
    values, scales = [], []
    for ((narrow, _, scale), axes), quantizer in zip(operands, quantizers, strict=True):
        rows = size_of(narrow.shape, axes.batch), size_of(narrow.shape, axes.free)
        *_, blocks, block = narrow.shape
        values.append(narrow.reshape(*rows, blocks * block).astype(quantizer.dtype))
        scales.append(_narrowed(scale, quantizer.scale_dtype).reshape(*rows, blocks))
    product = lax.scaled_dot(
        values[0],
        values[1],
        lhs_scale=scales[0],
        rhs_scale=scales[1],
        dimension_numbers=(((2,), (2,)), ((0,), (0,))),
        preferred_element_type=dtype,
    )
    (lhs, _), (rhs, right) = operands
    return product.reshape(lhs.values.shape[:-2] + rhs.values.shape[len(right.batch) : -2])


def _narrowed(scale: jax.Array, dtype: DTypeLike) -> jax.Array:
    if dtype != jnp.float8_e8m0fnu:
        return scale.astype(dtype)
    exponent = lax.bitcast_convert_type(scale, np.int32) >> 23  # Infinity becomes NaN.
    return lax.bitcast_convert_type(exponent.astype(np.uint8), dtype)
