"""A ragged dot as batched matmuls, each of which multiplies rows of one group by its weights.

On a GPU and a CPU, XLA multiplies every row by every group's weights, under a mask. So does this,
where `tiling.py` finds that to be the fastest way.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from mpjax._ops.dot_axes import merged
from mpjax._ops.tiling import Problem, Tiling

# (rows, inputs) by (groups, inputs, outputs), and (rows, inputs) by (rows, outputs).
BY_WEIGHTS = lax.RaggedDotDimensionNumbers((((1,), (1,)), ((), ())), [0], [0])
OVER_ROWS = lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), [0], [])
_TILES_OVER_ROWS = ((1,), (1,)), ((0,), (0,))

Product = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


def can_be_tiled(
    platform: str | None, operands: Sequence[Any], numbers: lax.RaggedDotDimensionNumbers
) -> bool:
    """A TPU has a ragged matmul of its own, and a ragged batch axis is a plain dot's."""
    is_static = all(isinstance(size, int) and size for x in operands for size in x.shape)
    _, (batch, _) = numbers.dot_dimension_numbers
    return platform != "tpu" and is_static and numbers.lhs_ragged_dimensions[0] not in batch


def has_transposed_weights(rank: int, numbers: lax.RaggedDotDimensionNumbers) -> bool:
    """Whether the right operand, of this rank, is weights whose last axis is summed over."""
    return bool(numbers.rhs_group_dimensions) and rank - 1 in numbers.dot_dimension_numbers[0][1]


def on_matrices(
    by_weights: Product,
    over_rows: Product,
    operands: Sequence[jax.Array],
    numbers: lax.RaggedDotDimensionNumbers,
) -> jax.Array:
    """`lax.ragged_dot_general`, from the two products that `BY_WEIGHTS` and `OVER_ROWS` describe.

    Each index of the axes before the ragged one has group sizes of its own.
    """
    lhs, rhs, sizes = operands
    (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = numbers.dot_dimension_numbers
    groups = tuple(numbers.rhs_group_dimensions)
    lhs_free = [a for a in range(lhs.ndim) if a not in (*lhs_batch, *lhs_summed)]
    rhs_free = [a for a in range(rhs.ndim) if a not in (*rhs_batch, *rhs_summed, *groups)]
    shape = [*(lhs.shape[a] for a in (*lhs_batch, *lhs_free)), *(rhs.shape[a] for a in rhs_free)]
    rows, columns = (lhs_free, lhs_summed) if groups else (list(lhs_summed), lhs_free)
    cut, count = rows.index(numbers.lhs_ragged_dimensions[0]), sizes.shape[-1]
    leading = [lhs.shape[axis] for axis in (*lhs_batch, *rows[:cut])]
    sizes = sizes.astype(np.int32) * math.prod(lhs.shape[axis] for axis in rows[cut + 1 :])
    lhs = merged(lhs, lhs_batch, rows[:cut], rows[cut:], columns)
    sizes = jnp.broadcast_to(sizes, (*leading, count)).reshape(*lhs.shape[:2], count)
    if groups:
        rhs = merged(rhs, rhs_batch, groups, rhs_summed, rhs_free)
        return _mapped(_mapped(by_weights, (0, None, 0)))(lhs, rhs, sizes).reshape(shape)
    rhs = merged(rhs, rhs_batch, rhs_summed[:cut], rhs_summed[cut:], rhs_free)
    result = _mapped(_mapped(over_rows))(lhs, rhs, sizes)
    return result.sum(1, result.dtype).swapaxes(0, 1).reshape(count, *shape)


def _mapped(product: Product, axes: tuple[int | None, ...] = (0, 0, 0)) -> Product:
    """`jax.vmap`, but an axis of size 1 does not reach the matmul."""

    def mapped(*operands: jax.Array) -> jax.Array:
        if operands[0].shape[0] != 1:
            return jax.vmap(product, axes)(*operands)
        return product(*(x[0] if a == 0 else x for x, a in zip(operands, axes, strict=True)))[None]

    return mapped


@dataclasses.dataclass(frozen=True)
class Tiled:
    """The two ragged products. Rows after the last group give zeros, and add nothing.

    Attributes:
        dot: Multiplies two arrays, given dimension numbers and the result's dtype. It rounds
            weights that come wider than the rows.
        dtype: That of the results.

    The other attributes are those of a `Problem`.
    """

    dot: Callable[[jax.Array, jax.Array, Any, DTypeLike], jax.Array]
    dtype: DTypeLike
    is_transposed: bool
    is_partitioned: bool
    platform: str | None

    def by_weights(self, x: jax.Array, weights: jax.Array, sizes: jax.Array) -> jax.Array:
        groups, outputs = _Groups.of(sizes, len(x)), weights.shape[2]
        if not (tiling := self._tiling(x, weights, sizes, sums_rows=False)):
            return self.dot(groups.masked(x), weights, (((1, 2), (0, 1)), ((), ())), self.dtype)
        # Copies are made from the stack as it is stored, or XLA would transpose all of it first.
        stored = weights.mT if self.is_transposed else weights
        numbers = ((2,), (1 + self.is_transposed,)), ((0,), (0,))

        def add(total: jax.Array | None, rows: jax.Array, owners: jax.Array | None) -> jax.Array:
            matrices = stored if owners is None else stored.at[owners].get(mode="clip")
            tiles = self.dot(_rows(x, rows), matrices, numbers, self.dtype)
            total = zeros if total is None else total
            return total.at[rows].add(tiles, mode="drop", unique_indices=True)

        zeros = jnp.zeros_like(x, self.dtype, shape=(len(x), outputs))
        return self._sum_of_tiles(add, zeros, groups, tiling)

    def over_rows(self, lhs: jax.Array, rhs: jax.Array, sizes: jax.Array) -> jax.Array:
        groups = _Groups.of(sizes, len(lhs))
        if not (tiling := self._tiling(lhs, rhs, sizes, sums_rows=True)):
            lhs, rhs = (groups.masked(x).swapaxes(0, 1) for x in (lhs, rhs))
            return self.dot(lhs, rhs, _TILES_OVER_ROWS, self.dtype)
        is_one_term = tiling.starts_in_place and tiling.length == len(lhs)
        dtype = self.dtype if is_one_term or np.dtype(self.dtype).itemsize >= 4 else np.float32

        def add(total: jax.Array | None, rows: jax.Array, owners: jax.Array | None) -> jax.Array:
            terms = self.dot(_rows(lhs, rows), _rows(rhs, rows), _TILES_OVER_ROWS, dtype)
            if total is None:
                return terms
            if owners is None:
                return total + terms
            return total.at[owners].add(terms, mode="clip", indices_are_sorted=True)

        zeros = jnp.zeros_like(lhs, dtype, shape=(len(sizes), lhs.shape[1], rhs.shape[1]))
        return self._sum_of_tiles(add, zeros, groups, tiling).astype(self.dtype)

    def _tiling(
        self, lhs: jax.Array, rhs: jax.Array, sizes: jax.Array, *, sums_rows: bool
    ) -> Tiling | None:
        shape = len(lhs), len(sizes), lhs.shape[1], rhs.shape[-1]
        itemsizes = lhs.dtype.itemsize, rhs.dtype.itemsize, np.dtype(self.dtype).itemsize
        settings = self.is_transposed, self.is_partitioned, self.platform
        return Problem(*shape, *itemsizes, sums_rows, *settings).tiling()

    def _sum_of_tiles(
        self, add: Callable[..., jax.Array], zeros: jax.Array, groups: "_Groups", tiling: Tiling
    ) -> jax.Array:
        """Calls `add(total, rows, owners)` for all tiles. With no owners, each group has one."""
        length = tiling.length
        total = add(None, groups.round(0, length), None) if tiling.starts_in_place else zeros
        if self.is_partitioned and length < groups.rows:
            rounds = -(-(groups.ends - groups.starts).max() // length)
            return lax.fori_loop(
                np.int32(1), rounds, lambda i, y: add(y, groups.round(i, length), None), total
            )
        if not tiling.rounds:
            return total
        rows, owners = groups.tiles(tiling)
        if tiling.rounds == 1:
            return add(total, rows[0], owners[0])
        return lax.scan(lambda y, tiles: (add(y, *tiles), None), total, (rows, owners))[0]


def _rows(x: jax.Array, indices: jax.Array) -> jax.Array:
    """An index past the end reads zeros, so that padding never meets a NaN."""
    return x.at[indices].get(mode="fill", fill_value=0)


@dataclasses.dataclass(frozen=True)
class _Groups:
    starts: jax.Array
    ends: jax.Array
    rows: int

    @classmethod
    def of(cls, sizes: jax.Array, rows: int) -> "_Groups":
        ends = jnp.cumsum(sizes, dtype=np.int32)
        return cls(jnp.clip(ends - sizes, 0, rows), jnp.clip(ends, 0, rows), rows)

    def masked(self, x: jax.Array) -> jax.Array:
        """`x` as (rows, groups, columns), with zeros but for each row's own group."""
        row = lax.iota(np.int32, self.rows)[:, None]
        is_own = (self.starts[None] <= row) & (row < self.ends[None])
        return jnp.where(is_own[:, :, None], x[:, None], jnp.zeros((), x.dtype))

    def round(self, number: Any, length: int) -> jax.Array:
        """The rows of one tile of every group."""
        return self._from(self.starts + number * length, self.ends, length)

    def tiles(self, tiling: Tiling) -> tuple[jax.Array, jax.Array]:
        """The rows and the group of each tile that does not run in place, round by round."""
        length, shape = tiling.length, (tiling.rounds, tiling.tiles)
        starts = jnp.minimum(self.starts + length * tiling.starts_in_place, self.ends)
        counts = (self.ends - starts + length - 1) // length
        last, tile = jnp.cumsum(counts, dtype=np.int32), lax.iota(np.int32, math.prod(shape))
        # Spare tiles go to the last group, and lie past its end.
        owners = (tile[:, None] >= last[None, :-1]).sum(1, dtype=np.int32)
        first_rows = starts[owners] + (tile - (last - counts)[owners]) * length
        rows = self._from(first_rows, self.ends[owners], length)
        return rows.reshape(*shape, length), owners.reshape(shape)

    def _from(self, starts: jax.Array, ends: jax.Array, length: int) -> jax.Array:
        """Padding lies past the last row. No two indices are equal, so a scatter needs no lock."""
        rows = starts[:, None] + lax.iota(np.int32, length)[None]
        padding = self.rows + lax.iota(np.int32, rows.size).reshape(rows.shape)
        return jnp.where(rows < ends[:, None], rows, padding)
