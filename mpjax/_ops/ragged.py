"""A ragged dot as batched matmuls, each of which multiplies rows of one group by its weights.

On a GPU and a CPU, XLA multiplies every row by every group's weights, and masks the result.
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

from mpjax._ops import thresholds
from mpjax._ops.dot_axes import merged

# (rows, inputs) by (groups, inputs, outputs), and (rows, inputs) by (rows, outputs).
BY_WEIGHTS = lax.RaggedDotDimensionNumbers((((1,), (1,)), ((), ())), [0], [0])
OVER_ROWS = lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), [0], [])
_TILES_BY_WEIGHTS = ((2,), (1,)), ((0,), (0,))
_TILES_OVER_ROWS = ((1,), (1,)), ((0,), (0,))

Product = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


def gains_from_tiles(
    platform: str | None, operands: Sequence[Any], numbers: lax.RaggedDotDimensionNumbers
) -> bool:
    """A TPU has a ragged matmul of its own, and a ragged batch axis is a plain dot's."""
    is_static = all(isinstance(size, int) and size for x in operands for size in x.shape)
    _, (batch, _) = numbers.dot_dimension_numbers
    if platform == "tpu" or not is_static or numbers.lhs_ragged_dimensions[0] in batch:
        return False
    return bool(operands[2].shape[-1] >= thresholds.TILED_GROUPS)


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
        dot: Multiplies two stacks of matrices, given dimension numbers and the result's dtype.
        dtype: That of the results.
        is_partitioned: Whether the compiler may shard the weights. Gathering those of each tile
            would then move them between devices, so each group takes one tile at a time.
    """

    dot: Callable[[jax.Array, jax.Array, Any, DTypeLike], jax.Array]
    dtype: DTypeLike
    is_partitioned: bool

    def by_weights(self, x: jax.Array, weights: jax.Array, sizes: jax.Array) -> jax.Array:
        groups = _Groups.of(sizes, len(x))
        owner, rank = groups.of_rows()

        def product(rows: jax.Array, weights: jax.Array) -> jax.Array:
            tiles = self.dot(_rows(x, rows), weights, _TILES_BY_WEIGHTS, self.dtype)
            return tiles.reshape(-1, tiles.shape[-1])

        if not self.is_partitioned:
            owners, rows, first = groups.tiles()
            place = jnp.where(rank < 0, rows.size, first[owner] * rows.shape[1] + rank)
            return _rows(product(rows, _rows(weights, owners, "clip")), place)

        def in_round(number: Any) -> jax.Array:
            rows = groups.round(number)
            place = owner * rows.shape[1] + rank % rows.shape[1]
            is_now = rank // rows.shape[1] == number
            return _rows(product(rows, weights), jnp.where(is_now, place, rows.size))

        return groups.sum_of_rounds(in_round)

    def over_rows(self, lhs: jax.Array, rhs: jax.Array, sizes: jax.Array) -> jax.Array:
        groups = _Groups.of(sizes, len(lhs))
        wide = np.float32 if np.dtype(self.dtype).itemsize < 4 else self.dtype

        def product(rows: jax.Array) -> jax.Array:
            return self.dot(_rows(lhs, rows), _rows(rhs, rows), _TILES_OVER_ROWS, wide)

        if self.is_partitioned:
            total = groups.sum_of_rounds(lambda number: product(groups.round(number)))
        else:
            owners, rows, _ = groups.tiles()
            total = jax.ops.segment_sum(product(rows), owners, len(sizes), indices_are_sorted=True)
        return total.astype(self.dtype)


def _rows(x: jax.Array, indices: jax.Array, mode: str = "fill") -> jax.Array:
    """An index past the end reads zeros, so that padding never meets a NaN."""
    return x.at[indices].get(mode=mode, fill_value=0 if mode == "fill" else None)


@dataclasses.dataclass(frozen=True)
class _Groups:
    starts: jax.Array
    ends: jax.Array
    rows: int

    @classmethod
    def of(cls, sizes: jax.Array, rows: int) -> "_Groups":
        ends = jnp.cumsum(sizes, dtype=np.int32)
        return cls(jnp.clip(ends - sizes, 0, rows), jnp.clip(ends, 0, rows), rows)

    def of_rows(self) -> tuple[jax.Array, jax.Array]:
        """Each row's group, and its place in it, which is -1 after the last group."""
        row = lax.iota(np.int32, self.rows)
        owner = _owners(self.ends, row)
        return owner, jnp.where(row < self.ends[-1], row - self.starts[owner], -1)

    def tiles(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Enough tiles for any sizes: the group of each, its rows, and each group's first tile."""
        mean = max(self.rows // len(self.ends), 1)
        # Longer tiles multiply more padding, and shorter ones gather more weights.
        length = 1 << min(mean, math.isqrt(mean * thresholds.TILE_ROWS)).bit_length() - 1
        most = (self.rows + min(len(self.ends), self.rows) * (length - 1)) // length
        counts = (self.ends - self.starts + length - 1) // length
        last, tile = jnp.cumsum(counts, dtype=np.int32), lax.iota(np.int32, most)
        owners, first = _owners(last, tile), last - counts
        starts = self.starts[owners] + (tile - first[owners]) * length
        return owners, self._from(starts, self.ends[owners], length), first

    def round(self, number: Any) -> jax.Array:
        """The rows of one tile of every group."""
        return self._from(self.starts + number * self._round_length, self.ends, self._round_length)

    def sum_of_rounds(self, term: Callable[[Any], jax.Array]) -> jax.Array:
        """The largest group decides how many there are."""
        rounds = -(-(self.ends - self.starts).max() // self._round_length)
        return lax.fori_loop(np.int32(1), rounds, lambda i, total: total + term(i), term(0))

    @property
    def _round_length(self) -> int:
        """From one to two times the mean size, so that balanced groups take one round."""
        return 1 << (self.rows // len(self.ends)).bit_length()

    def _from(self, starts: jax.Array, ends: jax.Array, length: int) -> jax.Array:
        rows = starts[:, None] + lax.iota(np.int32, length)[None]
        return jnp.where(rows < ends[:, None], rows, self.rows)


def _owners(ends: jax.Array, positions: jax.Array) -> jax.Array:
    """The group of each position. Those after the last group count as its own."""
    return (positions[:, None] >= ends[None, :-1]).sum(1, dtype=np.int32)
