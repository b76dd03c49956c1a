"""A ragged dot in a quantized format: the matmul of a mixture of experts, and its gradients.

Each expert is quantized as a layer of its own would be, on its own tokens. The exceptions are
scales that hardware could not tell apart: a tensor's one for all tokens, and a block of tokens
that spans two experts.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from mpjax._formats import Precision
from mpjax._formats.quantizers import Quantizer, Shared
from mpjax._ops.dot_axes import Axes, size_of
from mpjax._ops.quantized import blocks
from mpjax._ops.quantized.dot import INT32_TERMS, fp8_sum_precision
from mpjax._ops.quantized.support import ACCELERATORS, carrier, quantizers_of
from mpjax._ops.ragged import (
    BY_WEIGHTS,
    OVER_ROWS,
    Tiled,
    can_be_tiled,
    has_transposed_weights,
    on_matrices,
)


def quantized_ragged_dot(
    lhs: jax.Array,
    rhs: jax.Array,
    group_sizes: jax.Array,
    numbers: lax.RaggedDotDimensionNumbers,
    *,
    precision: Precision,
    gradient_operand: int | None,
    out_dtype: DTypeLike,
    platform: str | None,
    is_partitioned: bool = False,
) -> jax.Array:
    """`lax.ragged_dot_general` with one axis of tokens, which is the ragged one.

    `is_partitioned` is that of `Tiled`. The other arguments are those of `quantized_dot`.
    """
    if any(isinstance(size, int) and size == 0 for size in (*lhs.shape, *rhs.shape)):
        dot = functools.partial(lax.ragged_dot_general, ragged_dot_dimension_numbers=numbers)
        shape = jax.eval_shape(dot, lhs, rhs.astype(lhs.dtype), group_sizes).shape
        return jnp.zeros_like(lhs, out_dtype, shape=shape)
    quantizers = quantizers_of(precision, gradient_operand, platform)
    recipe = _Recipe(
        quantizers, has_transposed_weights(rhs.ndim, numbers), is_partitioned, platform
    )
    operands = lhs.astype(jnp.bfloat16), rhs.astype(jnp.bfloat16), group_sizes
    return on_matrices(recipe.by_weights, recipe.over_tokens, operands, numbers).astype(out_dtype)


@dataclasses.dataclass(frozen=True)
class _Recipe:
    quantizers: list[Quantizer]
    is_transposed: bool
    is_partitioned: bool
    platform: str | None

    def by_weights(self, x: jax.Array, weights: jax.Array, sizes: jax.Array) -> jax.Array:
        expert, is_routed = _routing(x.shape[0], sizes)
        block = blocks.rotated_size(self.quantizers[0], x.shape[1])
        x = jnp.where(is_routed, x, 0)
        x, weights = (blocks.rotate(each, 1, block, self.platform) for each in (x, weights))
        x, x_scale = self._quantized(x, 0, Axes((), (0,), (1,)))
        weights, scales = self._quantized(weights, 1, Axes((0,), (2,), (1,)))
        result = self._narrow_dot(x, weights, sizes, BY_WEIGHTS) * x_scale
        result = result * jnp.take(scales[:, 0], expert, axis=0, mode="clip")
        return jnp.where(is_routed, blocks.rescaled(result, block), 0)

    def over_tokens(self, lhs: jax.Array, rhs: jax.Array, sizes: jax.Array) -> jax.Array:
        tokens = lhs.shape[0]
        expert, is_routed = _routing(tokens, sizes)
        operands = [jnp.where(is_routed, x, 0) for x in (lhs, rhs)]

        def within_experts(magnitude: jax.Array) -> jax.Array:
            largest = jax.ops.segment_max(magnitude, expert, len(sizes), indices_are_sorted=True)
            return largest[expert]

        (lhs, lhs_scale), (rhs, rhs_scale) = (
            self._quantized(x, slot, Axes((), (1,), (0,)), within_experts)
            for slot, x in enumerate(operands)
        )
        first = jnp.cumsum(sizes) - sizes
        take = functools.partial(jnp.take, indices=first, axis=0, mode="clip")
        result = self._narrow_dot(lhs, rhs, sizes, OVER_ROWS)
        result = result * take(lhs_scale)[:, :, None] * take(rhs_scale)[:, None]
        return jnp.where(sizes[:, None, None] > 0, result, 0)

    def _quantized(
        self, x: jax.Array, slot: int, axes: Axes, row: Shared | None = None
    ) -> tuple[jax.Array, jax.Array]:
        quantizer = self.quantizers[slot]
        if quantizer.block:  # XLA has no ragged dot that takes block scales.
            quantized, _ = blocks.quantize(x, axes, quantizer)
            values = blocks.multiplied_out(quantized, self.platform)
            values = values[..., : size_of(x.shape, axes.contracting)]
            return jnp.moveaxis(values, -1, axes.contracting[0]), quantized.scale
        values, scale, _ = quantizer(x, (quantizer.by_row and row) or axes.scaled_by(quantizer))
        return values.astype(quantizer.dtype) if self.platform in ACCELERATORS else values, scale

    def _narrow_dot(self, lhs: jax.Array, rhs: jax.Array, sizes: jax.Array, numbers: Any) -> Any:
        terms = lhs.shape[numbers.dot_dimension_numbers[0][0][0]]
        dtype: DTypeLike = np.float32
        precision: Any = lax.Precision.DEFAULT
        if lhs.dtype != np.int8:
            precision = precision if self.quantizers[0].block else fp8_sum_precision(self.platform)
        elif self.platform in ACCELERATORS and isinstance(terms, int) and terms <= INT32_TERMS:
            dtype = np.int32
        else:  # A longer sum could overflow, and the CPU's int8 kernel takes no ragged dot.
            lhs, rhs = (x.astype(carrier(self.platform)) for x in (lhs, rhs))

        def dot(lhs: jax.Array, rhs: jax.Array, numbers: Any, dtype: DTypeLike) -> jax.Array:
            return lax.dot_general(lhs, rhs, numbers, precision, dtype)

        if can_be_tiled(self.platform, (lhs, rhs, sizes), numbers):
            tiled = Tiled(dot, dtype, self.is_transposed, self.is_partitioned, self.platform)
            product = tiled.by_weights if numbers is BY_WEIGHTS else tiled.over_rows
            return product(lhs, rhs, sizes).astype(np.float32)
        return lax.ragged_dot_general(lhs, rhs, sizes, numbers, precision, dtype).astype(np.float32)


def _routing(tokens: int, sizes: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each token's expert, and a column that is False for the padding after the last group."""
    is_past = lax.iota(sizes.dtype, tokens)[:, None] >= jnp.cumsum(sizes)[None]
    return is_past[:, :-1].sum(1, dtype=np.int32), ~is_past[:, -1:]
