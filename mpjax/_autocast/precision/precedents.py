"""Giving the matmuls of a derivative rule the precision of those that they repeat.

A rule is traced later and apart, where the casts of its author do not show. But it runs the lines
of its function again, or their gradients, which have the same sizes.
"""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mpjax._jaxpr import compat, kinds
from mpjax._jaxpr.graph import Node, size
from mpjax._jaxpr.record import Reason

_OURS = str(Path(__file__).parents[2])


class Precedent(NamedTuple):
    """One matmul of a function with a rule.

    Attributes:
        calls: The calls that led to it, from the innermost out to a transformation.
        sizes: Those of its operands and its result, which its gradients share.
        wide_reason: Why it is wide, if it is.
        is_layer: Whether it has a weight.
    """

    module: str | None
    calls: tuple[Any, ...]
    sizes: tuple[float, ...]
    wide_reason: Reason | None
    is_layer: bool

    @classmethod
    def of(
        cls, matmul: Node, wide_reason: Reason | None = None, is_layer: bool = False
    ) -> "Precedent":
        def is_users(frame: Any) -> bool:
            file = frame[0].co_filename
            return not (kinds.is_in_jax(file) or file.startswith(_OURS))

        frames = itertools.dropwhile(lambda f: not is_users(f), compat.frames_of(matmul.traceback))
        sizes = _sizes(matmul)
        calls = tuple(itertools.takewhile(is_users, frames))
        return cls(matmul.record.module, calls, sizes, wide_reason, is_layer)

    def has_calls_of(self, other: "Precedent") -> bool:
        is_alike = all(a == b for a, b in zip(self.calls, other.calls, strict=False))
        return bool(self.calls and other.calls) and is_alike and other.module in (None, self.module)


def _sizes(matmul: Node) -> tuple[float, ...]:
    return tuple(sorted(map(size, (*matmul.inputs[:2], matmul.result))))


def repeats_a_layer(matmul: Node, precedents: Sequence[Precedent]) -> bool:
    """Whether it can only be a layer of the function, or a gradient of one.

    A loss's rule multiplies a softmax of logits by the head's weight, which looks like attention.
    """
    return {each.is_layer for each in precedents if each.sizes == _sizes(matmul)} == {True}


def wide_reason_by_precedent(matmul: Node, precedents: Sequence[Precedent]) -> Reason | None:
    """It is wide if any that it may repeat is."""
    if not any(each.wide_reason for each in precedents):
        return None
    own = Precedent.of(matmul)
    by_size = [each for each in precedents if each.sizes == own.sizes]
    by_calls = [each for each in precedents if each.has_calls_of(own)]
    # A library's jitted helper gives all its matmuls the same calls.
    found = [each for each in by_calls if each in by_size] or by_calls or by_size or precedents
    return next((each.wide_reason for each in found if each.wide_reason), None)
