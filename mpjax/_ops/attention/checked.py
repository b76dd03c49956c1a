"""Testing a fast back end's answer as the program runs, and computing it again if it may be wrong.

Only the heads in doubt take the second answer, so that one example changes no bit of another.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from mpjax._ops.attention.blocks import Blocks
from mpjax._ops.attention.coded import Coded, by_parts, decoded, for_rows
from mpjax._ops.attention.cudnn_call import Call
from mpjax._ops.attention.shortcuts import BackEnd, Shortcut
from mpjax._ops.attention.spec import Arrays, AttentionSpec
from mpjax._ops.attention.under_scales import UnderScales, coded_cotangent, shift

_EXACT_ROWS = 32  # Of a block of the second computation. It is rare, so it should take no memory.


@dataclasses.dataclass(frozen=True)
class Checked:
    """`fast`, which skips masked keys, as an exact back end.

    Under f16 a kernel takes its queries, keys and values `Coded`, and gives its result so.
    """

    spec: AttentionSpec
    fast: BackEnd

    def forward(self, arrays: Arrays) -> tuple[jax.Array, jax.Array]:
        def exact(arrays: Arrays) -> Sequence[jax.Array]:
            return self._exact(arrays).forward(arrays)[:1]

        result, statistics = self._first.forward(arrays)
        (result,) = self._mended([result], self._marked_rows(arrays, statistics), exact, (), arrays)
        return result, statistics

    def backward(
        self, arrays: Arrays, moving: Sequence[int], saved: Any, cotangent: Any
    ) -> list[jax.Array]:
        def exact(arrays: Arrays, cotangent: jax.Array) -> Sequence[jax.Array]:
            return self._exact(arrays).backward(arrays, moving, None, cotangent)

        if isinstance(arrays[0], Coded):
            cotangent = coded_cotangent(arrays, moving, cotangent)
        gradients = self._first.backward(arrays, moving, saved, cotangent)
        doubts = self._shortcut.absorbed_rows(arrays, rounds_bias=self._is_kernel)
        if self._is_kernel:
            matters = ((decoded(cotangent) != 0) | jnp.isnan(decoded(saved[0]))).any(
                -1, keepdims=True
            )
            doubts = [doubt & matters for doubt in doubts]
            # A kernel masks by a weight of zero, which hides no NaN. In f16 its sums may overflow.
            written = (x.codes if isinstance(x, Coded) else x for x in gradients)
            doubts += [~jnp.isfinite(x.sum(-1, jnp.float32)) for x in written]
        doubts += self._marked_rows(arrays, saved[1])
        return [
            decoded(x) for x in self._mended(gradients, doubts, exact, moving, arrays, cotangent)
        ]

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

    def _mended(
        self,
        found: Any,
        doubts: Sequence[jax.Array],
        exact: Callable[..., Any],
        moving: Sequence[int],
        *operands: Any,
    ) -> Any:
        """`found`, with `exact(*operands)` for each example and head in which a doubt holds."""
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
            wide = jax.tree.map(decoded, operands, is_leaf=lambda x: isinstance(x, Coded))
            pairs = zip(exact(*wide), found, strict=True)
            return [Coded.by_rows(x) if isinstance(like, Coded) else x for x, like in pairs]

        def mend(found: Any, *operands: Any) -> Any:
            is_coded = isinstance(arrays[0], Coded)
            right = by_parts(again, moving, *operands) if is_coded else again(*operands)
            return jax.tree.map(choose, right, found)

        cond = Call(self.spec, arrays).cond if self._is_kernel else lax.cond
        return cond(is_wrong.any(), mend, lambda found, *_: found, found, *operands)
