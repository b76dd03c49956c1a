"""The MX formats, which have one power-of-two scale for each block of 32 values."""

import jax
from jax import lax
from jax.typing import DTypeLike

from mpjax._formats import Format, Precision
from mpjax._ops.quantized import quantize
from mpjax._ops.quantized.axes import Axes, Operand, contract, contraction_last, size_of

BLOCK = 32


def dot(
    operands: list[Operand],
    formats: list[Format],
    dtype: DTypeLike,
    platform: str | None,
    is_native: bool,
    may_clip: bool,
) -> jax.Array:
    """The matmul of two bf16 operands, by XLA's block-scaled one if `is_native`."""
    terms = size_of(operands[0][0].shape, operands[0][1].contracting)
    block = terms if isinstance(terms, int) and 0 < terms < BLOCK else BLOCK
    operands = [contraction_last(x, axes, block) for x, axes in operands]
    quantized = [
        to_blocks(x, block, fmt, may_clip) for (x, _), fmt in zip(operands, formats, strict=True)
    ]
    # An exported `scaled_dot` of symbolic sizes cannot be called.
    is_static = all(isinstance(size, int) for x, _ in operands for size in x.shape)
    if block == BLOCK and is_native and is_static:
        return _block_scaled_dot(operands, quantized, formats, dtype)
    lhs, rhs = (
        ((values * scale).reshape(x.shape).astype(quantize.carrier(platform)), axes)
        for (x, axes), (values, scale) in zip(operands, quantized, strict=True)
    )
    return contract(lhs, rhs, dtype)


def may_clip(precision: Precision, gradient_operand: int | None) -> bool:
    """Finer steps pay for a clipped value only in fp4, and clipping would bias a gradient."""
    return precision is Precision.MXFP4 and gradient_operand is None


def rounded(x: jax.Array, fmt: Format, may_clip: bool, platform: str | None) -> jax.Array:
    """`x` quantized along its last axis, which is padded, with the scales multiplied back in."""
    x, _ = contraction_last(x, Axes((), tuple(range(x.ndim - 1)), (x.ndim - 1,)), BLOCK)
    values, scale = to_blocks(x, BLOCK, fmt, may_clip)
    return (values * scale).reshape(x.shape).astype(quantize.carrier(platform))


def to_blocks(x: jax.Array, block: int, fmt: Format, may_clip: bool) -> tuple[jax.Array, jax.Array]:
    """The values in `fmt` of each block along the last axis, held as f32, and its scale."""
    blocks = x.reshape(*x.shape[:-1], x.shape[-1] // block, block)
    return (quantize.to_closest_float if may_clip else quantize.to_float)(blocks, (-1,), fmt)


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
        scales.append(quantize.to_e8m0(scale).reshape(*rows, x.shape[-1] // BLOCK))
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
