"""Running a kernel that knows no scales on f16 codes, under a power-of-two scale for each row.

A kernel takes one scale for a head. So each row that fits its head's scale takes it, and the codes
go to the kernel as they are. Any other row keeps its digits under its own, and shows by that.

Attention is linear in its values, and its backward pass in its cotangent, so each may have a scale
for each head. A product of scales can leave f32's range, so they are added as exponents.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mpjax._formats.rounding import F32_BIAS, exponent_of, inverse, power_of_two
from mpjax._ops.attention.cudnn_call import Call
from mpjax._ops.attention.spec import AttentionSpec, BackEnd, Scale
from mpjax._ops.scaled import LARGEST_CODE, amax, encode, scale_for

# The exponent below which a head's values are kept. It leaves room for the backward pass's sums.
VALUES_TOP = 6
# The least that a row's largest code may be, so that it and its gradient keep their digits.
_LEAST_VALUE, _LEAST_FACTOR = 2.0 ** (VALUES_TOP - 13), 2.0**-10
_F32 = np.dtype(np.float32)
_OF_ZERO = -1000  # An exponent below any sum of real ones.
_COTANGENT_TOP = 4
_USUAL_FACTOR = 2.0**-3  # Of the scores. It is in their gradient, which the kernel rounds to f16.
# The kernel rounds the scores' gradient, a cotangent times a value, to f16. It keeps bf16's digits
# at least while the cotangents span so many octaves, and they and the values together so many.
_SPAN, _JOINT_SPAN = 12, 16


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


def shift(spec: AttentionSpec) -> int:
    """The exponent of the queries' scale times the keys', which leaves a kernel a usual factor."""
    return round(math.log2(_USUAL_FACTOR / spec.scale))


def of_codes(spec: AttentionSpec) -> AttentionSpec:
    """What a kernel computes of the codes."""
    before = Scale(2.0 ** shift(spec)), *spec.before
    return dataclasses.replace(spec, before=before, out_dtype=spec.dtype)


@dataclasses.dataclass(frozen=True)
class UnderScales:
    """`kernel` as a back end whose queries, keys, values, result and cotangent are `Coded`."""

    kernel: BackEnd
    shift: int

    def forward(self, arrays: Sequence[Any]) -> tuple[Coded, jax.Array]:
        result, statistics = self.kernel.forward([*(x.codes for x in arrays[:3]), *arrays[3:]])
        (queries, keys, values), lowest = _exponents(arrays), _exponents(arrays, jnp.min)
        fits = queries + keys == self.shift
        fits &= (jnp.stack([queries, keys, values]) == lowest).all(0)
        statistics = jnp.where(for_rows(fits, statistics), statistics, jnp.nan)
        return Coded.of(result, power_of_two(values)), statistics

    def backward(
        self, arrays: Sequence[Any], moving: Sequence[int], saved: Any, cotangent: Coded
    ) -> list[Any]:
        """The gradients, by one call if the cotangent's rows share their scales."""
        products = exponent_of(cotangent.scale) + for_rows(_exponents(arrays)[2], cotangent)
        product = _largest(products, arrays, moving)

        def at_once(arrays: Any, saved: Any, cotangent: Coded, product: jax.Array) -> list[Any]:
            """`product` is the exponent of the cotangent's scale times that of the values."""
            own = [x.codes for x in arrays[:3]]
            own += (x.astype(_F32) if i in moving else x for i, x in enumerate(arrays[3:], 3))
            found = self.kernel.backward(own, moving, (saved[0].codes, saved[1]), cotangent.codes)
            exponents = product - _exponents(arrays)
            return [
                Coded.of(x, power_of_two(exponents[i]))
                if i < 3
                else x * for_rows(power_of_two(product), x)
                for i, x in zip(moving, found, strict=True)
            ]

        def in_bands(arrays: Any, saved: Any, cotangent: Coded) -> list[Any]:
            """By a call for each band of rows whose cotangents one scale can hold."""

            def add_band(carry: Any) -> Any:
                is_left, totals = carry
                rest = jnp.where(is_left, wide, 0)
                product, shared, is_in_band = _top_band(arrays, moving, rest)
                band = Coded(jnp.where(is_in_band, encode(rest, shared), 0), shared)
                terms = zip(totals, at_once(arrays, saved, band, product), strict=True)
                return is_left & ~is_in_band, [x + decoded(y) for x, y in terms]

            wide, every = decoded(cotangent), jnp.ones((*cotangent.shape[:-1], 1), bool)
            zeros = [jnp.zeros(arrays[i].shape, _F32) for i in moving]
            _, totals = lax.while_loop(lambda carry: carry[0].any(), add_band, (every, zeros))
            return [Coded.by_rows(x) if i < 3 else x for i, x in zip(moving, totals, strict=True)]

        def rare(*operands: Any) -> list[Any]:
            return by_parts(in_bands, moving, *operands[:-1])

        is_spread = (products != for_rows(product, products)).any()
        cond = Call(self.kernel.spec, arrays).cond
        found = cond(is_spread, rare, at_once, arrays, saved, cotangent, product)
        return [
            x if i < 3 else x.astype(arrays[i].dtype) for i, x in zip(moving, found, strict=True)
        ]


def coded_cotangent(arrays: Sequence[Any], moving: Sequence[int], cotangent: jax.Array) -> Coded:
    _, shared, is_in_band = _top_band(arrays, moving, cotangent)
    return Coded.under(shared, cotangent, is_in_band)


def _top_band(
    arrays: Sequence[Any], moving: Sequence[int], cotangent: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The exponent of the largest cotangents' scale times the values', that scale, and its rows."""
    largest, values = row_amax(cotangent), _exponents(arrays)[2]
    sizes = jnp.where(largest > 0, exponent_of(largest) + for_rows(values, largest), _OF_ZERO)
    top = _largest(sizes, arrays, moving)
    of_values = row_amax(arrays[2].codes)
    least = exponent_of(of_values.min((-2, -1), where=of_values > 0, initial=2**VALUES_TOP))
    span = jnp.clip(_JOINT_SPAN - (VALUES_TOP - least), 1, _SPAN)
    is_in_band = (largest == 0) | (sizes > for_rows(top - span, sizes))
    product = top + 1 - _COTANGENT_TOP
    shared = power_of_two(jnp.clip(product - values, 1 - F32_BIAS, F32_BIAS - 1))
    return product, for_rows(shared, cotangent), is_in_band


def _largest(rows: jax.Array, arrays: Sequence[Any], moving: Sequence[int]) -> jax.Array:
    """Of each head, or of all the heads over which the kernel sums a bias's gradient."""
    rank = arrays[1].ndim - 2
    shared = {axis for i in moving if i >= 3 for axis in range(rank) if arrays[i].shape[axis] == 1}
    return rows.max(range(rank, rows.ndim)).max(sorted(shared), keepdims=True)


def _exponents(arrays: Sequence[Any], extreme: Any = jnp.max) -> jax.Array:
    """Those of the scales of each head's queries, keys and values."""
    rank = arrays[1].ndim - 2
    return jnp.stack([exponent_of(extreme(x.scale, range(rank, x.ndim))) for x in arrays[:3]])
