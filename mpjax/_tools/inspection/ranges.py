"""The values that a module rounds, against the format that they are rounded to."""

import collections
import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from mpjax._formats import Format
from mpjax._tools.inspection.counting import BIAS, BINS
from mpjax._tools.inspection.matmul_index import Probe


@dataclasses.dataclass(frozen=True)
class Range:
    """The magnitudes of one module's activations, weights or gradients, before rounding.

    Attributes:
        format: The one whose range they must fit. For values that a matmul scales, it is their
            format before that: f32 under f16, and bf16 under a quantized format.
        histogram: For each exponent `e`, how many lie between `2**e` and `2**(e + 1)`.
        overflow: The share of the finite, nonzero values that round to infinity.
        underflow: The share of them that round to zero, also beside far larger ones under a scale.
    """

    format: Format
    histogram: dict[int, int]
    overflow: float
    underflow: float

    @property
    def exponents(self) -> tuple[int, int] | None:
        """The powers of two that they lie between, or None if all are zero."""
        return (min(self.histogram), max(self.histogram) + 1) if self.histogram else None


def limits(fmt: Format) -> tuple[int, int]:
    """Values under 2 to the first round to zero, and those from 2 to the second to infinity."""
    return round(math.log2(fmt.smallest_subnormal)) - 1, math.frexp(fmt.max)[1]


class Histogram:
    """What one probe has seen, over all its calls. `shift` multiplies gradients by 2**shift."""

    def __init__(self, probe: Probe) -> None:
        self.probe = probe
        self.flushed = 0
        self._counts = np.zeros(BINS, np.int64)
        self._first_call = np.zeros(BINS, np.int64)
        self._calls = 0

    def add(self, counts: np.ndarray, flushed: int) -> None:
        self._first_call[self._counts == 0] = self._calls
        self._counts += counts
        self.flushed += min(flushed, int(counts[1:].sum()))  # It may be an estimate.
        self._calls += 1

    def by_exponent(self, shift: int = 0) -> dict[int, int]:
        offset = (shift if self.probe.kind == "gradients" else 0) - BIAS
        filled = np.flatnonzero(self._counts[1:-1]) + 1
        return {int(index) + offset: int(self._counts[index]) for index in filled}

    def headroom(self, shift: int = 0) -> float:
        """How often the values can double and still fit. It is negative if they overflow."""
        return limits(self.probe.format)[1] - 1 - max(self.by_exponent(shift), default=-math.inf)

    def is_subnormal(self, shift: int = 0) -> bool:
        """Whether even the largest value is too small to keep all of the format's digits."""
        largest = max(self.by_exponent(shift), default=math.inf)
        return largest < math.log2(self.probe.format.smallest_normal)

    def is_flushed(self) -> bool:
        """Whether most values round to zero beside far larger ones that share their f16 scale."""
        return self.probe.format is Format.FP32 and 2 * self.flushed > int(self._counts[1:].sum())

    def overflow_time(self, shift: int) -> tuple | None:
        """When it first overflowed, as a key that sorts in the order of the program."""
        excess = -self.headroom(shift)
        if excess <= 0:
            return None
        return self._time(np.flatnonzero(self._counts[:-1])[-1] - np.arange(int(excess)))

    def non_finite_time(self) -> tuple | None:
        """When it first met a value that is not finite even in f32."""
        return self._time(np.array([BINS - 1])) if self._counts[-1] else None

    def _time(self, bins: np.ndarray) -> tuple:
        call = self._first_call[bins[self._counts[bins] > 0]].min()
        return self.probe.loop, call // self.probe.calls_per_round, self.probe.position


def combine(histograms: Sequence[Histogram], shift: int) -> Range | None:
    """The range of those `histograms` whose format is the narrowest among them."""
    if not histograms:
        return None
    fmt = min((histogram.probe.format for histogram in histograms), key=lambda fmt: fmt.max)
    low, high = limits(fmt)
    counts: collections.Counter[int] = collections.Counter()
    lost = 0
    for histogram in histograms:
        if histogram.probe.format is fmt:
            own = histogram.by_exponent(shift)
            counts.update(own)
            lost += max(histogram.flushed, sum(count for e, count in own.items() if e < low))
    total = counts.total() or 1
    beyond = sum(count for exponent, count in counts.items() if exponent >= high)
    return Range(fmt, dict(sorted(counts.items())), beyond / total, lost / total)
