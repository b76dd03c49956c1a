"""Attention in plain JAX, a block of queries at a time. One block is the reference.

A block takes all the keys that it sees at once, so it needs no running maximum, and computes the
very numbers that unfused attention does. The backward pass computes each block's weights again.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mpjax._jaxpr.tracing import varying
from mpjax._ops.attention.spec import Arrays, AttentionSpec, Band, Block, Span, run_steps
from mpjax._ops.matmul import dot
from mpjax._ops.xla_workarounds import wait

_F32 = np.dtype(np.float32)


@dataclasses.dataclass(frozen=True)
class _Loop:
    """`count` blocks of one shape, from the row `start` on."""

    start: int
    count: int
    rows: int
    columns: int


@dataclasses.dataclass(frozen=True)
class Blocks:
    """A back end.

    Attributes:
        most_shapes: With more blocks than this, neighbours take one shape and run in a loop.
        band: The keys outside it are skipped.
    """

    spec: AttentionSpec
    count: int = 1
    most_shapes: int = 1
    band: Band | None = None

    def forward(self, arrays: Arrays) -> tuple[jax.Array, jax.Array]:
        """The result, and zeros for the statistics that cuDNN would save."""
        statistics = jnp.zeros_like(arrays[0][..., 0], _F32)
        if self.count == 1:
            return _attend(self.spec, None, *arrays), statistics
        results: list[jax.Array] = []
        for loop in self._loops(arrays):
            if results:
                results[-1], arrays = _in_turn(results[-1], arrays)
            results.append(self._forward_loop(loop, arrays))
        return jnp.concatenate(results, axis=-2), statistics

    def backward(
        self, arrays: Arrays, moving: Sequence[int], saved: Any, cotangent: jax.Array
    ) -> list[jax.Array]:
        """The gradients of the arrays at `moving`. Nothing that was `saved` is read."""
        if self.count == 1:
            attend = varying(functools.partial(_attend, self.spec, None), arrays, moving)
            return list(jax.vjp(attend, *(arrays[i] for i in moving))[1](cotangent))
        # Blocks share keys, so their gradients are summed, and wide. Each query is in one block.
        wide = self.spec.logits_dtype
        totals = {i: jnp.zeros_like(arrays[i], wide if i else None) for i in moving}
        for loop in list(self._loops(arrays))[::-1]:
            (totals, cotangent), arrays = _in_turn((totals, cotangent), arrays)
            add = functools.partial(self._add_gradients, loop, arrays, cotangent)
            totals = add(0, totals) if loop.count == 1 else _repeat(loop.count, add, totals)
        return [totals[i].astype(arrays[i].dtype) for i in moving]

    def _forward_loop(self, loop: _Loop, arrays: Arrays) -> jax.Array:
        def attend(index: Any) -> jax.Array:
            spans = self._spans(loop, index, arrays)
            return _attend(self.spec, spans, *_cut(arrays, *spans))

        def write(index: Any, result: jax.Array) -> jax.Array:
            return lax.dynamic_update_slice_in_dim(result, attend(index), index * loop.rows, -2)

        if loop.count == 1:
            return attend(0)
        shape = (*arrays[0].shape[:-2], loop.count * loop.rows, arrays[2].shape[-1])
        return _repeat(loop.count, write, jnp.zeros(shape, self.spec.out_dtype))

    def _add_gradients(
        self, loop: _Loop, arrays: Arrays, cotangent: jax.Array, index: Any, totals: Any
    ) -> dict[int, jax.Array]:
        spans, moving, sums = self._spans(loop, index, arrays), list(totals), {}
        parts, (given,) = _cut(arrays, *spans), _cut([cotangent], *spans)
        attend = varying(functools.partial(_attend, self.spec, spans), parts, moving)
        wide = (parts[i].astype(totals[i].dtype) for i in moving)
        for i, gradient in zip(moving, jax.vjp(attend, *wide)[1](given), strict=True):
            starts = dict.fromkeys(range(-gradient.ndim, 0), 0)
            starts.update((axis, span.start) for axis, span in _window(i, arrays[i], *spans))
            start = [jnp.asarray(each, np.int32) for each in starts.values()]
            if i:
                gradient += lax.dynamic_slice(totals[i], start, gradient.shape)
            sums[i] = lax.dynamic_update_slice(totals[i], gradient, start)
        return sums

    def _loops(self, arrays: Arrays) -> Iterator[_Loop]:
        rows, columns = arrays[0].shape[-2], arrays[1].shape[-2]
        band, step = self.band or Band.whole(rows, columns), -(-rows // self.count)

        def width(start: int) -> int:
            return min(min(start + step, rows) + band.high, columns) - max(start + band.low, 0)

        starts = range(0, rows - step + 1, step)
        size = -(-len(starts) // self.most_shapes)
        groups = [starts[i : i + size] for i in range(0, len(starts), size)]
        loops = [_Loop(each[0], len(each), step, max(map(width, each))) for each in groups]
        for _, alike in itertools.groupby(loops, lambda loop: loop.columns if size > 1 else loop):
            first, *others = alike
            yield dataclasses.replace(first, count=first.count + sum(each.count for each in others))
        if rest := rows % step:
            yield _Loop(rows - rest, 1, rest, width(rows - rest))

    def _spans(self, loop: _Loop, index: Any, arrays: Arrays) -> tuple[Span, Span]:
        """The rows and columns of one block of `loop`."""
        row, room = loop.start + index * loop.rows, arrays[1].shape[-2] - loop.columns
        column: Any = 0
        if self.band and loop.start + (loop.count - 1) * loop.rows + self.band.low > 0:
            first = row + self.band.low
            column = min(max(first, 0), room) if loop.count == 1 else jnp.clip(first, 0, room)
        return Span(row, loop.rows), Span(column, loop.columns)


def _repeat(count: int, step: Callable[[Any, Any], Any], carry: Any) -> Any:
    return lax.fori_loop(np.int32(0), np.int32(count), step, carry)


def _cut(arrays: Arrays, rows: Span, columns: Span) -> list[jax.Array]:
    parts = []
    for position, x in enumerate(arrays):
        for axis, (start, size) in _window(position, x, rows, columns):
            if isinstance(start, int):
                x = lax.slice_in_dim(x, start, start + size, axis=axis)
            else:
                x = lax.dynamic_slice_in_dim(x, start, size, axis)
        parts.append(x)
    return parts


def _window(position: int, x: jax.Array, rows: Span, columns: Span) -> list[tuple[int, Span]]:
    """The axes of one of the arrays of which a block reads a part, each with that part."""
    spans = [{-2: rows}, {-2: columns}, {-2: columns}, {-2: rows, -1: columns}][min(position, 3)]
    return [(axis, span) for axis, span in spans.items() if x.shape[axis] != 1]


def _in_turn(done: Any, arrays: Arrays) -> tuple[Any, Arrays]:
    """Left free, a compiler starts all blocks at once, and keeps each one's slice of the keys."""
    done, operands = lax.optimization_barrier((done, arrays[:3]))
    return done, (*operands, *arrays[3:])


def _attend(spec: AttentionSpec, spans: tuple[Span, Span] | None, *arrays: jax.Array) -> jax.Array:
    """The result for the block at these rows and columns, or with none, for the whole."""
    queries, keys, values, *extras = arrays
    block = Block(*spans, extras) if spans else Block.whole(arrays)
    batch = tuple(range(keys.ndim - 2))
    last, depth = queries.ndim - 1, keys.ndim - 1
    numbers = ((last,), (depth,)), (batch, batch)
    scores = dot(queries, keys, numbers, spec.precision, spec.logits_dtype)
    is_rounded = spans is None and not (spec.is_scaled or spec.is_wide)
    logits = run_steps(spec.before, scores, block)
    if is_rounded and spec.sink is None:
        weights = _softmax_from_rounded(logits, spec.dtype)
    else:
        sink = [] if spec.sink is None else [extras[spec.sink].astype(logits.dtype)]
        weights, *_ = _softmax(logits, *sink)
    weights = run_steps(spec.after, weights, block)
    weights = weights.astype(spec.dtype) if is_rounded else weights
    numbers = ((last,), (depth - 1,)), (batch, batch)
    return dot(weights, values, numbers, spec.precision, spec.out_dtype, scores=0)


@jax.custom_jvp
def _softmax(logits: jax.Array, *sink: jax.Array) -> list[jax.Array]:
    """The weights of the keys, and then that of the sink if there is one."""
    peak = functools.reduce(jnp.maximum, sink, logits.max(-1, keepdims=True))
    terms = [jnp.exp(x - peak) for x in (logits, *sink)]
    total = sum(terms[1:], terms[0].sum(-1, keepdims=True))
    return [term / total for term in terms]


@_softmax.defjvp
def _softmax_jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
    weights = _softmax(*primals)
    terms = list(map(jnp.multiply, weights, tangents))
    mean = sum(terms[1:], terms[0].sum(-1, keepdims=True))
    return weights, [x * (tangent - mean) for x, tangent in zip(weights, tangents, strict=True)]


def softmax_derivative(result: jax.Array, tangent: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """The wide tangent of a softmax, from its rounded result. The map is its own transpose."""
    weights = result.astype(tangent.dtype)
    # Rounded weights do not sum to one, and for a peaked row that error exceeds the derivative.
    # Centring a second time leaves only its square.
    for _ in range(2):
        weighted = weights * tangent
        # tangent - sum(weighted), spelt so that its transpose holds `x - sum(x)`. XLA's GPU
        # compiler makes one kernel of that shape, and two of the plain one.
        tangent = (tangent - weighted) + (weighted - weighted.sum(axes, keepdims=True))
    return weights * tangent


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _softmax_from_rounded(logits: jax.Array, dtype: Any) -> jax.Array:
    """For one block, XLA merges the two passes' work. What it then keeps has only 16 bits."""
    return _softmax(logits)[0]


@_softmax_from_rounded.defjvp
def _softmax_from_rounded_jvp(dtype: Any, primals: Any, tangents: Any) -> tuple[Any, Any]:
    weights = _softmax_from_rounded(*primals, dtype)
    rounded = wait(weights.astype(dtype))
    return weights, softmax_derivative(rounded, tangents[0], (weights.ndim - 1,))
