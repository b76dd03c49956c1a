"""The operands of an f16 attention, as codes under a power-of-two scale for each row.

A kernel takes one scale for a head. So each row that fits its head's scale takes it, and the codes
go to the kernel as they are. Any other row keeps its digits under its own, and shows by that.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mpjax._formats.rounding import inverse
from mpjax._ops.scaled import LARGEST_CODE, amax, encode, scale_for

# The exponent below which a head's values are kept. It leaves room for the backward pass's sums.
VALUES_TOP = 6
# The least that a row's largest code may be, so that it and its gradient keep their digits.
_LEAST_VALUE, _LEAST_FACTOR = 2.0 ** (VALUES_TOP - 13), 2.0**-10


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Coded:
    """The values `codes * scale`. The scale has their shape, but for a last axis of size 1."""

    codes: jax.Array
    scale: jax.Array

    @classmethod
    def by_rows(cls, x: jax.Array) -> "Coded":
        scale = scale_for(row_amax(x))
        return cls(encode(x, scale), scale)

    @classmethod
    def under(cls, shared: jax.Array, x: jax.Array, fits: jax.Array) -> "Coded":
        """`x` under the scale `shared` in the rows where that fits."""
        scale = jnp.where(fits, shared, scale_for(row_amax(x)))
        return cls(encode(x, scale), scale)

    @classmethod
    def of(cls, codes: jax.Array, shared: jax.Array) -> "Coded":
        """`codes` under a scale for each head."""
        return cls(codes, jnp.broadcast_to(for_rows(shared, codes), (*codes.shape[:-1], 1)))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    @property
    def ndim(self) -> int:
        return self.codes.ndim


def decoded(x: Any) -> Any:
    return x.codes.astype(np.float32) * x.scale if isinstance(x, Coded) else x


def row_amax(x: jax.Array) -> jax.Array:
    return amax(x, [x.ndim - 1])


def for_rows(of_heads: jax.Array, x: Any) -> jax.Array:
    """An array with only the batch's axes, lined up with `x`."""
    return jnp.expand_dims(of_heads, range(of_heads.ndim, x.ndim))


def by_parts(fn: Callable[..., Any], moving: Sequence[int], arrays: Any, *others: Any) -> Any:
    """`fn(arrays, *others)`, a slice of the longest batch axis at a time.

    It is for a rare branch that decodes its operands, and would else set the step's peak memory.
    A bias's gradient is summed over the batch, so with one of those it runs whole.
    """
    batch = arrays[1].shape[:-2]
    is_known = all(isinstance(size, int) for size in batch)
    if not is_known or math.prod(batch) < 2 or any(i >= 3 for i in moving):
        return fn(arrays, *others)
    axis = batch.index(max(batch))

    def on_part(index: jax.Array) -> Any:
        def cut(x: jax.Array) -> jax.Array:
            return x if x.shape[axis] == 1 else lax.dynamic_index_in_dim(x, index, axis)

        return fn(*jax.tree.map(cut, (arrays, *others)))

    parts = lax.map(on_part, lax.iota(np.int32, batch[axis]))
    return jax.tree.map(lambda x: jnp.moveaxis(x.squeeze(axis + 1), 0, axis), parts)


def for_a_kernel(arrays: Sequence[jax.Array], shift: int) -> list[Coded]:
    """The codes of the queries, keys and values.

    A kernel's factor for the scores is static, so the first two scales multiply to `2**shift`.
    """
    rows, rank, half = [row_amax(x) for x in arrays], arrays[1].ndim - 2, 2 ** (shift / 2)
    queries, keys, values = (x.max(range(rank, x.ndim), initial=0) for x in rows)
    # Beside an operand of zeros, the other one's codes are near 1.
    roots = [
        jnp.where(own > 0, jnp.sqrt(own), jnp.where(other > 0, half * lax.rsqrt(other), 1))
        for own, other in ((queries, keys), (keys, queries))
    ]
    balance = scale_for(half * roots[0] / roots[1], 2**0.5)
    rest = scale_for(inverse(balance) * 2.0**shift, 2**0.5)
    scales = balance, rest, scale_for(values, 2**VALUES_TOP)

    def coded(x: jax.Array, largest: jax.Array, scale: jax.Array, least: float) -> Coded:
        code = largest * for_rows(inverse(scale), x)
        fits = (largest == 0) | ((code >= least) & (code < LARGEST_CODE))
        return Coded.under(for_rows(scale, x), x, fits)

    return list(map(coded, arrays, rows, scales, (_LEAST_FACTOR, _LEAST_FACTOR, _LEAST_VALUE)))
