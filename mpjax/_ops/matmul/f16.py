"""One f16 matmul on wide operands of any size.

Each token has a scale of its own, so that no example's size or NaN reaches another. A layer's
three matmuls find the same codes for a value that they share, which a compiler then makes once.

A wide layer's result is written in f16, with no search. By Hölder's inequality it fits if a token's
magnitudes sum to less than 2**15 and the weight's are each below 2. A lone outlier so leaves its
token all of f16's range, but the weight has half. So a layer with few inputs or outputs, whose
weight may convert raw data's units, writes f32, as any other matmul does.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mpjax._ops import thresholds
from mpjax._ops.dot_axes import Side, moved, sides_of, size_of
from mpjax._ops.matmul.spec import RESULT, MatmulSpec
from mpjax._ops.scaled import LARGEST_CODE, amax, divided, encode, scale_for, total

_LARGEST_RESULT = 2.0**16
_LARGEST_PIXEL = 2.0**12  # The sum of its codes. A convolution's result sums a window of them.
_F16, _F32 = np.dtype(np.float16), np.dtype(np.float32)


class _Operand(NamedTuple):
    values: jax.Array
    side: Side
    searched: jax.Array

    @property
    def within_token(self) -> tuple[int, ...]:
        """The axes that the other operand has no match for."""
        return (*self.side.free, *self.side.window)

    def from_other(self, scale: jax.Array, other: "_Operand") -> jax.Array:
        """A scale for each of the other operand's tokens, lined up with this one's."""
        return moved(scale, other.side.paired, self.side.paired, self.values.ndim)


class _Coded(NamedTuple):
    """Codes, and the scale that the product is to be multiplied with for them, if any."""

    codes: jax.Array
    scale: jax.Array | None = None


def scaled_product(
    kernel: Callable[..., jax.Array],
    spec: MatmulSpec,
    *operands: Any,
    searched: Sequence[jax.Array] | None = None,
    least: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array]:
    """The product of the codes in f32, and the scale to multiply it with.

    Args:
        kernel: Computes a spec, given that and its operands in f16.
        spec: The matmul.
        *operands: Its operands, and then the amax of a layer's weight if that is known.
        searched: Copies of a layer's operands, to find their scales in.
        least: For a part of a weight's gradient, the scale of the parts so far. It is kept if it
            serves, and else raised with room to spare.
    """
    (lhs, rhs, *rest), amaxes = spec.split(operands)
    params, weight, is_rounded = spec.params, spec.weight, spec.rounded[RESULT]
    sides = sides_of(params, lhs.ndim, rhs.ndim)
    pair = [_Operand(*each) for each in zip((lhs, rhs), sides, searched or (lhs, rhs), strict=True)]
    groups = [params.get(f"{name}_group_count", 1) for name in ("feature", "batch")]
    is_layer = weight is not None and groups[weight != RESULT] == 1
    if is_layer and weight in (0, 1) and not spec.weight_fits:
        is_layer = not _is_cheaper_as_it_is(pair[weight], pair[1 - weight])
    if is_layer and weight in (0, 1):
        (values, side, _), other = pair[weight], pair[1 - weight]
        is_bounded = _is_wide(_channels(values, side), side)
        whole = (values,) if spec.weight_fits else encode_weight(values, side, amaxes.get(weight))
        tokens = _by_token(other, _inputs(other.side), is_bounded)
        coded = [tokens, _Coded(*whole)] if weight else [_Coded(*whole), tokens]
    elif is_layer:
        is_bounded = _is_wide([_known_size(x.values, x.side.free) for x in pair], sides[0])
        coded = _for_a_weights_gradient(pair, is_bounded, is_rounded and is_bounded, least)
    else:
        is_bounded = False
        is_balanced = (
            spec.scores != RESULT and groups[0] == 1 and _F16 not in (lhs.dtype, rhs.dtype)
        )
        order = -1 if spec.scores == 1 else 1
        left, right = _balanced(pair[::order])[::order] if is_balanced else pair
        coded = [_by_rows(left, *groups), _by_rows(right)]

    written = _F16 if is_bounded and is_rounded else _F32
    of_codes = dataclasses.replace(spec, out_dtype=written)
    product = kernel(of_codes, coded[0].codes, coded[1].codes, *rest).astype(_F32)
    if is_rounded and written == _F32:
        product = lax.reduce_precision(product, exponent_bits=8, mantissa_bits=10)
    scales = [
        _spread(scale, side, product.shape, params)
        for (_, scale), side in zip(coded, sides, strict=True)
        if scale is not None
    ]
    if len(scales) == 2 and not is_bounded:
        # Their product could underflow, and the larger one alone overflow.
        return product * jnp.minimum(*scales), jnp.maximum(*scales)
    return product, functools.reduce(jnp.multiply, scales, jnp.float32(1))


def _is_cheaper_as_it_is(weight: _Operand, other: _Operand) -> bool:
    """Whether scaling an f16 weight would move more bytes than a wide result, as in decoding."""
    tokens = _known_size(other.values, other.within_token)
    return weight.values.dtype == _F16 and tokens < _known_size(weight.values, weight.side.summed)


def _coded(x: jax.Array, scale: jax.Array) -> _Coded:
    return _Coded(encode(x, scale), scale)


def _is_wide(channels: Sequence[int], side: Side) -> bool:
    """Whether a layer of so many inputs and outputs is to bound its result."""
    return min(channels) >= (
        thresholds.BOUNDED_CHANNELS if side.is_convolved else thresholds.BOUNDED_FEATURES
    )


def _inputs(side: Side) -> tuple[int, ...]:
    return tuple(axis for axis in side.summed if axis not in side.window)


def _channels(weight: jax.Array, side: Side) -> list[int]:
    return [_known_size(weight, _inputs(side)), _known_size(weight, side.free)]


def _largest_token(side: Side) -> float:
    return _LARGEST_PIXEL if side.is_convolved else LARGEST_CODE


def _by_token(x: _Operand, features: tuple[int, ...], is_bounded: bool) -> _Coded:
    """Codes with a scale for each token, or each example of a convolution."""
    if not is_bounded:
        return _coded(x.values, scale_for(amax(x.searched, (*features, *x.side.window))))
    largest = total(x.searched, features).max(x.side.window, keepdims=True, initial=0)
    return _coded(x.values, scale_for(largest, _largest_token(x.side)))


def encode_weight(
    values: jax.Array, side: Side, known_amax: jax.Array | None = None
) -> tuple[jax.Array, jax.Array]:
    """A weight's codes and their one scale, which serve its layer's backward pass too."""
    limit = LARGEST_CODE
    if _is_wide(_channels(values, side), side):
        window = max(_known_size(values, side.window), 1) if side.is_convolved else 1
        limit = _LARGEST_RESULT / (_largest_token(side) * window)
    largest = amax(values, (*side.free, *side.summed)) if known_amax is None else known_amax
    return encode(values, scale := scale_for(largest, limit)), scale


def _for_a_weights_gradient(
    pair: Sequence[_Operand], is_bounded: bool, must_fit: bool, least: jax.Array | None
) -> list[_Coded]:
    """Codes for a sum over the tokens.

    The larger operand keeps its scale for each token, and the smaller one makes up for that.
    """
    sizes = [_known_size(x.values, x.within_token) for x in pair]
    order = 1 if sizes[0] <= sizes[1] else -1
    small, large = pair[::order]
    tokens = small.side.summed
    if must_fit:  # By the Cauchy-Schwarz inequality, for each example of a convolution.
        limit = math.sqrt(_LARGEST_RESULT / max(_known_size(small.values, _inputs(small.side)), 1))
        codes, own = _coded(large.values, scale_for(_channel_norm(large), limit))
    else:
        codes, own = _by_token(large, large.side.free, is_bounded)
    factor = small.from_other(own, large)  # type: ignore[arg-type]
    if must_fit:
        bound = total(_channel_norm(small) * factor, tokens)
        scale = scale_for(bound, min(_LARGEST_RESULT / limit, LARGEST_CODE))
    else:
        search = total if is_bounded else amax  # The one that its other matmul has made.
        largest = amax(search(small.searched, small.side.free) * factor, tokens)
        scale = scale_for(largest)
        if least is not None:
            scale = jnp.where(scale <= least, least, scale_for(largest, LARGEST_CODE / 16))
    return [_coded(small.values.astype(_F32) * factor, scale), _Coded(codes)][::order]


def _channel_norm(x: _Operand) -> jax.Array:
    """For each example, a bound of the 2-norm of any one channel."""
    pixels = total(x.searched, x.side.free)
    return jnp.sqrt(amax(pixels, x.side.window)) * jnp.sqrt(total(pixels, x.side.window))


def _balanced(pair: Sequence[_Operand]) -> list[_Operand]:
    """The same product, with the size of each term moved into the left operand.

    A large value that meets only zeros, as a masked one does, then sets no other value's scale.
    """
    left, right = pair
    scale = scale_for(amax(right.values, right.within_token), 2)
    return [
        left._replace(values=left.values.astype(_F32) * left.from_other(scale, right)),
        right._replace(values=divided(right.values, scale)),
    ]


def _by_rows(x: _Operand, feature_groups: int = 1, batch_groups: int = 1) -> _Coded:
    """Codes with all of f16's range, and a scale for each row and group of a convolution."""
    values, side, _ = x
    if values.dtype == _F16:
        return _Coded(values)
    if batch_groups > 1:
        return _coded(values, scale_for(amax(values, range(values.ndim))))
    if feature_groups == 1:
        return _coded(values, scale_for(amax(values, side.summed)))
    (axis,), largest = side.paired, amax(values, side.window)
    shape = (*largest.shape[:axis], feature_groups, -1, *largest.shape[axis + 1 :])
    scale = scale_for(largest.reshape(shape).max(axis + 1))
    return _Coded(encode(values, _repeated(scale, axis, values.shape[axis])), scale)


def _spread(scale: jax.Array, side: Side, shape: Sequence[Any], params: Any) -> jax.Array:
    """An operand's scale, lined up with a result of this shape."""
    if "feature_group_count" not in params or scale.shape[side.paired[0]] == 1:
        return moved(scale, [*side.kept], [*side.kept.values()], len(shape))
    features = params["dimension_numbers"].out_spec[1] - len(shape)
    scale = moved(scale, [*side.kept, *side.paired], [*side.kept.values(), features], len(shape))
    return _repeated(scale, features, shape[features])


def _repeated(scale: jax.Array, axis: int, size: int) -> jax.Array:
    return jnp.repeat(scale, size // scale.shape[axis], axis)


def _known_size(x: jax.Array, axes: tuple[int, ...]) -> int:
    """A symbolic size, under `jax.export`, is taken to be large."""
    size = size_of(x.shape, axes)
    return size if isinstance(size, int) else 2**24
