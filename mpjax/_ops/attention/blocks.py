"""Attention in plain JAX, a block of queries at a time. One block is the reference.

A block takes all the keys that it sees at once, so it needs no running maximum, and computes the
very numbers that unfused attention does. The backward pass computes each block's weights again.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mpjax._ops.attention.spec import AttentionSpec, Block, run_steps
from mpjax._ops.identities import backward_barrier
from mpjax._ops.matmul import dot
from mpjax._ops.softmax import softmax_derivative

_F32 = np.dtype(np.float32)
Arrays = Sequence[jax.Array]  # Queries, keys, values, and then the extras.


def forward(spec: AttentionSpec, count: int, arrays: Arrays) -> jax.Array:
    """The result, from `count` blocks."""
    results: list[jax.Array] = []
    for rows, columns in _blocks(spec, count, arrays):
        if results:
            results[-1], arrays = _in_turn(results[-1], arrays)
        parts = _cut(arrays, rows, columns)
        results.append(_attend(spec, rows, columns, count == 1, *parts))
    return jnp.concatenate(results, axis=-2)


def backward(
    spec: AttentionSpec, count: int, arrays: Arrays, moving: Sequence[int], cotangent: jax.Array
) -> list[jax.Array]:
    """The gradients of the arrays at `moving`."""
    if count == 1:
        rows, columns = (range(x.shape[-2]) for x in arrays[:2])
        attend: Any = functools.partial(_attend, spec, rows, columns, True)
        return list(
            jax.vjp(varying(attend, arrays, moving), *(arrays[i] for i in moving))[1](cotangent)
        )
    # Blocks share keys, so their gradients are summed, and wide. Each query is in one block.
    totals = {i: jnp.zeros_like(arrays[i], _F32 if i else None) for i in moving}
    for rows, columns in list(_blocks(spec, count, arrays))[::-1]:
        (totals, cotangent), arrays = _in_turn((totals, cotangent), arrays)
        parts, given = _cut(arrays, rows, columns), cotangent[..., rows.start : rows.stop, :]
        attend = varying(functools.partial(_attend, spec, rows, columns, False), parts, moving)
        wide = (parts[i].astype(totals[i].dtype) for i in moving)
        for i, gradient in zip(moving, jax.vjp(attend, *wide)[1](given), strict=True):
            start = [window.start or 0 for window in _window(i, arrays[i], rows, columns)]
            start = [0] * (gradient.ndim - 2) + start
            if i:
                gradient += lax.dynamic_slice(totals[i], start, gradient.shape)
            totals[i] = lax.dynamic_update_slice(totals[i], gradient, start)
    return [totals[i].astype(arrays[i].dtype) for i in moving]


def varying(fn: Callable[..., Any], arrays: Arrays, moving: Sequence[int]) -> Callable[..., Any]:
    """`fn(*arrays)` as a function of those at `moving` alone."""

    def call(*moved: jax.Array) -> Any:
        changed = dict(zip(moving, moved, strict=True))
        return fn(*(changed.get(i, x) for i, x in enumerate(arrays)))

    return call


def _blocks(spec: AttentionSpec, count: int, arrays: Arrays) -> Iterator[tuple[range, range]]:
    rows, columns = arrays[0].shape[-2], arrays[1].shape[-2]
    band, step = spec.band(rows, columns), -(-rows // count)
    for start in range(0, rows, step):
        stop = min(start + step, rows)
        seen = range(max(start + band.low, 0), min(stop + band.high, columns))
        yield range(start, stop), seen if count > 1 else range(columns)


def _cut(arrays: Arrays, rows: range, columns: range) -> list[jax.Array]:
    return [x[..., *_window(i, x, rows, columns)] for i, x in enumerate(arrays)]


def _window(position: int, x: jax.Array, rows: range, columns: range) -> list[slice]:
    """The part of the last two axes of one of the arrays that a block reads."""
    spans = [(rows, None), (columns, None), (columns, None), (rows, columns)][min(position, 3)]
    return [
        slice(None) if span is None or size == 1 else slice(span.start, span.stop)
        for span, size in zip(spans, x.shape[-2:], strict=True)
    ]


def _in_turn(done: Any, arrays: Arrays) -> tuple[Any, Arrays]:
    """Left free, a compiler starts all blocks at once, and keeps each one's slice of the keys."""
    done, operands = lax.optimization_barrier((done, arrays[:3]))
    return done, (*operands, *arrays[3:])


def _attend(
    spec: AttentionSpec, rows: range, columns: range, is_whole: bool, *arrays: jax.Array
) -> jax.Array:
    queries, keys, values, *extras = arrays
    block, batch = Block(rows, columns, extras), tuple(range(keys.ndim - 2))
    last, depth = queries.ndim - 1, keys.ndim - 1
    scores = dot(queries, keys, (((last,), (depth,)), (batch, batch)), spec.precision, _F32)
    logits = run_steps(spec.before, scores, block)
    weights = _softmax_from_rounded(logits, spec.dtype) if is_whole else _softmax(logits)
    weights = run_steps(spec.after, weights, block)
    weights = weights.astype(spec.dtype) if is_whole else weights
    numbers = ((last,), (depth - 1,)), (batch, batch)
    return dot(weights, values, numbers, spec.precision, spec.out_dtype)


@jax.custom_jvp
def _softmax(logits: jax.Array) -> jax.Array:
    weights = jnp.exp(logits - logits.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


@_softmax.defjvp
def _softmax_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    weights, (tangent,) = _softmax(*primals), tangents
    return weights, weights * (tangent - (weights * tangent).sum(-1, keepdims=True))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _softmax_from_rounded(logits: jax.Array, dtype: Any) -> jax.Array:
    """For one block, XLA merges the two passes' work. What it then keeps has only 16 bits."""
    return _softmax(logits)


@_softmax_from_rounded.defjvp
def _softmax_from_rounded_jvp(dtype: Any, primals: Any, tangents: Any) -> tuple[Any, Any]:
    weights = _softmax_from_rounded(*primals, dtype)
    rounded = backward_barrier(weights.astype(dtype))
    return weights, softmax_derivative(rounded, tangents[0], (weights.ndim - 1,))
