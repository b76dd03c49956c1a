"""Running a program of one row over all rows, a chunk at a time."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mpjax._jaxpr.compat import varying_axes
from mpjax._ops.chunked.rows import Rows, View


class Total(NamedTuple):
    """A sum over all rows, such as a weight's gradient.

    Attributes:
        add_up: Gives the sum in a dtype, from that dtype and the operands.
        operands: The rows of each.
    """

    add_up: Callable[..., jax.Array]
    operands: tuple[Rows, ...]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Loop:
    """The parameter of the primitive.

    Attributes:
        of_row: Takes a row of each operand. Gives one of each result, and of each total's operands.
        base: All of the rows.
        width: The elements in a row of the logits.
        operands: The rows of each. None is for one that all rows share.
        avals: The types of the results, and then of the totals.
    """

    of_row: Callable[..., Sequence[jax.Array]]
    base: View
    width: int
    operands: tuple[Rows | None, ...]
    results: tuple[Rows, ...]
    totals: tuple[Total, ...]
    avals: tuple[Any, ...]

    def __repr__(self) -> str:
        return f"{self.base.numbers.size}x{self.width}"

    def run(self, count: int, *operands: jax.Array, padding: str = "constant") -> list[jax.Array]:
        """The results and the totals, from `count` chunks.

        `padding` is the mode of `jnp.pad` for the rows that are not real, and that reach no result.
        Zeros are cheapest, but `checkify` would report a division by them.
        """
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

        def of_chunk(index: Any) -> tuple[list[jax.Array], Sequence[jax.Array]]:
            def pick(x: jax.Array) -> jax.Array:
                return lax.dynamic_index_in_dim(x, index, 1, False, allow_negative_indices=False)

            chunk = [x if axis is None else pick(x) for x, axis in zip(parts, axes, strict=True)]
            values = jax.vmap(self.of_row, axes)(*chunk)
            terms, sums = iter(values[len(self.results) :]), []
            for total, mask, aval in zip(self.totals, masks, summed, strict=True):
                is_real = None if mask is None else pick(mask)
                own = [_as_operand(next(terms), rows, is_real) for rows in total.operands]
                sums.append(total.add_up(aval.dtype if count == 1 else _wide(aval), *own))
            return sums, values[: len(self.results)]

        def step(totals: list[jax.Array], index: Any) -> tuple[Any, Any]:
            sums, results = of_chunk(index)
            return jax.tree.map(jnp.add, totals, sums), results

        if count == 1:
            totals, results = of_chunk(0)
            results = [x[None] for x in results]
        else:
            totals, results = lax.scan(step, list(map(_zeros, summed)), np.arange(count, dtype="i"))
        results = [rows.unstack(cut.join(x)) for x, rows in zip(results, self.results, strict=True)]
        return [x.astype(a.dtype) for x, a in zip((*results, *totals), self.avals, strict=True)]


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


def _wide(aval: Any) -> Any:
    is_narrow = jnp.issubdtype(aval.dtype, jnp.floating) and aval.dtype.itemsize < 4
    return np.dtype(np.float32) if is_narrow else aval.dtype


def _zeros(aval: Any) -> jax.Array:
    zeros, axes = jnp.zeros(aval.shape, _wide(aval)), tuple(varying_axes(aval))
    return lax.pcast(zeros, axes, to="varying") if axes else zeros
