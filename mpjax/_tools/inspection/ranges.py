"""The values that a module rounds, counted by exponent on their device, against their format."""

import collections
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mpjax._formats import Format
from mpjax._jaxpr import kinds
from mpjax._jaxpr.graph import Node
from mpjax._ops.dot_axes import dot_numbers, operand_axes, sides_of
from mpjax._ops.matmul import RESULT, MatmulSpec
from mpjax._ops.quantized.dot import count_lost
from mpjax._ops.scaled import amax
from mpjax._tools.inspection.matmul_index import Probe

# A bin is f32's exponent field: the first holds zeros, and the last what is not finite.
BINS = 256
BIAS = 127
CHUNK = 2**17  # Values. XLA stores a scatter's indices, so a whole tensor's would be a copy of it.

# With half of f16's last place added, the bins from 2**16 hold just what f16 rounds to infinity.
_HALF_PLACE = 1 << 12
# A layer's largest code is under 2**15, and f16 rounds what is under 2**-25 to zero.
_OCTAVES = 40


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

    def as_array(self) -> np.ndarray:
        return np.concatenate([self._counts, self._first_call, [self.flushed]], dtype=np.int64)

    def pool(self, arrays: np.ndarray) -> None:
        """Becomes the sum of the histograms whose `as_array` are the rows of `arrays`."""
        counts, first_calls, flushed = np.split(arrays, [BINS, 2 * BINS], axis=1)
        self._counts, self.flushed = counts.sum(0), int(flushed.sum())
        self._first_call = first_calls.min(0, where=counts > 0, initial=first_calls.max())

    def by_exponent(self, shift: int = 0) -> dict[int, int]:
        offset = (shift if self.probe.kind == "gradients" else 0) - BIAS
        filled = np.flatnonzero(self._counts[1:-1]) + 1
        return {int(index) + offset: int(self._counts[index]) for index in filled}

    def headroom(self, shift: int = 0) -> float:
        """How often the values can double and still fit. It is negative if they overflow."""
        return limits(self.probe.format)[1] - 1 - max(self.by_exponent(shift), default=-math.inf)

    def is_subnormal(self) -> bool:
        """Whether even the largest value is too small to keep all of the format's digits."""
        largest = max(self.by_exponent(), default=math.inf)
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


def count_probe(node: Node, probe: Probe, values: list[Any]) -> jax.Array:
    """A probe's values in each bin, and last those that round to zero under a shared scale."""
    counts = count_exponents(values[-1 if probe.slot == RESULT else probe.slot])
    spec, flushed = kinds.matmul_spec(node), jnp.uint32(0)
    if spec and probe.slot != RESULT and spec.precision.is_scaled:
        axes = operand_axes(values[0].ndim, values[1].ndim, dot_numbers(spec.params))[probe.slot]
        x = _replicated(values[probe.slot]).astype(jnp.bfloat16)
        flushed = count_lost(x, axes, spec.precision, probe.slot, spec.gradient_operand)
    elif kinds.scales_to_f16(node) and probe.slot != RESULT and probe.format is not Format.FP16:
        flushed = _count_flushed_in_f16(spec, probe.slot, values, counts)
    return jnp.append(counts, flushed)


@jax.jit
def count_exponents(x: jax.Array) -> jax.Array:
    """How many values of `x` fall in each bin, counted in memory that its size does not change."""
    x = _replicated(x)
    empty = jnp.zeros_like(x, np.uint32, shape=(BINS,))
    if x.size <= CHUNK:
        return empty.at[_bin(x).ravel()].add(1)
    # Chunks are cut along the axes that `x` has, since flattening it can cost a copy too.
    axis = next(a for a in range(x.ndim) if math.prod(x.shape[a + 1 :]) <= CHUNK)
    length, whole = x.shape[axis], x.shape[axis + 1 :]
    step = min(length, CHUNK // math.prod(whole))
    grid, window = (*x.shape[:axis], -(-length // step)), (*[1] * axis, step, *whole)

    def add_chunk(index: jax.Array, counts: jax.Array) -> jax.Array:
        *outer, block = jnp.unravel_index(index, grid)
        start = jnp.minimum(block * step, length - step)  # The last overlaps the one before.
        is_new = start + lax.broadcasted_iota(start.dtype, window, axis) >= block * step
        chunk = lax.dynamic_slice(x, (*outer, start, *[0] * len(whole)), window)
        return counts.at[_bin(chunk).ravel()].add(is_new.ravel().astype(np.uint32))

    return lax.fori_loop(0, math.prod(grid), add_chunk, empty)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _count_flushed_in_f16(
    spec: MatmulSpec, slot: int, operands: list[jax.Array], counts: jax.Array
) -> jax.Array:
    """How many values an f16 matmul rounds to zero under a row's scale, or a whole weight's.

    `counts` are the operand's bins. A large activation is judged by evenly spaced tokens.
    """
    x, side = _replicated(operands[slot]), sides_of(spec.params, *map(jnp.ndim, operands[:2]))[slot]
    is_grouped = any(spec.params.get(f"{name}_group_count", 1) > 1 for name in ("feature", "batch"))
    is_balanced = spec.weight is None and spec.scores != RESULT
    if is_balanced or is_grouped or not x.size:
        return jnp.uint32(0)
    shared: dict[int | None, tuple[int, ...]] = {
        slot: (*side.free, *side.summed),
        RESULT: (*side.free, *side.window),
    }
    axes = shared.get(spec.weight, side.summed)
    tokens = () if slot == spec.weight else set(range(x.ndim)).difference(axes)

    def count(values: jax.Array) -> jax.Array:
        if tokens:
            axis = max(tokens, key=x.shape.__getitem__)
            values = lax.slice_in_dim(values, 0, None, max(x.size // CHUNK, 1), axis)
        is_flushed = (values != 0) & (jnp.abs(values) < amax(values, axes) * 2.0**-_OCTAVES)
        return jnp.round(is_flushed.mean(dtype=np.float32) * float(x.size)).astype(np.uint32)

    if jax.process_count() > 1:  # On CPUs, a branch with collectives can deadlock beside callbacks.
        return count(x)
    # The branch also keeps XLA from fusing the sample with what made `x`, and holding that longer.
    is_filled = counts[1:-1] > 0
    span = len(is_filled) - 1 - is_filled[::-1].argmax() - is_filled.argmax()
    return lax.cond(span >= _OCTAVES, count, lambda x: jnp.zeros_like(x, np.uint32, shape=()), x)


def _bin(values: jax.Array) -> jax.Array:
    largest = np.finfo(np.float32).max
    magnitude = jnp.minimum(jnp.abs(values), largest).astype(np.float32)
    field = (lax.bitcast_convert_type(magnitude, np.int32) + _HALF_PLACE) >> 23
    return jnp.where(jnp.isfinite(values), jnp.minimum(field, BINS - 2), BINS - 1)


def _replicated(x: jax.Array) -> jax.Array:
    """An explicit mesh has no rule for flattening or scattering what it shards."""
    whole = jax.typeof(x).sharding.update(spec=jax.P())
    return jax.sharding.reshard(x, whole) if whole.mesh.explicit_axes else x
