"""What an attention computes: `after(softmax(before(q @ k.T))) @ v`.

Queries are (*batch, *group, rows, depth), and keys and values (*batch, columns, depth). An *extra*,
such as a bias or a mask, has the axes of the scores, with size 1 where it is the same throughout.
"""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mpjax._formats import Precision

HARD_FILL = -1e4  # A logit this low has no weight. The mildest fill in common use.


class Band(NamedTuple):
    """The keys that a query sees: those whose position less its own is within these bounds."""

    low: int
    high: int

    def __and__(self, other: "Band") -> "Band":
        return Band(max(self.low, other.low), min(self.high, other.high))

    def dense(self, rows: range, columns: range) -> jax.Array | None:
        """As booleans over a block of the scores, or None if it covers that."""
        shape = len(rows), len(columns)
        offset = lax.broadcasted_iota(np.int32, shape, 1) - lax.broadcasted_iota(np.int32, shape, 0)
        offset += columns.start - rows.start
        bounds = [offset >= self.low] if columns[0] - rows[-1] < self.low else []
        bounds += [offset <= self.high] if columns[-1] - rows[0] > self.high else []
        return functools.reduce(operator.and_, bounds) if bounds else None


class Block(NamedTuple):
    """Some rows and columns of the scores, with the extras cut to them."""

    rows: range
    columns: range
    extras: Sequence[jax.Array]


class Step(Protocol):
    """One elementwise step on the logits or the weights."""

    def __call__(self, x: jax.Array, block: Block) -> jax.Array: ...


@dataclasses.dataclass(frozen=True)
class Scale:
    factor: float

    def __call__(self, x: jax.Array, block: Block) -> jax.Array:
        return x * self.factor


@dataclasses.dataclass(frozen=True)
class Cap:
    def __call__(self, x: jax.Array, block: Block) -> jax.Array:
        return jnp.tanh(x)


@dataclasses.dataclass(frozen=True)
class Arithmetic:
    """`operator.add`, `sub`, `mul` or `truediv`, with the extra at this position."""

    operation: str
    extra: int

    def __call__(self, x: jax.Array, block: Block) -> jax.Array:
        return getattr(operator, self.operation)(x, block.extras[self.extra].astype(x.dtype))


@dataclasses.dataclass(frozen=True)
class Mask:
    """Where the band or any of some boolean extras is false, sets `fill`, or else adds it."""

    band: Band | None
    extras: tuple[int, ...]
    fill: float
    is_added: bool = False

    def allowed(self, block: Block) -> jax.Array | None:
        band = self.band and self.band.dense(block.rows, block.columns)
        terms = [block.extras[i] for i in self.extras]
        if band is not None:
            terms.append(band.reshape((1,) * (terms[0].ndim - 2) + band.shape) if terms else band)
        return functools.reduce(operator.and_, terms) if terms else None

    def __call__(self, x: jax.Array, block: Block) -> jax.Array:
        if (allowed := self.allowed(block)) is None:
            return x
        allowed = lax.broadcast_to_rank(allowed, x.ndim)
        return jnp.where(allowed, x, x + self.fill if self.is_added else self.fill)


@dataclasses.dataclass(frozen=True)
class AttentionSpec:
    """The parameter of the primitives.

    Attributes:
        precision: That of both matmuls: bf16 or f16.
        before: The steps from the scores to the softmax.
        after: Those from the softmax to the values, such as dropout.
    """

    precision: Precision
    out_dtype: np.dtype
    before: tuple[Step, ...] = ()
    after: tuple[Step, ...] = ()

    @property
    def dtype(self) -> np.dtype:
        return self.precision.jax_dtype

    @functools.cached_property
    def masks(self) -> dict[Mask, float]:
        """The masks whose logits reach the softmax with no weight, each with its final fill."""
        fills: dict[Mask, float] = {}
        for step in self.before:
            if isinstance(step, Mask):
                fills[step] = step.fill
            elif isinstance(step, Scale):
                fills = {mask: fill * step.factor for mask, fill in fills.items()}
            elif not _is_bias(step):
                fills = {}
        return {mask: fill for mask, fill in fills.items() if fill <= HARD_FILL}

    @property
    def has_bias(self) -> bool:
        return any(map(_is_bias, self.before))

    @property
    def empty_row_fill(self) -> float | None:
        """The one logit of a row that its masks leave no key, if they alone decide that.

        Such a row is the mean of the values, which is put right after the fused operation.
        """
        fills = set(self.masks.values())
        is_plain = all(
            isinstance(s, Scale) or s in self.masks for s in self.before[self._first_mask :]
        )
        is_set = not (self.has_bias or self.after or any(mask.is_added for mask in self.masks))
        return fills.pop() if len(fills) == 1 and is_plain and is_set else None

    def band(self, rows: int, columns: int) -> Band:
        """The band outside which no score needs computing.

        A row with no key in the band spreads its weight over all columns. So a band counts only
        where there is no such row, or that row is put right afterwards.
        """
        whole = Band(1 - rows, columns - 1)
        if not all(map(_keeps_zero, self.after)):
            return whole
        band = functools.reduce(operator.and_, filter(None, (m.band for m in self.masks)), whole)
        reaches_each_row = band.low <= band.high and band.high >= 0 and band.low <= columns - rows
        is_static = not any(
            isinstance(s, Arithmetic) or getattr(s, "extras", ()) for s in self.before
        )
        is_static &= all(step in self.masks for step in self.before if isinstance(step, Mask))
        return (
            band if reaches_each_row and (is_static or self.empty_row_fill is not None) else whole
        )

    def allowed(self, block: Block, rank: int) -> jax.Array | None:
        """Where no hard mask strikes."""
        terms = [term for mask in self.masks if (term := mask.allowed(block)) is not None]
        terms = [lax.broadcast_to_rank(term, rank) for term in terms]
        return functools.reduce(operator.and_, terms) if terms else None

    @property
    def _first_mask(self) -> int:
        return next((i for i, step in enumerate(self.before) if isinstance(step, Mask)), 0)

    def __repr__(self) -> str:
        steps = (*self.before, "softmax", *self.after)
        names = (
            s if isinstance(s, str) else getattr(s, "operation", type(s).__name__) for s in steps
        )
        return f"{self.precision}:{' '.join(names).lower()}"


def _keeps_zero(step: Step) -> bool:
    return isinstance(step, Scale | Cap) or (isinstance(step, Mask) and step.fill == 0)


def _is_bias(step: Step) -> bool:
    return isinstance(step, Arithmetic) and step.operation in ("add", "sub")


def run_steps(steps: Sequence[Step], x: jax.Array, block: Block) -> jax.Array:
    for step in steps:
        x = step(x, block)
    return x
