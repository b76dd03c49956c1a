"""Running a kernel that knows no scales on f16 codes, and scaling what it gives.

Attention is linear in its values, and its backward pass in its cotangent, so each may have a scale
for each head. A product of scales can leave f32's range, so they are added as exponents.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mpjax._formats.rounding import F32_BIAS, exponent_of, power_of_two
from mpjax._ops.attention.coded import VALUES_TOP, Coded, by_parts, decoded, for_rows, row_amax
from mpjax._ops.attention.cudnn_call import Call, scale
from mpjax._ops.attention.shortcuts import Shortcut
from mpjax._ops.attention.spec import AttentionSpec, Scale
from mpjax._ops.scaled import encode

_F32 = np.dtype(np.float32)
_OF_ZERO = -1000  # An exponent below any sum of real ones.
_COTANGENT_TOP = 4
_USUAL_FACTOR = 2.0**-3  # Of the scores. It is in their gradient, which the kernel rounds to f16.
# The kernel rounds the scores' gradient, a cotangent times a value, to f16. It keeps bf16's digits
# at least while the cotangents span so many octaves, and they and the values together so many.
_SPAN, _JOINT_SPAN = 12, 16


def shift(spec: AttentionSpec) -> int:
    """The exponent of the queries' scale times the keys', which leaves a kernel a usual factor."""
    return round(math.log2(_USUAL_FACTOR / scale(spec)))


def of_codes(spec: AttentionSpec) -> AttentionSpec:
    """What a kernel computes of the codes."""
    before = Scale(2.0 ** shift(spec)), *spec.before
    return dataclasses.replace(spec, before=before, out_dtype=spec.dtype)


@dataclasses.dataclass(frozen=True)
class UnderScales:
    """`kernel` as a back end whose queries, keys, values, result and cotangent are `Coded`."""

    kernel: Shortcut
    shift: int

    def forward(self, arrays: Sequence[Any]) -> tuple[Coded, jax.Array]:
        result, statistics = self.kernel.forward(_codes(arrays))
        (queries, keys, values), lowest = _exponents(arrays), _exponents(arrays, jnp.min)
        fits = (queries + keys == self.shift) & (jnp.stack([queries, keys, values]) == lowest).all(
            0
        )
        statistics = jnp.where(for_rows(fits, statistics), statistics, jnp.nan)
        return Coded.of(result, power_of_two(values)), statistics

    def backward(
        self, arrays: Sequence[Any], moving: Sequence[int], saved: Any, cotangent: Coded
    ) -> list[Any]:
        """The gradients, by one call if the cotangent's rows share their scales."""
        products = exponent_of(cotangent.scale) + for_rows(_exponents(arrays)[2], cotangent)
        product = _largest(products, arrays, moving)

        def at_once(arrays: Any, saved: Any, cotangent: Coded, product: jax.Array) -> list[Any]:
            return self._gradients(arrays, moving, saved, cotangent.codes, product)

        def in_bands(arrays: Any, saved: Any, cotangent: Coded, _: jax.Array) -> list[Any]:
            return by_parts(of_part, moving, arrays, saved, cotangent)

        def of_part(arrays: Any, saved: Any, cotangent: Coded) -> list[Any]:
            totals = self._sum_of_bands(arrays, moving, saved, decoded(cotangent))
            return [Coded.by_rows(x) if i < 3 else x for i, x in zip(moving, totals, strict=True)]

        is_spread = (products != for_rows(product, products)).any()
        cond = Call(self.kernel.spec, arrays).cond
        found = cond(is_spread, in_bands, at_once, arrays, saved, cotangent, product)
        return [
            x if i < 3 else x.astype(arrays[i].dtype) for i, x in zip(moving, found, strict=True)
        ]

    def _sum_of_bands(
        self, arrays: Sequence[Any], moving: Sequence[int], saved: Any, cotangent: jax.Array
    ) -> list[jax.Array]:
        """The gradients, by a call for each band of rows whose cotangents one scale can hold."""

        def add_band(carry: Any) -> Any:
            is_left, totals = carry
            rest = jnp.where(is_left, cotangent, 0)
            product, shared, is_in_band = _top_band(arrays, moving, rest)
            codes = jnp.where(is_in_band, encode(rest, shared), 0)
            terms = self._gradients(arrays, moving, saved, codes, product)
            return is_left & ~is_in_band, [
                x + decoded(y) for x, y in zip(totals, terms, strict=True)
            ]

        every = jnp.ones((*cotangent.shape[:-1], 1), bool)
        zeros = [jnp.zeros(arrays[i].shape, _F32) for i in moving]
        return lax.while_loop(lambda carry: carry[0].any(), add_band, (every, zeros))[1]

    def _gradients(
        self,
        arrays: Sequence[Any],
        moving: Sequence[int],
        saved: Any,
        cotangent: jax.Array,
        product: jax.Array,
    ) -> list[Any]:
        """`product` is the exponent of the cotangent's scale times that of the values."""
        operands = [
            x.astype(_F32) if i in moving and i >= 3 else x for i, x in enumerate(_codes(arrays))
        ]
        found = self.kernel.backward(operands, moving, (saved[0].codes, saved[1]), cotangent)
        exponents = product - _exponents(arrays)
        return [
            Coded.of(x, power_of_two(exponents[i]))
            if i < 3
            else x * for_rows(power_of_two(product), x)
            for i, x in zip(moving, found, strict=True)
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


def _codes(arrays: Sequence[Any]) -> list[jax.Array]:
    return [*(x.codes for x in arrays[:3]), *arrays[3:]]


def _exponents(arrays: Sequence[Any], extreme: Any = jnp.max) -> jax.Array:
    """Those of the scales of each head's queries, keys and values."""
    rank = arrays[1].ndim - 2
    return jnp.stack([exponent_of(extreme(x.scale, range(rank, x.ndim))) for x in arrays[:3]])
