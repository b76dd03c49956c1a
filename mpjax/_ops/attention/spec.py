"""What an attention computes: `after(softmax(before(q @ k.T))) @ v`.

Queries are (*batch, *group, rows, depth), and keys and values (*batch, columns, depth). An *extra*,
such as a bias or a mask, has the axes of the scores, with size 1 where it is the same throughout.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mpjax._formats import Precision

HARD_FILL = -1e4  # The mildest fill in common use that is meant to leave a key no weight.
ABSORBING = -1e9  # Added to a logit, this leaves nothing of it in f32.
COARSE = 1e5  # Beside a bias of this size, f32 rounds the scores visibly.
MARGIN = 40  # A logit this far below another adds nothing to a sum in f32.

Arrays = Sequence[jax.Array]  # Queries, keys, values, and then the extras.


class Span(NamedTuple):
    """Some rows or columns. In a loop, `start` is traced."""

    start: Any
    size: int


class Block(NamedTuple):
    """Some rows and columns of the scores, with the extras cut to them."""

    rows: Span
    columns: Span
    extras: Sequence[jax.Array]

    @classmethod
    def whole(cls, arrays: Arrays) -> "Block":
        return cls(Span(0, arrays[0].shape[-2]), Span(0, arrays[1].shape[-2]), arrays[3:])


class Band(NamedTuple):
    """The keys that a query sees: those whose position less its own is within these bounds."""

    low: int
    high: int

    @classmethod
    def whole(cls, rows: int, columns: int) -> "Band":
        return cls(1 - rows, columns - 1)

    def __and__(self, other: "Band") -> "Band":
        return Band(max(self.low, other.low), min(self.high, other.high))

    def reaches_each_row(self, rows: int, columns: int) -> bool:
        return self.low <= min(self.high, columns - rows) and self.high >= 0

    def dense(self, rows: Span, columns: Span) -> jax.Array | None:
        """As booleans over a block of the scores, or None if it is known to cover that."""
        shape, shift = (rows.size, columns.size), columns.start - rows.start
        offset = lax.broadcasted_iota(np.int32, shape, 1) - lax.broadcasted_iota(np.int32, shape, 0)
        offset += shift
        is_traced = not isinstance(shift, int)
        bounds = [offset >= self.low] if is_traced or shift - rows.size + 1 < self.low else []
        bounds += [offset <= self.high] if is_traced or shift + columns.size - 1 > self.high else []
        return all_of(bounds)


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
class Condition:
    """Which keys each query may see. All of its parts must hold.

    Attributes:
        extras: The positions of boolean extras.
        lengths: Those of integer extras, which say how many keys come before the padding.
    """

    band: Band | None = None
    extras: tuple[int, ...] = ()
    lengths: tuple[int, ...] = ()

    def __and__(self, other: "Condition") -> "Condition":
        band = self.band & other.band if self.band and other.band else self.band or other.band
        return Condition(band, self.extras + other.extras, self.lengths + other.lengths)

    def dense(self, block: Block) -> jax.Array | None:
        """As booleans over `block`, or None if it is known to hold throughout."""
        terms = [block.extras[i] for i in self.extras]
        for lengths in (block.extras[i] for i in self.lengths):
            columns = block.columns.start + lax.iota(np.int32, block.columns.size)
            terms.append(lax.broadcast_to_rank(columns, lengths.ndim) < lengths)
        return all_of([*terms, self.band and self.band.dense(block.rows, block.columns)])


@dataclasses.dataclass(frozen=True)
class Mask:
    """Where the condition is false, sets `fill`, or else adds it."""

    condition: Condition
    fill: float
    is_added: bool = False

    def __call__(self, x: jax.Array, block: Block) -> jax.Array:
        if (allowed := self.condition.dense(block)) is None:
            return x
        allowed = lax.broadcast_to_rank(allowed, x.ndim)
        return jnp.where(allowed, x, x + self.fill if self.is_added else self.fill)


Step = Scale | Cap | Arithmetic | Mask  # On the logits or the weights. Each is monotonic.


@dataclasses.dataclass(frozen=True)
class AttentionSpec:
    """The parameter of the primitives.

    Attributes:
        precision: That of both matmuls. It is not quantized.
        before: The steps from the scores to the softmax.
        after: Those from the softmax to the values, such as dropout.
        sink: The position of an extra that is one more logit of each row, and has no value.
        saved_dtype: Under a wide precision, a narrower dtype in which to save the operands.
        mark: That under which a budget's checkpoint saves it.
    """

    precision: Precision
    out_dtype: np.dtype
    before: tuple[Step, ...] = ()
    after: tuple[Step, ...] = ()
    sink: int | None = None
    saved_dtype: np.dtype | None = None
    mark: Any = None

    @property
    def dtype(self) -> np.dtype:
        return self.precision.jax_dtype

    @property
    def is_scaled(self) -> bool:
        """Whether it holds its operands under scales. It then takes and gives f32."""
        return self.precision is Precision.FP16

    @property
    def is_wide(self) -> bool:
        """Whether it computes in f32, tf32 or f64."""
        return self.dtype.itemsize >= 4

    @property
    def code_dtype(self) -> np.dtype | None:
        """That of the codes which it saves, or None if it saves its operands as they are."""
        return self.dtype if self.is_scaled else self.saved_dtype

    @property
    def logits_dtype(self) -> np.dtype:
        return self.dtype if self.is_wide else np.dtype(np.float32)

    @property
    def operand_dtype(self) -> np.dtype:
        return np.dtype(np.float32) if self.is_scaled else self.dtype

    @functools.cached_property
    def fills(self) -> dict[int, float]:
        """The *hard* masks by their place in `before`, each with the fill that reaches the softmax.

        A back end may skip the keys that these strike. `checked.py` makes up for that.
        """
        fills: dict[int, float] = {}
        has_bias = any(map(is_bias, self.before))
        for place, step in enumerate(self.before):
            if isinstance(step, Scale) and 0 < step.factor < math.inf:
                fills = {earlier: fill * step.factor for earlier, fill in fills.items()}
            elif isinstance(step, Mask) and step.fill <= HARD_FILL:
                # With no band to skip, an added fill is better taken for the bias that it is.
                is_absorbing = step.fill <= ABSORBING and not has_bias
                if not step.is_added or step.condition.band or is_absorbing:
                    fills[place] = step.fill
            elif not (is_bias(step) or (isinstance(step, Mask) and step.is_added)):
                fills = {}
        hard = {place: fill for place, fill in fills.items() if fill <= HARD_FILL}
        softened: Any = (self.before[place] for place in fills.keys() - hard.keys())
        return hard if all(mask.is_added for mask in softened) else {}

    @property
    def hard_masks(self) -> list[Mask]:
        return [s for p, s in enumerate(self.before) if p in self.fills and isinstance(s, Mask)]

    @property
    def other_steps(self) -> list[Step]:
        """What the logits of the keys that no hard mask strikes go through."""
        return [step for place, step in enumerate(self.before) if place not in self.fills]

    @property
    def has_bias(self) -> bool:
        """Whether anything but the hard masks moves some logits apart from others."""
        return any(is_bias(step) or isinstance(step, Mask) for step in self.other_steps)

    @property
    def condition(self) -> Condition:
        """That of all hard masks."""
        return functools.reduce(operator.and_, (m.condition for m in self.hard_masks), Condition())

    @property
    def changes_weights(self) -> bool:
        """Whether `after` does more than to clear what a hard mask struck, as `where=` does."""
        return not {Mask(mask.condition, 0.0) for mask in self.hard_masks} >= set(self.after)

    @property
    def scale(self) -> float:
        """The product of the constant factors before the softmax."""
        return math.prod(step.factor for step in self.before if isinstance(step, Scale))

    def band(self, rows: int, columns: int) -> Band:
        """The band of the hard masks, if each row has a key in it and no weight leaves it."""
        whole = Band.whole(rows, columns)
        band = whole & (self.condition.band or whole)
        is_enough = band.reaches_each_row(rows, columns) and all(map(_keeps_zero, self.after))
        return band if is_enough else whole

    def __repr__(self) -> str:
        steps = (*self.before, "softmax" if self.sink is None else "sink softmax", *self.after)
        names = (
            s if isinstance(s, str) else getattr(s, "operation", type(s).__name__) for s in steps
        )
        return f"{self.precision}:{' '.join(names).lower()}"


class BackEnd(Protocol):
    @property
    def spec(self) -> AttentionSpec: ...

    def forward(self, arrays: Arrays) -> tuple[jax.Array, jax.Array]:
        """The result, and the statistics of the softmax, with NaN for a row that may be wrong."""

    def backward(
        self, arrays: Arrays, moving: Sequence[int], saved: Any, cotangent: jax.Array
    ) -> list[jax.Array]:
        """The gradients of the arrays at `moving`, given what `forward` gave."""


def _keeps_zero(step: Step) -> bool:
    if isinstance(step, Scale):
        return math.isfinite(step.factor)
    return isinstance(step, Cap) or (isinstance(step, Mask) and step.fill == 0)


def is_bias(step: Step) -> bool:
    return isinstance(step, Arithmetic) and step.operation in ("add", "sub")


def all_of(terms: Iterable[jax.Array | None]) -> jax.Array | None:
    """The conjunction of masks whose last axes line up. None stands for true throughout."""
    given = [term for term in terms if term is not None]
    rank = max((term.ndim for term in given), default=0)
    given = [lax.broadcast_to_rank(term, rank) for term in given]
    return functools.reduce(operator.and_, given) if given else None


def run_steps(steps: Sequence[Step], x: jax.Array, block: Block) -> jax.Array:
    for step in steps:
        x = step(x, block)
    return x


def score_bound(queries: jax.Array, keys: jax.Array) -> jax.Array:
    """A bound of each row's scores, masked ones too, by the Cauchy-Schwarz inequality."""
    own, others = (jnp.linalg.norm(x.astype(np.float32), axis=-1) for x in (queries, keys))
    return own * jnp.expand_dims(others.max(-1, initial=0), range(keys.ndim - 2, own.ndim))
