"""An f32 layer as a few 16-bit matmuls, which a GPU's tensor cores run several times as fast.

An f32 value is the sum of three bf16 parts or, but for its last bit, of two f16 parts. A weight
that is stored in 16 bits is one part already, and a product of two parts is exact in f32.

The f16 parts of a row share a power-of-two scale, and the low part is lifted into f16's normal
range, as in Ootomo and Yokota, "Recovering single precision accuracy from Tensor Cores" (2022). So
a value keeps its digits down to 2**-29 of the largest in its row.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mpjax._formats import Precision
from mpjax._formats.rounding import bits_of, from_bits, inverse
from mpjax._ops.dot_axes import moved, sides_of, size_of
from mpjax._ops.matmul.spec import RESULT, MatmulSpec
from mpjax._ops.scaled import amax, scale_for

_PARTS = {Precision.FP16: 2, Precision.BF16: 3}
_LIFT = 2.0**11
_UPPER_HALF = np.int32(-(2**16))
_FEWEST_TERMS = 16  # With fewer, as in one example's gradient, writing the result takes longer.


def of_parts(spec: Any) -> MatmulSpec:
    """Returns the spec of each of the 16-bit matmuls."""
    params, precision = tuple({**spec.params, "precision": None}.items()), spec.splitting.precision
    return dataclasses.replace(spec, base_params=params, precision=precision, splitting=None)


def count_products(spec: MatmulSpec, avals: Sequence[Any]) -> int:
    """Returns how many 16-bit matmuls it takes, or zero if it is not to be split."""
    side, _ = sides_of(spec.params, avals[0].ndim, avals[1].ndim)
    terms = size_of(avals[0].shape, side.summed)
    is_thin = isinstance(terms, int) and terms < _FEWEST_TERMS
    return 0 if is_thin else len(_pairs(_counts(spec)))


def _counts(spec: Any) -> tuple[int, int]:
    """Returns the number of parts of each operand."""
    precision, weight, rounds_gradient, exact = spec.splitting
    whole = _PARTS[precision]
    if weight == RESULT and rounds_gradient:
        return 1, 1
    if exact is not None:
        return (whole, 1) if exact else (1, whole)
    return (whole, whole) if weight == RESULT else (0, 0)


def _pairs(counts: tuple[int, int]) -> list[tuple[int, int]]:
    """Returns the pairs of parts whose product f32 can see, from the smallest up."""
    pairs = [(i, j) for i in range(counts[0]) for j in range(counts[1]) if i + j < max(counts)]
    return sorted(pairs, key=sum, reverse=True)


def split_product(kernel: Callable[..., jax.Array], spec: MatmulSpec, *operands: Any) -> jax.Array:
    """Computes `spec` by `kernel`, which takes a spec and its 16-bit operands."""
    narrow, counts = of_parts(spec), _counts(spec)
    is_f16 = narrow.precision is Precision.FP16
    parts, scale = (_in_f16 if is_f16 else _in_bf16)(spec, operands[:2], counts)
    pairs = ((parts[0][i], parts[1][j]) for i, j in _pairs(counts))
    *small, main = (kernel(narrow, *pair, *operands[2:]) for pair in pairs)
    if small:
        rest = functools.reduce(jnp.add, small)
        if min(counts) > 1:  # An infinity would be NaN after a low part of zero.
            rest = jnp.where(jnp.isfinite(rest), rest, 0)
        main += rest * (1 / _LIFT) if is_f16 else rest
    if scale is not None:
        main *= lax.broadcast_to_rank(scale, main.ndim)
    return main.astype(spec.out_dtype)


def _in_bf16(spec: MatmulSpec, pair: Sequence[jax.Array], counts: Sequence[int]) -> Any:
    """Returns each operand's parts, and no scale."""

    def cut(x: jax.Array) -> list[jax.Array]:
        x = _written(x)
        high = from_bits(bits_of(x) & _UPPER_HALF)  # Rounding could overflow.
        rest = _remainder(x, high)
        middle = lax.reduce_precision(rest, 8, 7)
        return [high, middle, rest - middle]

    parts = (cut(x) if count > 1 else [x] for x, count in zip(pair, counts, strict=True))
    return [[part.astype(jnp.bfloat16) for part in each] for each in parts], None


def _in_f16(spec: MatmulSpec, pair: Sequence[jax.Array], counts: Sequence[int]) -> Any:
    """Returns each operand's parts, and the scale of their product.

    A weight's gradient sums over tokens. The cotangent keeps its scale for each token, as in the
    layer's other matmul, and the activation takes that up.
    """
    sides = sides_of(spec.params, pair[0].ndim, pair[1].ndim)
    other = (spec.gradient_operand or 0) if spec.exact is None else spec.exact
    x, side = pair[1 - other], sides[1 - other]
    if spec.exact is None:
        others, scale = _scaled_parts(pair[other], sides[other].free, counts[other])
        x = x * moved(scale, sides[other].paired, side.paired, x.ndim)
    else:
        others = [pair[other].astype(np.float16)]
    own, scale = _scaled_parts(x, side.summed, counts[1 - other])
    rank = -min(side.kept.values(), default=0)
    scale = moved(scale, [*side.kept], [*side.kept.values()], rank)
    return (own, others) if other else (others, own), scale


def _scaled_parts(x: jax.Array, axes: Sequence[int], count: int) -> tuple[list[Any], jax.Array]:
    """Returns the first `count` f16 parts of `x`, and the scale that they share along `axes`."""
    x = _written(x)
    scale = scale_for(amax(x, axes))
    x = x * inverse(scale)
    high = lax.reduce_precision(x, 5, 10)  # A GPU's compiler would delete a cast and its way back.
    parts = [high, _remainder(x, high) * _LIFT] if count > 1 else [x]
    return [part.astype(np.float16) for part in parts], scale


def _written(x: jax.Array) -> jax.Array:
    """Keeps XLA from computing `x` again for each part. With other roundings, they would clash."""
    return lax.optimization_barrier(x.astype(np.float32))


def _remainder(x: jax.Array, high: jax.Array) -> jax.Array:
    return jnp.where(jnp.isinf(x), 0, x - high)
