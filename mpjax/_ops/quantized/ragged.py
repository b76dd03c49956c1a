"""A ragged dot in a quantized format: the matmul of a mixture of experts, and its gradients.

Each expert is quantized as a layer of its own would be, on its own tokens. The exceptions are
scales that hardware could not tell apart: `fp8`'s one for all tokens, and an MX block of tokens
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
from mpjax._ops.quantized import mx, quantize, rotation
from mpjax._ops.quantized.dot import element_format, fp8_sum_precision
from mpjax._ops.quantized.integer import INT32_TERMS
from mpjax._ops.quantized.support import GPUS, MX
from mpjax._ops.ragged import BY_WEIGHTS, OVER_ROWS, Tiled, gains_from_tiles, on_matrices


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
    recipe = _Recipe(precision, gradient_operand, platform, is_partitioned)
    operands = lhs.astype(jnp.bfloat16), rhs.astype(jnp.bfloat16), group_sizes
    return on_matrices(recipe.by_weights, recipe.over_tokens, operands, numbers).astype(out_dtype)


@dataclasses.dataclass(frozen=True)
class _Recipe:
    precision: Precision
    gradient_operand: int | None
    platform: str | None
    is_partitioned: bool

    def by_weights(self, x: jax.Array, weights: jax.Array, sizes: jax.Array) -> jax.Array:
        expert, is_routed = _routing(x.shape[0], sizes)
        block = rotation.block_size(self.precision, self.gradient_operand, x.shape[1])
        x = jnp.where(is_routed, x, 0)
        x, weights = (rotation.rotate(each, 1, block, self.platform) for each in (x, weights))
        if self.precision in MX:
            x, weights = self._rounded_in_blocks(x, 0), self._rounded_in_blocks(weights.mT, 1).mT
            result = self._dot(x, weights, sizes, BY_WEIGHTS)
        else:
            is_whole = self.precision is Precision.FP8
            x, x_scale = self._quantized(x, 0, (0, 1) if is_whole else (1,))
            weights, scales = self._quantized(weights, 1, (1, 2) if is_whole else (1,))
            result = self._narrow_dot(x, weights, sizes, BY_WEIGHTS) * x_scale * scales[expert, 0]
        return jnp.where(is_routed, rotation.rescaled(result, block), 0)

    def over_tokens(self, lhs: jax.Array, rhs: jax.Array, sizes: jax.Array) -> jax.Array:
        tokens = lhs.shape[0]
        expert, is_routed = _routing(tokens, sizes)
        operands = [jnp.where(is_routed, x, 0) for x in (lhs, rhs)]
        if self.precision in MX:
            lhs, rhs = (
                self._rounded_in_blocks(x.T, slot).T[:tokens] for slot, x in enumerate(operands)
            )
            return self._dot(lhs, rhs, sizes, OVER_ROWS)

        def within_experts(magnitude: jax.Array) -> jax.Array:
            largest = jax.ops.segment_max(magnitude, expert, len(sizes), indices_are_sorted=True)
            return largest[expert]

        is_whole = self.precision is Precision.FP8
        (lhs, lhs_scale), (rhs, rhs_scale) = (
            self._quantized(x, slot, (0, 1) if is_whole else within_experts)
            for slot, x in enumerate(operands)
        )
        first = jnp.cumsum(sizes) - sizes
        take = functools.partial(jnp.take, indices=first, axis=0, mode="clip")
        result = self._narrow_dot(lhs, rhs, sizes, OVER_ROWS)
        result = result * take(lhs_scale)[:, :, None] * take(rhs_scale)[:, None]
        return jnp.where(sizes[:, None, None] > 0, result, 0)

    def _quantized(
        self, x: jax.Array, slot: int, shared: quantize.Shared
    ) -> tuple[jax.Array, jax.Array]:
        if self.precision is Precision.INT8:
            return quantize.to_int8(x, shared)
        fmt = element_format(self.precision, slot == self.gradient_operand, self.platform)
        values, scale = quantize.to_float(x, shared, fmt)
        return values.astype(fmt.dtype) if self._is_accelerator else values, scale

    def _rounded_in_blocks(self, x: jax.Array, slot: int) -> jax.Array:
        """XLA has no ragged dot that takes block scales, so they are multiplied back in."""
        fmt = element_format(self.precision, slot == self.gradient_operand, self.platform)
        return mx.rounded(x, fmt, mx.may_clip(self.precision, self.gradient_operand), self.platform)

    def _narrow_dot(self, lhs: jax.Array, rhs: jax.Array, sizes: jax.Array, numbers: Any) -> Any:
        if self.precision is not Precision.INT8:
            precision = fp8_sum_precision(self.platform)
            return self._dot(lhs, rhs, sizes, numbers, precision=precision)
        terms = lhs.shape[numbers.dot_dimension_numbers[0][0][0]]
        if self._is_accelerator and isinstance(terms, int) and terms <= INT32_TERMS:
            return self._dot(lhs, rhs, sizes, numbers, np.int32)
        # A longer sum could overflow, and the CPU's int8 kernel takes no ragged dot.
        carrier = quantize.carrier(self.platform)
        return self._dot(lhs.astype(carrier), rhs.astype(carrier), sizes, numbers)

    @property
    def _is_accelerator(self) -> bool:
        return self.platform in (*GPUS, "tpu")

    def _dot(
        self,
        lhs: jax.Array,
        rhs: jax.Array,
        sizes: jax.Array,
        numbers: Any,
        dtype: DTypeLike = np.float32,
        precision: Any = lax.Precision.DEFAULT,
    ) -> jax.Array:
        def dot(lhs: jax.Array, rhs: jax.Array, numbers: Any, dtype: DTypeLike) -> jax.Array:
            return lax.dot_general(lhs, rhs, numbers, precision, dtype)

        if gains_from_tiles(self.platform, (lhs, rhs, sizes), numbers):
            tiled = Tiled(dot, dtype, self.is_partitioned)
            product = tiled.by_weights if numbers is BY_WEIGHTS else tiled.over_rows
            return product(lhs, rhs, sizes).astype(np.float32)
        return lax.ragged_dot_general(lhs, rhs, sizes, numbers, precision, dtype).astype(np.float32)


def _routing(tokens: int, sizes: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each token's expert, and a column that is False for the padding after the last group."""
    is_past = lax.iota(sizes.dtype, tokens)[:, None] >= jnp.cumsum(sizes)[None]
    return is_past[:, :-1].sum(1, dtype=np.int32), ~is_past[:, -1:]
