"""Choosing how to run a ragged dot, by a roofline estimate of each way.

XLA's way is dense: every row meets every group's matrix, under a mask. That is the best for few
rows, where reading the matrices takes all the time. Tiles multiply less, and copy more.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

from mpjax._ops import thresholds
from mpjax._ops.xla_workarounds import GPUS

_SHORTEST_TILE = 8
_WIDE_BYTES = 4


class Tiling(NamedTuple):
    """How rows are cut into tiles, each of one group.

    Attributes:
        length: The rows of a tile.
        starts_in_place: Whether the first tiles of all groups are one batched matmul, on the stack
            of matrices as it is. Each other tile has a copy of its group's matrix.
        rounds: Those of the loop over the other tiles, which suffice for any group sizes.
        tiles: How many each round takes.
    """

    length: int
    starts_in_place: bool
    rounds: int = 0
    tiles: int = 0


class _Cost(NamedTuple):
    time: float  # In bytes: arithmetic counts as the traffic that takes as long.
    memory: int


@dataclasses.dataclass(frozen=True)
class Problem:
    """The sizes of a ragged dot.

    Attributes:
        inputs: The rows of each group's matrix.
        outputs: Its columns.
        operand_bytes: Those of one element.
        stored_bytes: Those of one element of the matrices, which may be yet to be rounded.
        result_bytes: Those of one element of the result.
        sums_rows: Whether the matrices are the result, as in a weight's gradient.
        is_transposed: Whether they are stored with the summed axis last.
        is_partitioned: Whether the compiler may shard them. A copy would then move between devices,
            so all tiles run in place, in as many rounds as the busiest group needs.
    """

    rows: int
    groups: int
    inputs: int
    outputs: int
    operand_bytes: int
    stored_bytes: int
    result_bytes: int
    sums_rows: bool
    is_transposed: bool
    is_partitioned: bool
    platform: str | None

    def tiling(self) -> Tiling | None:
        """The fastest way that takes about XLA's memory or less. None stands for the dense one."""
        dense = self._dense()
        room = self._masked * self.stored_bytes // self.operand_bytes + thresholds.TILE_SPARE_BYTES
        costs = {None: dense} | {tiling: self._tiled(tiling) for tiling in self._candidates(room)}
        faster = (way for way, cost in costs.items() if cost.time <= dense.time)
        return min(faster, key=lambda way: (max(costs[way].memory, room), costs[way].time))

    def _candidates(self, room: int) -> Iterator[Tiling]:
        powers = (_SHORTEST_TILE << shift for shift in range(self.rows.bit_length()))
        for length in (*(n for n in powers if n < self.rows), self.rows):
            if self.is_partitioned:
                yield Tiling(length, True)
                continue
            each = self._copy + length * (self._row_read + self._row_written)
            most = max(min(room // 2, thresholds.TILE_ROUND_BYTES) // each, 1)
            # One group may have all the rows, or each may leave a tile all but empty.
            after_first = (self.rows - 1) // length
            in_all = (self.rows + min(self.groups, self.rows) * (length - 1)) // length
            for starts_in_place, count in ((True, after_first), (False, in_all)):
                rounds = math.ceil(count / most)
                yield Tiling(length, starts_in_place, rounds, rounds and math.ceil(count / rounds))

    def _dense(self) -> _Cost:
        masked, stack = self._masked, self.groups * self._matrix
        moved = masked + stack + self.rows * self._row_written
        time = masked + max(self._arithmetic(self.groups * self.rows), moved)
        time += 2 * stack * self.is_transposed
        return _Cost(time + self._rounding.time, masked + self._rounding.memory)

    def _tiled(self, tiling: Tiling) -> _Cost:
        length, starts_in_place, rounds, tiles = tiling
        read, written = length * self._row_read, length * self._row_written
        # Its rows are gathered, multiplied, and added to the result.
        one = 2 * read + max(self._arithmetic(length), self._matrix + read + written) + 3 * written
        result = self.groups * self._matrix if self.sums_rows else self.rows * self._row_written
        time = 0.0 if self.sums_rows and starts_in_place else float(result)
        time += starts_in_place * self.groups * one
        memory = starts_in_place * self.groups * (read + written)
        has_loop = self.is_partitioned and length < self.rows
        if has_loop:
            busiest = min(self.rows, 1.5 * self.rows / self.groups + 2 * _SHORTEST_TILE)
            later = math.ceil(busiest / length) - 1
            time += later * (self.groups * one + 3 * result + thresholds.TILE_LAUNCH_BYTES)
            memory += self.sums_rows * self.groups * self._copy
        copying = 3 * self._copy if self.sums_rows else self._copy + self._stored
        time += rounds * tiles * (one + copying)
        time += max(rounds - 1, 0) * thresholds.TILE_LAUNCH_BYTES
        memory = max(memory, tiles * (self._copy + read + written))
        if starts_in_place:
            time, memory = time + self._rounding.time, memory + self._rounding.memory
        if self.sums_rows and (rounds or has_loop) and self.result_bytes < _WIDE_BYTES:
            total = self.groups * self._copy  # The sum is wide until it is whole.
            time, memory = time + 2 * total, memory + total
        return _Cost(time, memory)

    def _arithmetic(self, rows: int) -> float:
        ridge = thresholds.TILE_ROWS if self.platform in GPUS else thresholds.CPU_TILE_ROWS
        return rows * self.inputs * self.outputs * self.operand_bytes / ridge

    @property
    def _rounding(self) -> _Cost:
        """That of a rounded copy of the whole stack, where a matmul reads it whole."""
        count = self.groups * (self.stored_bytes != self.operand_bytes)
        return _Cost(count * (self._stored + self._matrix), count * self._matrix)

    @property
    def _masked(self) -> int:
        return self.groups * self.rows * self._row_read

    @property
    def _stored(self) -> int:
        return self.inputs * self.outputs * self.stored_bytes

    @property
    def _row_read(self) -> int:
        return (self.inputs + self.sums_rows * self.outputs) * self.operand_bytes

    @property
    def _row_written(self) -> int:
        return 0 if self.sums_rows else self.outputs * self.result_bytes

    @property
    def _matrix(self) -> int:
        each = self.result_bytes if self.sums_rows else self.operand_bytes
        return self.inputs * self.outputs * each

    @property
    def _copy(self) -> int:
        """The bytes of one tile's own matrix: its weights, or its term of their gradient."""
        wide = self.inputs * self.outputs * max(self.result_bytes, _WIDE_BYTES)
        return wide if self.sums_rows else self._matrix
