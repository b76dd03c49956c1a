"""Making up for the keys that a back end skips, so that it gives what the plain program does.

A masked key has no weight only if its fill is far below the logits that are left. That fails in a
row with no key left, beside a bias that is as low, or beside scores as large as a mild fill. An
empty row is put right by a formula where there is one. Any other doubt is settled as the program
runs: if a row may be wrong, the attention is computed again with no key skipped.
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

from mpjax._ops.attention.blocks import Blocks, varying
from mpjax._ops.attention.spec import ABSORBING, Arrays, AttentionSpec, Block, Scale, run_steps

_F32 = np.dtype(np.float32)
_BELOW_ANY_SCORE = -1e7  # Scores of this size have no digit left before the point in 16 bits.
_MARGIN = 40  # A logit this far below another adds nothing to a sum in f32.
_COARSE = 1e5  # Beside a bias of this size, f32 rounds the scores visibly.
_EXACT_ROWS = 32  # Of a block of the second computation. It is rare, so it should take no memory.


class BackEnd(Protocol):
    def forward(self, arrays: Arrays) -> tuple[jax.Array, jax.Array]:
        """The result, and the statistics of the softmax."""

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
class Checked:
    """`fast` as an exact back end. It need only be right where the masked keys have no weight."""

    spec: AttentionSpec
    fast: BackEnd

    def forward(self, arrays: Arrays) -> tuple[jax.Array, jax.Array]:
        result, statistics = self.fast.forward(arrays)
        if (is_empty := self._empty_rows(arrays)) is not None:
            result = self._with_empty_rows(is_empty, result, *arrays)
        if doubts := self._doubts(arrays, is_empty):
            exact = self._exact(arrays)
            result = lax.cond(_any(doubts), lambda: exact.forward(arrays)[0], lambda: result)
        return result, statistics

    def backward(
        self, arrays: Arrays, moving: Sequence[int], saved: Any, cotangent: jax.Array
    ) -> list[jax.Array]:
        is_empty, (result, statistics) = self._empty_rows(arrays), saved
        doubts = self._doubts(arrays, is_empty) + self._absorbed_rows(arrays, is_empty)
        if doubts and not isinstance(self.fast, Blocks):  # A doubtful block may hold NaN.
            matters = ((cotangent != 0) | jnp.isnan(result)).any(-1, keepdims=True)
            doubts = [doubt & matters for doubt in doubts]
        if is_empty is None:
            gradients = self.fast.backward(arrays, moving, saved, cotangent)
        else:
            saved = jnp.where(is_empty, 0, result), statistics
            gradients = self.fast.backward(arrays, moving, saved, jnp.where(is_empty, 0, cotangent))
            fill = functools.partial(self._with_empty_rows, is_empty, jnp.zeros_like(cotangent))
            _, pullback = jax.vjp(varying(fill, arrays, moving), *(arrays[i] for i in moving))
            others = pullback(cotangent)
            gradients = [x + y for x, y in zip(gradients, others, strict=True)]
        if not doubts:
            return gradients
        exact = self._exact(arrays)
        return lax.cond(
            _any(doubts), lambda: exact.backward(arrays, moving, None, cotangent), lambda: gradients
        )

    def _exact(self, arrays: Arrays) -> Blocks:
        return Blocks(self.spec, max(arrays[0].shape[-2] // _EXACT_ROWS, 1))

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

    def _doubts(self, arrays: Arrays, is_empty: jax.Array | None) -> list[jax.Array]:
        """The rows in which a masked key may have weight. None is listed if none can be."""
        spec, block = self.spec, Block.whole(arrays)
        highest = max(spec.fills.values(), default=-math.inf)
        is_mild = highest > _BELOW_ANY_SCORE
        has_rival = spec.has_bias and highest > -math.inf
        if not (is_mild or has_rival or (is_empty is None and self._can_be_empty(arrays))):
            return []
        bound = _norm(arrays[0]) * _norm(arrays[1]) if is_mild else jnp.zeros((), _F32)
        bound = lax.broadcast_to_rank(bound, arrays[0].ndim)
        ends, allowed = (
            [run_steps(spec.before, x, block) for x in (-bound, bound)],
            self._allowed(arrays),
        )
        kept = jnp.where(allowed, jnp.minimum(*ends), -jnp.inf).max(-1, keepdims=True)
        skipped = jnp.where(allowed, -jnp.inf, jnp.maximum(*ends)).max(-1, keepdims=True)
        is_right = kept > skipped + _MARGIN
        return [~is_right if is_empty is None else ~(is_right | is_empty)]

    def _absorbed_rows(self, arrays: Arrays, is_empty: jax.Array | None) -> list[jax.Array]:
        """The rows whose scores are lost in a sum, but get a gradient through it all the same."""
        spec, rows = self.spec, []
        if is_empty is not None and any(mask.is_added for mask in spec.hard_masks):
            rows.append(is_empty)
        if spec.has_bias and not isinstance(self.fast, Blocks):
            zero = jnp.zeros((1,) * arrays[0].ndim, _F32)
            offsets, allowed = (
                run_steps(spec.other_steps, zero, Block.whole(arrays)),
                self._allowed(arrays),
            )
            peak = jnp.where(allowed, offsets, -jnp.inf).max(-1, keepdims=True)
            rows.append((abs(peak) >= _COARSE) & allowed.any(-1, keepdims=True))
        return rows


def _norm(x: jax.Array) -> jax.Array:
    """The length of the longest vector."""
    return jnp.sqrt(jnp.square(x.astype(_F32)).sum(-1).max(initial=0))


def _any(rows: Sequence[jax.Array]) -> jax.Array:
    return jnp.stack([each.any() for each in rows]).any()
