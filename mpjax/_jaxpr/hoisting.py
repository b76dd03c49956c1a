"""Keeping what does not depend on the differentiated arguments out of a loss's trace.

`jax.grad` traces only what depends on them. So a loss may advance a sequence of keys, or fill a
cache of tables, and keep the result. In a trace of the whole step, that would be a leaked tracer.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core

from mpjax._jaxpr import compat


def hoisting(fn: Callable[..., Any], *, keeps_copies: bool) -> Callable[..., Any]:
    """Returns `fn`, which computes here and now each pure step whose operands are known here.

    With `keeps_copies`, the trace that calls it also gets those steps, for the passes to read. The
    compiler then drops the hoisted ones, unless `fn` has kept their results.
    """
    outer = compat.current_trace()

    @functools.wraps(fn)
    def hoisted(*args: Any, **kwargs: Any) -> Any:
        trace: Any = _Hoisting(compat.current_trace(), outer, keeps_copies)
        try:
            with core.set_current_trace(trace):
                return fn(*args, **kwargs)
        finally:
            trace.copies.clear()

    return hoisted


class _Hoisting:
    """Stands in for `parent_trace`, so that NNX and Haiku see no new level of tracing."""

    def __init__(self, parent_trace: Any, outer: Any, keeps_copies: bool) -> None:
        self.parent_trace, self._outer, self._keeps_copies = parent_trace, outer, keeps_copies
        self._is_known = compat.is_known_in(outer)
        self.copies: dict[int, tuple[Any, Any]] = {}  # By its id, a hoisted value and its copy.

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.parent_trace, name)
        if not name.startswith("process_"):
            return found
        # A custom rule or a `shard_map`, whose one sequence is its operands.
        return lambda *args, **params: found(
            *(self._copied(x) if type(x) in (list, tuple) else x for x in args), **params
        )

    def stage_value(self, value: Any) -> Any:
        return self._run(lambda trace, values: trace.stage_value(*values), [value], lambda: True)

    def process_primitive(self, primitive: Any, operands: Sequence[Any], params: Any) -> Any:
        def bind(trace: Any, operands: Sequence[Any]) -> Any:
            with core.set_current_trace(trace):
                return primitive.bind(*operands, **params)

        return self._run(bind, operands, lambda: compat.is_pure(primitive, operands, params))

    def _run(self, step: Callable, operands: Sequence[Any], is_pure: Callable[[], bool]) -> Any:
        if not (all(map(self._is_known, operands)) and is_pure()):
            return step(self.parent_trace, self._copied(operands))
        results = step(self._outer, operands)
        # To `jax_debug_key_reuse`, a copy would be a key's second use.
        if self._keeps_copies and not any(map(_is_key, operands)):
            copies = step(self.parent_trace, self._copied(operands))
            pairs = zip(jax.tree.leaves(results), jax.tree.leaves(copies), strict=True)
            self.copies.update((id(pair[0]), pair) for pair in pairs)
        return results

    def _copied(self, values: Sequence[Any]) -> list[Any]:
        return [self.copies.get(id(x), (x, x))[1] for x in values]


def _is_key(x: Any) -> bool:
    return jax.dtypes.issubdtype(getattr(x, "dtype", bool), jax.dtypes.prng_key)
