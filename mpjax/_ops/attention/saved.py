"""What the forward pass leaves for the derivatives, and how they read it.

They take the queries, keys, values and extras, and then the result and the statistics. A wide
attention leaves no result, since only cuDNN reads it. Under f16, and where a wide attention saves
in a narrower dtype, the first three and the result are codes, and a scale for each follows.
A wide attention takes an offset off each operand first, and those come last.

f16 codes are held in arrays of type bf16, as in `copies.py`. A second derivative passes through
them in that type, which has f32's range.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mpjax._ops.attention.coded import Coded
from mpjax._ops.attention.spec import AttentionSpec
from mpjax._ops.identities import with_gradient_of
from mpjax._ops.scaled import LARGEST_CODE
from mpjax._ops.xla_workarounds import materialize


def count(spec: AttentionSpec) -> int:
    """How many arrays follow the extras."""
    return 1 + 2 * _coded_count(spec) if spec.is_wide else 2 + _coded_count(spec)


def _coded_count(spec: AttentionSpec) -> int:
    return 0 if spec.code_dtype is None else 3 if spec.is_wide else 4


def _holder(dtype: Any) -> np.dtype:
    return np.dtype(jnp.bfloat16 if dtype == np.float16 else dtype)


def encoded(spec: AttentionSpec, *arrays: jax.Array) -> list[jax.Array]:
    """The forward pass's further results, from its queries, keys, values and result."""
    wide = [lax.stop_gradient(x) for x in arrays[: _coded_count(spec)]]
    if not spec.is_wide:
        return held(*map(Coded.by_rows, wide))
    offsets = list(map(_offset, wide))
    coded = (_by_rows(x - offset, spec.code_dtype) for x, offset in zip(wide, offsets, strict=True))
    return [*held(*coded), *offsets]


def _offset(x: jax.Array) -> jax.Array:
    """The part of each feature that all tokens share, such as a large bias of the keys.

    It cancels in the softmax, and its rounding error would not. Unlike a mean, this one makes no
    value larger, whatever a masked token holds.
    """
    least, most = x.min(-2, keepdims=True), x.max(-2, keepdims=True)
    shared = jnp.maximum(least, 0) + jnp.minimum(most, 0)
    return jnp.where(jnp.isfinite(shared), shared, 0)


def _by_rows(x: jax.Array, dtype: Any) -> Coded:
    """`Coded.by_rows`, from f32 or f64 to any narrower dtype."""
    if (x.dtype, dtype) == (np.float32, np.float16):
        return Coded.by_rows(x)
    largest = jnp.where(jnp.isfinite(x), abs(x), 0).max(-1, keepdims=True, initial=0)
    ratio = jnp.maximum(largest * (2 / LARGEST_CODE), jnp.finfo(x.dtype).tiny)
    integer = np.dtype(f"i{x.dtype.itemsize}")
    exponent = lax.bitcast_convert_type(ratio, integer) & np.array(np.inf, x.dtype).view(integer)
    scale = lax.bitcast_convert_type(exponent, x.dtype)
    return Coded((x / scale).astype(dtype), scale)


def held(*coded: Coded) -> list[jax.Array]:
    """`encoded`, for arrays that are codes already."""
    codes = (lax.bitcast_convert_type(materialize(x.codes), _holder(x.codes.dtype)) for x in coded)
    return [*codes, *(x.scale for x in coded)]


def types(spec: AttentionSpec, *avals: Any) -> list[Any]:
    """Those of what `encoded` gives for arrays of these types."""

    def small(x: Any, *shape: Any) -> Any:
        return x.update(shape=shape, sharding=x.sharding.update(spec=jax.P()))

    avals = avals[: _coded_count(spec)]
    return [
        *(x.update(dtype=_holder(spec.code_dtype)) for x in avals),
        *(small(x, *x.shape[:-1], 1) for x in avals),
        *(small(x, *x.shape[:-2], 1, x.shape[-1]) for x in avals if spec.is_wide),
    ]


def for_derivatives(
    spec: AttentionSpec, arrays: Sequence[jax.Array], results: Sequence[jax.Array]
) -> list[jax.Array]:
    """The derivatives' first operands, from the forward pass's operands and results."""
    result, statistics, *rest = results
    if spec.code_dtype is None:
        return [*arrays, *([] if spec.is_wide else [result.astype(spec.dtype)]), statistics]
    codes, scales = rest[: _coded_count(spec)], rest[_coded_count(spec) :]
    operands = (with_gradient_of(codes[i], arrays[i], is_opaque=True) for i in range(3))
    return [*operands, *arrays[3:], *codes[3:], statistics, *scales]


def read(
    spec: AttentionSpec, operands: Sequence[jax.Array], *, is_decoded: bool
) -> tuple[Sequence[Any], Sequence[Any]]:
    """The arrays, and the result and the statistics, from what `for_derivatives` gave."""

    def of_codes(held: jax.Array, scale: jax.Array) -> Any:
        codes = lax.bitcast_convert_type(lax.stop_gradient(held), spec.code_dtype)  # type: ignore[arg-type]
        if not is_decoded:
            return Coded(codes, scale)
        return with_gradient_of(codes.astype(scale.dtype) * scale, held, is_opaque=True)

    own, extras, rest = operands[:3], operands[3 : -count(spec)], operands[-count(spec) :]
    if spec.is_wide:
        statistics, scales, offsets = rest[0], rest[1:4], rest[4:]
        own = list(map(jnp.add, map(of_codes, own, scales), offsets)) if scales else own
        return (*own, *extras), (None, statistics)
    result, statistics, *scales = rest
    if scales:
        *own, result = map(of_codes, (*own, result), scales)
    return (*own, *extras), (result, statistics)
