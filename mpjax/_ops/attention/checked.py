"""Making up for the keys that a back end skips, so that it gives what the plain program does.

A masked key has no weight only if its fill is far below the logits that are left. That fails in a
row with no key left, beside a bias that is as low, or beside scores as large as a mild fill.
`Shortcut` puts an empty row right by a formula where there is one, and gives a row that may still
be wrong NaN for its statistic. `Checked` then computes it again as the program runs. Only the heads
in doubt take the second answer, so that one example changes no bit of another.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mpjax._jaxpr.tracing import varying
from mpjax._ops.attention.blocks import Blocks
from mpjax._ops.attention.coded import (
    Coded,
    UnderScales,
    by_parts,
    coded_cotangent,
    decoded,
    for_rows,
    shift,
)
from mpjax._ops.attention.cudnn_call import Call
from mpjax._ops.attention.spec import (
    ABSORBING,
    COARSE,
    MARGIN,
    Arrays,
    AttentionSpec,
    BackEnd,
    Block,
    Scale,
    run_steps,
    score_bound,
)

_F32 = np.dtype(np.float32)
_BELOW_ANY_SCORE = -1e7  # Scores of this size have no digit left before the point in 16 bits.
_EXACT_ROWS = 32  # Of a block of the second computation. It is rare, so it should take no memory.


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
        saved = None if result is None else jnp.where(is_empty, 0, result), statistics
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


@dataclasses.dataclass(frozen=True)
class Checked:
    """`fast`, which skips masked keys, as an exact back end.

    Under f16 a kernel takes its queries, keys and values `Coded`, and gives its result so.
    """

    spec: AttentionSpec
    fast: BackEnd

    def forward(self, arrays: Arrays) -> tuple[jax.Array, jax.Array]:
        result, statistics = self._first.forward(arrays)
        (result,) = self._mended([result], self._marked_rows(arrays, statistics), (), arrays)
        return result, statistics

    def backward(
        self, arrays: Arrays, moving: Sequence[int], saved: Any, cotangent: Any
    ) -> list[jax.Array]:
        if isinstance(arrays[0], Coded):
            cotangent = coded_cotangent(arrays, moving, cotangent)
        gradients = self._first.backward(arrays, moving, saved, cotangent)
        doubts = self._shortcut.absorbed_rows(arrays, rounds_bias=self._is_kernel)
        if self._is_kernel:
            is_read = (decoded(cotangent) != 0) | jnp.isnan(decoded(saved[0]))
            matters = is_read.any(-1, keepdims=True)
            doubts = [doubt & matters for doubt in doubts]
            # A kernel masks by a weight of zero, which hides no NaN. In f16 its sums may overflow.
            written = (x.codes if isinstance(x, Coded) else x for x in gradients)
            doubts += [~jnp.isfinite(x.sum(-1, jnp.float32)) for x in written]
        doubts += self._marked_rows(arrays, saved[1])
        return list(map(decoded, self._mended(gradients, doubts, moving, arrays, cotangent)))

    @property
    def _shortcut(self) -> Shortcut:
        return Shortcut(self.fast.spec, self.fast)

    @property
    def _first(self) -> Any:
        is_coded = self._is_kernel and self.spec.is_scaled
        return UnderScales(self._shortcut, shift(self.spec)) if is_coded else self._shortcut

    @property
    def _is_kernel(self) -> bool:
        return not isinstance(self.fast, Blocks)

    def _marked_rows(self, arrays: Arrays, statistics: jax.Array) -> list[jax.Array]:
        can_be_marked = self._is_kernel or self._shortcut.has_doubts(arrays)
        return [jnp.isnan(statistics)] if can_be_marked else []

    def _exact(self, arrays: Arrays) -> Blocks:
        return Blocks(self.spec, max(arrays[0].shape[-2] // _EXACT_ROWS, 1))

    def _mended(self, found: Any, doubts: Arrays, moving: Sequence[int], *operands: Any) -> Any:
        """`found`, with the exact answer for each example and head in which a doubt holds.

        The operands are the arrays, and in the backward pass then the cotangent.
        """
        if not doubts:
            return found
        arrays = operands[0]
        rank = arrays[1].ndim - 2
        is_wrong = functools.reduce(operator.or_, (x.any(range(rank, x.ndim)) for x in doubts))

        def choose(right: jax.Array, fast: jax.Array) -> jax.Array:
            shared = [axis for axis in range(rank) if fast.shape[axis] == 1]
            is_taken = is_wrong.any(shared, keepdims=True)
            return jnp.where(for_rows(is_taken, fast), right, fast)

        def again(*operands: Any) -> list[Any]:
            wide, *given = jax.tree.map(decoded, operands, is_leaf=lambda x: isinstance(x, Coded))
            exact = self._exact(wide)
            right = exact.backward(wide, moving, None, *given) if given else exact.forward(wide)[:1]
            pairs = zip(right, found, strict=True)
            return [Coded.by_rows(x) if isinstance(like, Coded) else x for x, like in pairs]

        def mend(found: Any, *operands: Any) -> Any:
            is_coded = isinstance(arrays[0], Coded)
            right = by_parts(again, moving, *operands) if is_coded else again(*operands)
            return jax.tree.map(choose, right, found)

        cond = Call(self.spec, arrays).cond if self._is_kernel else lax.cond
        return cond(is_wrong.any(), mend, lambda found, *_: found, found, *operands)
