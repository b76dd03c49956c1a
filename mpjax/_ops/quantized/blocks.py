"""The operands of the formats that have a scale for each block of a row.

fp4's are first rotated with a Hadamard matrix, which cancels in their product. A trained model's
activations have a few very large features, and fp4 spans only a factor of 12, so each rounds its
neighbours to zero. The rotation spreads it over its block. In the 8-bit formats it gains too little
to pay for a pass over both operands.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from mpjax._formats.quantizers import Quantized, Quantizer, widen
from mpjax._ops.dot_axes import Axes, contraction_last, size_of
from mpjax._ops.quantized.support import carrier

_DIVISOR = 8  # The matrix holds plus and minus its inverse. A square root would not be exact.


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


def rotated_size(quantizer: Quantizer, length: Any) -> int:
    """How many neighbours along a contracting axis `rotate` mixes."""
    return math.gcd(length, quantizer.rotation) if isinstance(length, int) else 1


def rotate(x: jax.Array, axis: int, block: int, platform: str | None) -> jax.Array:
    """Mixes each `block` values along an axis of a bf16 array, and rounds to bf16 again."""
    if block == 1:
        return x
    blocks = x.reshape(*x.shape[:axis], x.shape[axis] // block, block, *x.shape[axis + 1 :])
    if carrier(platform) != x.dtype:
        blocks = widen(blocks)
    signs = [[(-1) ** (i & j).bit_count() for j in range(block)] for i in range(block)]
    hadamard = (np.array(signs) / _DIVISOR).astype(blocks.dtype)
    numbers = ((axis + 1,), (0,)), ((), ())
    rotated = lax.dot_general(blocks, hadamard, numbers, lax.Precision.DEFAULT)
    return jnp.moveaxis(rotated.astype(x.dtype), -1, axis + 1).reshape(x.shape)


def rescaled(product: jax.Array, block: int) -> jax.Array:
    """The product of two rotated operands, without the power of two that they gained."""
    return product if block == 1 else product * (_DIVISOR**2 // block)
