"""The arguments with which `jax.nn.dot_product_attention` computes an attention in cuDNN."""

import ctypes
import dataclasses
import functools
import math
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mpjax._ops.attention.spec import ABSORBING, AttentionSpec, Band, Block, run_steps

_F32 = np.dtype(np.float32)
LOWEST_BIAS = {"bfloat16": -(2.0**40), "float16": -3e4}  # cuDNN mishandles far lower ones.


class Operands(NamedTuple):
    """Those with a gradient, as (batch, length, heads, depth) and (batch, heads, rows, columns)."""

    queries: jax.Array
    keys: jax.Array
    values: jax.Array
    bias: jax.Array | None


class Rest(NamedTuple):
    """The arrays with no gradient.

    Attributes:
        peak: What was taken off each row of the bias, with the axes of the scores.
    """

    mask: jax.Array | None
    lengths: jax.Array | None
    peak: jax.Array | None


class Call:
    """How the masks of an attention reach cuDNN: as flags, as lengths, or else written out."""

    def __init__(self, spec: AttentionSpec, arrays: Sequence[Any]) -> None:
        self._spec, self._shape = spec, arrays[0].shape
        self._rank, self._width = arrays[1].ndim - 2, arrays[2].shape[-1]
        rows, columns, extras = self._shape[-2], arrays[1].shape[-2], arrays[3:]
        whole, band, condition = Band.whole(rows, columns), spec.band(rows, columns), spec.condition
        # A mask that is the same for all keys only empties rows, which are put right afterwards.
        masks = tuple(i for i in condition.extras if extras[i].shape[-1] != 1)
        self._condition = dataclasses.replace(condition, extras=masks)

        flagged = whole._replace(high=0) if band.high == 0 else whole
        is_plain = not (masks or condition.lengths or spec.has_bias)
        # An earlier cuDNN takes no window beside a bias.
        if band.high == 0 and rows <= columns and (is_plain or version() >= 91002):
            flagged = band
        is_flagged = flagged == whole & (condition.band or whole)
        # cuDNN takes one length for each example. Beside a window, that may leave a row no key.
        varied = [a for i in condition.lengths for a, n in enumerate(extras[i].shape) if n != 1]
        has_only_lengths = is_flagged and not (masks or spec.has_bias) and flagged.low == whole.low
        self._takes_lengths = has_only_lengths and max(varied, default=-1) < self._rank
        self._is_dense = spec.has_bias or not (is_flagged and (is_plain or self._takes_lengths))

        is_by_head = self._takes_lengths and self._rank - 1 in varied
        first_head = self._rank if is_by_head else max(self._rank - 1, 0)
        self.axes = range(first_head), range(first_head, len(self._shape) - 2)  # Batch and heads.
        self.options: dict[str, Any] = {"scale": spec.scale, "is_causal": flagged.high == 0}
        if flagged.low != whole.low:
            self.options["local_window_size"] = (-flagged.low, 0)

        self.depth = padded_depth(arrays)
        # JAX trains only on even lengths.
        self._rows, self._columns = rows + rows % 2, columns + columns % 2
        sees_past_the_keys = flagged.high != 0 or rows > columns
        # At these lengths, Hopper's backward kernel scores 64 more keys as zero, and gives NaN
        # beside low logits: https://github.com/NVIDIA/cudnn-frontend/pull/628
        if self._columns % 128 == 64 and (self._is_dense or sees_past_the_keys):
            self._columns += 64
        self._sees_added_key = sees_past_the_keys and self._columns > columns

    def arguments(self, *arrays: jax.Array) -> tuple[Operands, Rest]:
        queries, keys, values, *extras = arrays
        block, columns = Block.whole(arrays), keys.shape[-2]
        bias = mask = lengths = peak = None
        allowed = self._condition.dense(block) if self._is_dense else None
        if self._spec.has_bias:
            offsets, peak = self._offsets(block, allowed)
            lowest = LOWEST_BIAS[self._spec.dtype.name]
            offsets = jnp.maximum(offsets, lowest).astype(self._spec.dtype)
            bias = self._like_scores(offsets, columns, lowest)
            queries = jnp.where(abs(peak) >= -ABSORBING, 0, queries)  # The row has lost its scores.
        elif allowed is not None:
            # cuDNN gives NaN for a row with no key, which is put right afterwards anyway.
            allowed = lax.broadcast_to_rank(allowed, queries.ndim)
            mask = self._like_scores(allowed | ~allowed.any(-1, keepdims=True), columns, False)
        elif self._condition.lengths or self._sees_added_key:
            given = (extras[i] for i in self._condition.lengths)
            least = functools.reduce(jnp.minimum, given, jnp.int32(columns))
            shape = (*self._shape[: len(self.axes[0])], *[1] * (len(self.axes[1]) + 2))
            lengths = jnp.broadcast_to(jnp.maximum(least, 1), shape).reshape(-1)
        keys, values = (self._to_cudnn(x, self._columns) for x in (keys, values))
        return Operands(self.like_queries(queries), keys, values, bias), Rest(mask, lengths, peak)

    def like_queries(self, x: jax.Array) -> jax.Array:
        return self._to_cudnn(x, self._rows)

    def read(self, result: jax.Array, statistics: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The kernel's results, in the axes of the queries."""
        rows = self._shape[:-1]
        result = result[:, : rows[-1], :, : self._width].swapaxes(1, 2).reshape(*rows, self._width)
        return result, statistics[..., : rows[-1]].reshape(rows)

    def like_statistics(self, x: jax.Array) -> jax.Array:
        return _padded(x.reshape(*self._sizes(self._shape), -1), {2: self._rows})

    def cond(
        self, is_rare: jax.Array, rare: Callable[..., Any], usual: Callable[..., Any], *args: Any
    ) -> Any:
        """`lax.cond`, whose arrays cross its edge flat, in the order in which the kernel has them.

        XLA would give them the layout that suits the rare branch, and transpose them in each step.
        """
        place, shapes = len(self.axes[0]), []

        def order(shape: Sequence[int]) -> list[int]:
            axes = list(range(len(shape)))
            if len(shape) >= self._rank + 2 and shape[-1] <= self.depth:
                axes.insert(place, axes.pop(-2))
            return axes

        def flat(x: jax.Array) -> jax.Array:
            return x.transpose(order(x.shape)).ravel()

        def shaped(x: jax.Array, like: jax.Array) -> jax.Array:
            axes = order(like.shape)
            return x.reshape([like.shape[axis] for axis in axes]).transpose(np.argsort(axes))

        def run(branch: Callable[..., Any], leaves: Any) -> Any:
            shapes.append(branch(*jax.tree.map(shaped, leaves, args)))
            return jax.tree.map(flat, shapes[-1])

        rare, usual = (functools.partial(run, branch) for branch in (rare, usual))
        # Without barriers, XLA moves the reshapes into the branches.
        leaves = jax.tree.map(lambda x: lax.optimization_barrier(flat(x)), args)
        found = lax.cond(is_rare, rare, usual, leaves)
        return jax.tree.map(shaped, found, shapes[-1])

    def _offsets(self, block: Block, allowed: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        """All steps but the scale as one bias, less each row's largest entry, and that entry.

        cuDNN takes the bias in 16 bits, whose rounding is finest at zero.
        """
        offsets = run_steps(self._spec.other_steps, jnp.zeros((1,) * len(self._shape), _F32), block)
        if allowed is not None:
            offsets = jnp.where(lax.broadcast_to_rank(allowed, offsets.ndim), offsets, -jnp.inf)
        peak = lax.stop_gradient(offsets.max(-1, keepdims=True))
        return jnp.where(peak == -jnp.inf, 0, offsets - peak), peak

    def _sizes(self, shape: Sequence[int]) -> tuple[int, int]:
        first_head = len(self.axes[0])
        return math.prod(shape[:first_head]), math.prod(shape[first_head:-2])

    def _to_cudnn(self, x: jax.Array, length: int) -> jax.Array:
        x = x.astype(self._spec.dtype).reshape(*self._sizes(x.shape), *x.shape[-2:]).swapaxes(1, 2)
        return _padded(x, {1: length, 3: self.depth})

    def _like_scores(self, x: jax.Array, columns: int, masked: Any) -> jax.Array:
        """As (batch or 1, heads or 1, rows, columns). An added row may see the real keys."""
        shape = [
            self._shape[axis] if size != 1 else 1
            for axes, size in zip(self.axes, self._sizes(x.shape), strict=True)
            for axis in axes
        ]
        x = jnp.broadcast_to(x, (*shape, self._shape[-2], columns))
        x = _padded(x.reshape(*self._sizes(x.shape), -1, columns), {3: self._columns}, masked)
        return _padded(x, {2: self._rows}, not masked)


def padded_depth(arrays: Sequence[Any]) -> int:
    """JAX takes keys and values of one size, and cuDNN a multiple of 8. Zeros change nothing."""
    return -(-max(x.shape[-1] for x in arrays[:3]) // 8) * 8


def _padded(x: jax.Array, sizes: dict[int, int], value: Any = 0) -> jax.Array:
    widths = [(0, sizes.get(axis, size) - size, 0) for axis, size in enumerate(x.shape)]
    return lax.pad(x, np.asarray(value, x.dtype), widths) if np.any(widths) else x


def version() -> int:
    """That of the cuDNN which JAX has loaded, such as 91002, or else 0. JAX does not tell it."""
    try:
        return int(ctypes.CDLL("libcudnn.so.9", getattr(os, "RTLD_NOLOAD", 0)).cudnnGetVersion())
    except OSError:
        return 0
