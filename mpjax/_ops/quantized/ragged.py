"""A ragged dot in a quantized format: the matmul of a mixture of experts, and its gradients.

Each expert is quantized as a layer of its own would be, on its own tokens. The exceptions are
scales that hardware could not tell apart: `fp8`'s one for all tokens, and an MX block of tokens
that spans two experts.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from mpjax._formats import Precision
from mpjax._ops.quantized import mx, quantize, rotation
from mpjax._ops.quantized.axes import Axes, operand_axes, size_of
from mpjax._ops.quantized.dot import element_format, fp8_sum_precision
from mpjax._ops.quantized.integer import INT32_TERMS
from mpjax._ops.quantized.support import GPUS, MX

# (tokens, inputs) by (experts, inputs, outputs), and (tokens, inputs) by (tokens, outputs).
_BY_WEIGHTS = lax.RaggedDotDimensionNumbers((((1,), (1,)), ((), ())), [0], [0])
_OVER_TOKENS = lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), [0], [])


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
) -> jax.Array:
    """`lax.ragged_dot_general` with one axis of tokens, which is the ragged one.

    The other arguments are those of `quantized_dot`.
    """
    left, right = operand_axes(lhs.ndim, rhs.ndim, numbers.dot_dimension_numbers)
    experts, recipe = (
        tuple(numbers.rhs_group_dimensions),
        _Recipe(precision, gradient_operand, platform),
    )
    outputs = tuple(axis for axis in right.free if axis not in experts)
    batch = [lhs.shape[axis] for axis in left.batch]
    shape = [*batch, *(lhs.shape[a] for a in left.free), *(rhs.shape[a] for a in outputs)]
    if experts:
        multiply: Callable[..., jax.Array] = recipe.by_weights
        lhs = _merged(lhs, left, left.free, left.contracting)
        rhs = _merged(rhs, right, experts, right.contracting, outputs)
    else:
        multiply, shape = recipe.over_tokens, [group_sizes.shape[-1], *shape]
        lhs = _merged(lhs, left, left.contracting, left.free)
        rhs = _merged(rhs, right, right.contracting, outputs)
    if any(isinstance(size, int) and size == 0 for size in (*lhs.shape, *rhs.shape)):
        return jnp.zeros_like(lhs, out_dtype, shape=shape)

    sizes = jnp.broadcast_to(group_sizes, (*batch, group_sizes.shape[-1]))
    operands = lhs, rhs, sizes.reshape(lhs.shape[0], -1)
    if not batch:
        return multiply(*(x[0] for x in operands)).reshape(shape).astype(out_dtype)
    result = jax.vmap(multiply, out_axes=0 if experts else 1)(*operands)
    return result.reshape(shape).astype(out_dtype)


@dataclasses.dataclass(frozen=True)
class _Recipe:
    precision: Precision
    gradient_operand: int | None
    platform: str | None

    def by_weights(self, x: jax.Array, weights: jax.Array, sizes: jax.Array) -> jax.Array:
        expert, is_routed = _routing(x.shape[0], sizes)
        block = rotation.block_size(self.precision, self.gradient_operand, x.shape[1])
        x = jnp.where(is_routed, x, 0)
        x, weights = (rotation.rotate(each, 1, block, self.platform) for each in (x, weights))
        if self.precision in MX:
            x, weights = self._rounded_in_blocks(x, 0), self._rounded_in_blocks(weights.mT, 1).mT
            result = _ragged_dot(x, weights, sizes, _BY_WEIGHTS)
        else:
            is_whole = self.precision is Precision.FP8
            x, x_scale = self._quantized(x, 0, (0, 1) if is_whole else (1,))
            weights, scales = self._quantized(weights, 1, (1, 2) if is_whole else (1,))
            result = self._narrow_dot(x, weights, sizes, _BY_WEIGHTS) * x_scale * scales[expert, 0]
        return jnp.where(is_routed, rotation.rescaled(result, block), 0)

    def over_tokens(self, lhs: jax.Array, rhs: jax.Array, sizes: jax.Array) -> jax.Array:
        tokens = lhs.shape[0]
        expert, is_routed = _routing(tokens, sizes)
        operands = [jnp.where(is_routed, x, 0) for x in (lhs, rhs)]
        if self.precision in MX:
            lhs, rhs = (
                self._rounded_in_blocks(x.T, slot).T[:tokens] for slot, x in enumerate(operands)
            )
            return _ragged_dot(lhs, rhs, sizes, _OVER_TOKENS)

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
        result = self._narrow_dot(lhs, rhs, sizes, _OVER_TOKENS)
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
            return _ragged_dot(lhs, rhs, sizes, numbers, precision=precision)
        terms = lhs.shape[numbers.dot_dimension_numbers[0][0][0]]
        if self._is_accelerator and isinstance(terms, int) and terms <= INT32_TERMS:
            return _ragged_dot(lhs, rhs, sizes, numbers, np.int32)
        # A longer sum could overflow, and the CPU's int8 kernel takes no ragged dot.
        carrier = quantize.carrier(self.platform)
        return _ragged_dot(lhs.astype(carrier), rhs.astype(carrier), sizes, numbers)

    @property
    def _is_accelerator(self) -> bool:
        return self.platform in (*GPUS, "tpu")


def _ragged_dot(
    lhs: jax.Array,
    rhs: jax.Array,
    sizes: jax.Array,
    numbers: Any,
    dtype: DTypeLike = np.float32,
    precision: Any = lax.Precision.DEFAULT,
) -> jax.Array:
    return lax.ragged_dot_general(lhs, rhs, sizes, numbers, precision, dtype).astype(np.float32)


def _routing(tokens: int, sizes: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each token's expert, and a column that is False for the padding after the last group."""
    is_past = lax.iota(sizes.dtype, tokens)[:, None] >= jnp.cumsum(sizes)[None]
    return is_past[:, :-1].sum(1, dtype=np.int32), ~is_past[:, -1:]


def _merged(x: jax.Array, axes: Axes, *groups: tuple[int, ...]) -> jax.Array:
    """`x` in bf16, with one axis for the batch and one for each group."""
    groups = (axes.batch, *groups)
    shape = [size_of(x.shape, group) for group in groups]
    return x.astype(jnp.bfloat16).transpose(sum(groups, ())).reshape(shape)
