"""Making up for the keys that a back end skips, so that it gives what the plain program does.

A masked key has no weight only if its fill is far below the logits that are left. That fails in a
row with no key left, beside a bias that is as low, or beside scores as large as a mild fill. An
empty row is put right by a formula where there is one. A row that may still be wrong gets NaN for
its statistic, and `Checked` computes it again.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mpjax._jaxpr.tracing import varying
from mpjax._ops.attention.spec import (
    ABSORBING,
    COARSE,
    MARGIN,
    Arrays,
    AttentionSpec,
    Block,
    Scale,
    run_steps,
    score_bound,
)

_F32 = np.dtype(np.float32)
_BELOW_ANY_SCORE = -1e7  # Scores of this size have no digit left before the point in 16 bits.


class BackEnd(Protocol):
    @property
    def spec(self) -> AttentionSpec: ...

    def forward(self, arrays: Arrays) -> tuple[jax.Array, jax.Array]:
        """The result, and the statistics of the softmax, with NaN for a row that may be wrong."""

    def backward(
        self, arrays: Arrays, moving: Sequence[int], saved: Any, cotangent: jax.Array
    ) -> list[jax.Array]:
        """The gradients of the arrays at `moving`, given what `forward` gave."""


def empty_row_logit(spec: AttentionSpec) -> float | None:
    """The one logit of all keys in a row that the hard masks leave none, if there is just one."""
    masks, fills = spec.hard_masks, set(spec.fills.values())
    if len(fills) != 1 or (spec.after and (spec.changes_weights or len(masks) > 1)):
        return None
    later = (s for p, s in enumerate(spec.before) if p > min(spec.fills) and p not in spec.fills)
    is_level = all(isinstance(step, Scale) for step in later)
    if any(mask.is_added for mask in masks):
        is_level &= len(masks) == 1 and masks[0].fill <= ABSORBING and not spec.has_bias
    return fills.pop() if is_level or fills == {-math.inf} else None


@dataclasses.dataclass(frozen=True)
class Shortcut:
    """A back end made of `fast`, which need only be right where the masked keys have no weight."""

    spec: AttentionSpec
    fast: BackEnd

    def forward(self, arrays: Arrays) -> tuple[jax.Array, jax.Array]:
        result, statistics = self.fast.forward(arrays)
        if (is_empty := self._empty_rows(arrays)) is not None:
            result = self._with_empty_rows(is_empty, result, *arrays)
        if self.has_doubts(arrays):
            statistics = jnp.where(self._is_right(arrays, is_empty)[..., 0], statistics, jnp.nan)
        return result, statistics

    def backward(
        self, arrays: Arrays, moving: Sequence[int], saved: Any, cotangent: jax.Array
    ) -> list[jax.Array]:
        is_empty, (result, statistics) = self._empty_rows(arrays), saved
        if is_empty is None:
            return self.fast.backward(arrays, moving, saved, cotangent)
        saved = jnp.where(is_empty, 0, result), statistics
        gradients = self.fast.backward(arrays, moving, saved, jnp.where(is_empty, 0, cotangent))
        fill = functools.partial(self._with_empty_rows, is_empty, jnp.zeros_like(cotangent))
        _, pullback = jax.vjp(varying(fill, arrays, moving), *(arrays[i] for i in moving))
        return [x + y for x, y in zip(gradients, pullback(cotangent), strict=True)]

    def has_doubts(self, arrays: Arrays) -> bool:
        """Whether a masked key can have weight in a row that no formula puts right."""
        highest = max(self.spec.fills.values(), default=-math.inf)
        has_rival = self.spec.has_bias and highest > -math.inf
        lacks_formula = self._can_be_empty(arrays) and empty_row_logit(self.spec) is None
        return self._is_mild or has_rival or lacks_formula

    def absorbed_rows(self, arrays: Arrays, rounds_bias: bool) -> list[jax.Array]:
        """The rows whose scores are lost in a sum, but get a gradient through it all the same."""
        spec, rows, is_empty = self.spec, [], self._empty_rows(arrays)
        if is_empty is not None and any(mask.is_added for mask in spec.hard_masks):
            rows.append(is_empty)
        if spec.has_bias and rounds_bias:
            zero, allowed = jnp.zeros((1,) * arrays[0].ndim, _F32), self._allowed(arrays)
            offsets = run_steps(spec.other_steps, zero, Block.whole(arrays))
            peak = jnp.where(allowed, offsets, -jnp.inf).max(-1, keepdims=True)
            rows.append((abs(peak) >= COARSE) & allowed.any(-1, keepdims=True))
        return rows

    @property
    def _is_mild(self) -> bool:
        return any(fill > _BELOW_ANY_SCORE for fill in self.spec.fills.values())

    def _can_be_empty(self, arrays: Arrays) -> bool:
        condition, rows, columns = self.spec.condition, arrays[0].shape[-2], arrays[1].shape[-2]
        has_keys = condition.band is None or condition.band.reaches_each_row(rows, columns)
        return bool(condition.extras or condition.lengths) or not has_keys

    def _allowed(self, arrays: Arrays) -> jax.Array:
        allowed = self.spec.condition.dense(Block.whole(arrays))
        return lax.broadcast_to_rank(
            jnp.asarray(True if allowed is None else allowed), arrays[0].ndim
        )

    def _empty_rows(self, arrays: Arrays) -> jax.Array | None:
        """The rows with no key, if there may be some and the formula for them holds."""
        if not self._can_be_empty(arrays) or empty_row_logit(self.spec) is None:
            return None
        return ~self._allowed(arrays).any(-1, keepdims=True)

    def _with_empty_rows(self, is_empty: jax.Array, result: Any, *arrays: jax.Array) -> jax.Array:
        """In an empty row, all keys have the same weight."""
        queries, keys, values, *extras = arrays
        spec, logit = self.spec, empty_row_logit(self.spec) or 0.0
        mean = values.mean(-2, _F32, keepdims=True)
        mean = jnp.expand_dims(mean, tuple(range(keys.ndim - 2, queries.ndim - 2)))
        if spec.after:
            mean = jnp.zeros_like(mean)
        elif spec.sink is not None:
            mean *= jax.nn.sigmoid(
                logit + math.log(keys.shape[-2]) - extras[spec.sink].astype(_F32)
            )
        elif logit == -math.inf:  # A factor of NaN reaches the gradient, so only where it must.
            mean *= jnp.where(is_empty.any(-2, keepdims=True), jnp.nan, 1)
        return jnp.where(is_empty, mean, result.astype(_F32)).astype(spec.out_dtype)

    def _is_right(self, arrays: Arrays, is_empty: jax.Array | None) -> jax.Array:
        """The rows in which no masked key can have weight."""
        block, allowed = Block.whole(arrays), self._allowed(arrays)
        bound = jnp.zeros((1,) * arrays[0].ndim, _F32)
        if self._is_mild:  # One bound for all rows, or the test would be as large as the scores.
            bound += score_bound(*arrays[:2]).max(initial=0)
        ends = [run_steps(self.spec.before, x, block) for x in (-bound, bound)]
        kept = jnp.where(allowed, jnp.minimum(*ends), -jnp.inf).max(-1, keepdims=True)
        skipped = jnp.where(allowed, -jnp.inf, jnp.maximum(*ends)).max(-1, keepdims=True)
        is_right = kept > skipped + MARGIN
        return is_right if is_empty is None else is_right | is_empty
