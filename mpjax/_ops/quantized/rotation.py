"""Rotating both operands of a matmul with a Hadamard matrix, which cancels in their product.

A trained model's activations have a few very large features, and fp4 spans only a factor of 12, so
each rounds its neighbours to zero. The rotation spreads it over its block. In the 8-bit formats it
gains too little to pay for a pass over both operands.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mpjax._formats.quantizers import Quantizer, widen
from mpjax._ops.quantized.support import carrier

_DIVISOR = 8  # The matrix holds plus and minus its inverse. A square root would not be exact.


def block_size(quantizer: Quantizer, length: Any) -> int:
    """How many neighbours along a contracting axis are mixed."""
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
