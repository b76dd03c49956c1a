"""The primitive that runs a program of one row over all rows, a chunk at a time.

How many chunks it takes is chosen at lowering.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import ad, batching, mlir

from mpjax._formats.devices import with_auto_axes
from mpjax._jaxpr.compat import CheckedPrimitive, varying_axes
from mpjax._jaxpr.graph import Op
from mpjax._ops import primitives, thresholds
from mpjax._ops.chunked.rows import Rows, View
from mpjax._ops.xla_workarounds import GPUS

# A total so far, and perhaps a scale that it is yet to be multiplied by, which is zero at first.
_Sum = tuple[jax.Array, jax.Array | None]
chunked_p = CheckedPrimitive("mpjax_chunked")


class Total(NamedTuple):
    """A sum over all rows, such as a weight's gradient.

    Attributes:
        add_up: Gives the sum in a dtype, from that dtype and the operands.
        operands: The rows of each.
        in_f16: For an f16 layer's gradient, `product_and_scale` with its spec.
    """

    add_up: Callable[..., jax.Array]
    operands: tuple[Rows, ...]
    in_f16: Callable[..., tuple[jax.Array, jax.Array]] | None = None


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Loop:
    """The parameter of the primitive.

    Attributes:
        of_row: Takes a row of each operand. Gives one of each result, and of each total's operands.
        base: All of the rows.
        width: The elements in a row of the logits.
        tokens: How many tokens a row holds.
        operands: The rows of each. None is for one that all rows share.
        avals: The types of the results, and then of the totals.
    """

    of_row: Callable[..., Sequence[jax.Array]]
    base: View
    width: int
    tokens: int
    operands: tuple[Rows | None, ...]
    results: tuple[Rows, ...]
    totals: tuple[Total, ...]
    avals: tuple[Any, ...]

    def __repr__(self) -> str:
        return f"{self.base.numbers.size}x{self.width}"

    def run(
        self, count: int, *operands: jax.Array, is_lowered: bool, unroll: bool = False
    ) -> list[jax.Array]:
        """The results and the totals, from `count` chunks.

        `is_lowered` says that no transformation follows. The rows that are not real can then be
        zeros, by which `checkify` would report a division, and a total can be summed as codes.
        """
        padding = "constant" if is_lowered else "edge"
        cut = _Cut(self.base.shape, count)

        def chunks_of(x: jax.Array, rows: Rows) -> jax.Array:
            is_flag = x.dtype == bool and not x.ndim  # It tells a pad which rows are real.
            mode = "constant" if is_flag else padding
            return cut.split(rows.stack(x, mode), mode)

        parts = [
            x if rows is None else chunks_of(jnp.asarray(x), rows)
            for x, rows in zip(operands, self.operands, strict=True)
        ]
        views = [total.operands[0].view for total in self.totals]
        masks = [cut.mask(view) for view in views]
        axes = [None if rows is None else 0 for rows in self.operands]
        summed = self.avals[len(self.results) :]

        def of_chunk(index: Any) -> tuple[list[list[jax.Array]], Sequence[jax.Array]]:
            """The operands of each total, and the results."""

            def pick(x: jax.Array) -> jax.Array:
                return lax.dynamic_index_in_dim(x, index, 1, False, allow_negative_indices=False)

            chunk = [x if axis is None else pick(x) for x, axis in zip(parts, axes, strict=True)]
            values = jax.vmap(self.of_row, axes)(*chunk)
            terms, given = iter(values[len(self.results) :]), []
            for total, mask in zip(self.totals, masks, strict=True):
                is_real = None if mask is None else pick(mask)
                given.append([_as_operand(next(terms), rows, is_real) for rows in total.operands])
            return given, values[: len(self.results)]

        def step(sums: list[_Sum], index: Any) -> tuple[Any, Any]:
            given, results = of_chunk(index)
            return list(map(_added, sums, self.totals, given)), results

        if count == 1:
            given, results = of_chunk(0)
            totals = [
                t.add_up(a.dtype, *x) for t, a, x in zip(self.totals, summed, given, strict=True)
            ]
            results = [x[None] for x in results]
        else:
            sums = [
                (_zeros(a, a.shape), _zeros(a, ()) if is_lowered and total.in_f16 else None)
                for total, a in zip(self.totals, summed, strict=True)
            ]
            sums, results = lax.scan(step, sums, np.arange(count, dtype="i"), unroll=unroll)
            totals = [value if scale is None else value * scale for value, scale in sums]
        results = [rows.unstack(cut.join(x)) for x, rows in zip(results, self.results, strict=True)]
        return [x.astype(a.dtype) for x, a in zip((*results, *totals), self.avals, strict=True)]


def _added(old: _Sum, total: Total, operands: Sequence[jax.Array]) -> _Sum:
    """A matmul adds to a sum in place only if nothing is scaled, so the chunks share a scale."""
    value, least = old
    if least is None or total.in_f16 is None:
        return value + total.add_up(value.dtype, *operands), None
    term, scale = total.in_f16(*operands, least=least)
    scale = scale.reshape(())
    has_grown, factor = (scale != least) & (least != 0), least / scale
    return lax.cond(has_grown, lambda x: x * factor, lambda x: x, value) + term, scale


class _Cut:
    """Chunk `i` takes every `count`th row from the `i`th on.

    So each device keeps its own rows, however a batch is sharded over them.
    """

    def __init__(self, shape: tuple[int, ...], count: int) -> None:
        self._shape, self._count = shape, count
        # Padding a long last axis, and not the end of the batch, leaves the shards even.
        self._length = shape[-1] if shape[-1] >= 16 * count else math.prod(shape)
        self._padding = -self._length % count

    def split(self, x: jax.Array, padding: str = "constant") -> jax.Array:
        """As (rows of a chunk, chunks, ...)."""
        one = x.shape[len(self._shape) :]
        x = x.reshape(math.prod(self._shape) // self._length, self._length, *one)
        x = jnp.pad(x, [(0, 0), (0, self._padding), *[(0, 0)] * len(one)], padding)
        return x.reshape(x.shape[0] * x.shape[1] // self._count, self._count, *one)

    def join(self, x: jax.Array) -> jax.Array:
        """From (chunks, rows of a chunk, ...)."""
        one, leading = x.shape[2:], math.prod(self._shape) // self._length
        x = x.swapaxes(0, 1).reshape(leading, self._length + self._padding, *one)
        return x[:, : self._length].reshape(*self._shape, *one)

    def mask(self, view: View) -> jax.Array | None:
        """Which rows `view` has, unless that is all."""
        if not self._padding and view.numbers.size == math.prod(self._shape):
            return None
        return self.split(view.to_base(jnp.ones(view.shape, bool)))


def _as_operand(chunk: jax.Array, rows: Rows, is_real: jax.Array | None) -> jax.Array:
    """A chunk in the axes of the whole value. A row that is not real may hold anything."""
    if is_real is not None:
        is_real = jnp.expand_dims(is_real, range(1, chunk.ndim))
        chunk = jnp.where(is_real, chunk, jnp.zeros((), chunk.dtype))
    first = rows.axes[0]
    return jnp.moveaxis(lax.squeeze(chunk, [1 + first]), 0, first)


def _zeros(aval: Any, shape: tuple[int, ...]) -> jax.Array:
    is_narrow = jnp.issubdtype(aval.dtype, jnp.floating) and aval.dtype.itemsize < 4
    zeros = jnp.zeros(shape, np.float32 if is_narrow else aval.dtype)
    axes = tuple(varying_axes(aval))
    return lax.pcast(zeros, axes, to="varying") if axes else zeros


def chunk_count(loop: Loop, platform: str | None, devices: int = 1) -> int:
    """A power of two, which divides most batches."""
    least = thresholds.CHUNKS.get(platform or "", thresholds.CPU_CHUNK)
    rows = loop.base.numbers.size // devices
    count = min(rows * loop.width // least.logits, rows * loop.tokens // least.rows, rows)
    return 1 << max(count.bit_length() - 1, 0)


@dataclasses.dataclass(frozen=True)
class Chunked(Op):
    loop: Loop
    name = "chunked"

    def __call__(self, *operands: Any) -> Sequence[Any]:
        chex.assert_equal(len(operands), len(self.loop.operands))
        shardings = [aval.sharding for aval in self.loop.avals]
        return with_auto_axes(self._run, shardings)(*map(jnp.asarray, operands))

    def is_whole_on(self, platform: str | None) -> bool:
        """Whether it is too small for two chunks there."""
        return chunk_count(self.loop, platform) == 1

    def _run(self, *operands: jax.Array) -> list[jax.Array]:
        steps = jax.make_jaxpr(functools.partial(_run, self.loop))(*operands)
        return chunked_p.bind_checked(steps, *operands, loop=self.loop)


def _abstract_eval(*avals: Any, loop: Loop, **_: Any) -> list[Any]:
    # A constant, such as a mask of banned classes, has no mesh.
    shardings = (aval.sharding for aval in avals if not aval.sharding.mesh.empty)
    sharding = next(shardings, avals[0].sharding).update(spec=jax.P())
    return [aval.update(sharding=sharding, weak_type=False) for aval in loop.avals]


def _run(loop: Loop, *operands: jax.Array) -> list[jax.Array]:
    """For a transformation, which comes before the platform is known, and may be `checkify`."""
    return loop.run(chunk_count(loop, None), *operands, is_lowered=False)


def _lower(context: Any, *operands: Any, platform: str | None, loop: Loop, **_: Any) -> Any:
    devices = getattr(context.module_context.axis_context, "num_devices", 1)
    count = chunk_count(loop, platform, devices)
    # In a loop XLA gathers a sharded weight, and sums its gradient, once for each chunk. Out of it
    # the chunks share both, but more than two would each keep a gradient of their own.
    unroll = count == 2 and devices > 1 and platform in GPUS and bool(loop.totals)
    run = functools.partial(loop.run, count, is_lowered=True, unroll=unroll)
    return mlir.lower_fun(run, multiple_results=True)(context, *operands)


def _jvp(primals: Any, tangents: Any, *, loop: Loop, **_: Any) -> Any:
    tangents = tuple(map(ad.instantiate_zeros, tangents))
    return jax.jvp(functools.partial(_run, loop), tuple(primals), tangents)


def _batch(axis: Any, operands: Any, dims: Any, *, loop: Loop, **params: Any) -> Any:
    if all(dim is None for dim in dims):
        return chunked_p.bind(*operands, loop=loop, **params), [None] * len(loop.avals)
    return jax.vmap(functools.partial(_run, loop), tuple(dims))(*operands), [0] * len(loop.avals)


chunked_p.def_abstract_eval(_abstract_eval)
ad.primitive_jvps[chunked_p] = _jvp
batching.fancy_primitive_batchers[chunked_p] = _batch
primitives.lower_by_platform(chunked_p, _lower)
chunked_p.def_impl(lambda *operands, loop, **_: _run(loop, *operands))  # A loop is used once.
