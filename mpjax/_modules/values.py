"""The dtypes of what crosses a wrapped module's edge: inputs, state and results."""

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mpjax._autocast import PolicyResult, suppress_trace_errors
from mpjax._modules import kv_caches
from mpjax._modules.rules import Path
from mpjax._policy.leaves import (
    cast,
    is_float_array,
    is_provisional,
    weakly_typed,
)
from mpjax._policy.policy import PrecisionPolicy


def widen(tree: Any, policy: PrecisionPolicy) -> Any:
    return jax.tree.map(
        lambda leaf: cast(leaf, policy.wide_dtype(leaf.dtype)) if is_float_array(leaf) else leaf,
        tree,
    )


def initialize(run: Callable[..., Any], inputs: Sequence[Any], policy: PrecisionPolicy) -> Any:
    """Runs on wide inputs, or on those given if the code fixes a dtype that clashes.

    It is not traced, so that parameters start from the very values that the original's do.
    """
    if has_changed(wide := widen(inputs, policy), inputs):
        with suppress_trace_errors():
            return run(*wide)
    return run(*inputs)


def finish_result(leaf: Any, policy: PrecisionPolicy, returned: PolicyResult) -> Any:
    """Makes one leaf of a result wide, or gives it the dtype of the policy's third part."""
    if not is_float_array(leaf) or policy.is_off:
        return leaf
    is_narrowed = policy.has_output_part and leaf.ndim > 0  # A scalar is likely a loss.
    return returned.finish(
        leaf, policy.output_dtype if is_narrowed else policy.wide_dtype(leaf.dtype)
    )


def has_changed(new: Any, old: Any, is_leaf: Callable[[Any], bool] | None = None) -> bool:
    """Whether a value was replaced, and not just rebuilt, equal, as a transform in a call does."""

    def differs(leaf: Any, was: Any) -> bool:
        if leaf is was or isinstance(leaf, jax.Array | np.ndarray) or (is_leaf and is_leaf(leaf)):
            return leaf is not was
        return type(leaf) is not type(was) or (leaf == was) is not True

    if new is old:
        return False
    leaves = (jax.tree.leaves(tree, is_leaf) for tree in (new, old))
    return not same_structure(new, old, is_leaf) or any(map(differs, *leaves))


def same_structure(a: Any, b: Any, is_leaf: Callable[[Any], bool] | None = None) -> bool:
    structure: Any = jax.tree.structure(a, is_leaf)
    return structure == jax.tree.structure(b, is_leaf)


def next_state(new: Any, old: Any, *, is_statistic: bool) -> Any:
    """A variable's new value in its old dtype. A statistic takes only the finite entries."""

    def update(new_leaf: Any, old_leaf: Any) -> Any:
        if not (is_float_array(new_leaf) and is_float_array(old_leaf)):
            return new_leaf
        if is_provisional(old_leaf):  # The call has given it the dtype that it needs.
            is_narrow = new_leaf.dtype == old_leaf.dtype
            return weakly_typed(new_leaf, old_leaf.dtype) if is_narrow else new_leaf
        new_leaf = cast(new_leaf, old_leaf.dtype)
        if is_statistic and new_leaf.shape == old_leaf.shape:
            return jnp.where(jnp.isfinite(new_leaf), new_leaf, old_leaf)
        return new_leaf

    if not same_structure(new, old):
        return new
    return jax.tree.map(update, new, old)


def rounded_like(new: Any, old: Any) -> Any:
    """A 16-bit variable's new value, rounded inside the trace, so that the passes see that."""
    floats = filter(is_float_array, jax.tree.leaves(old))
    is_narrow = any(x.dtype.itemsize < 4 and not is_provisional(x) for x in floats)
    return next_state(new, old, is_statistic=False) if is_narrow else new


def next_states(new: Mapping[Path, Any], old: Mapping[Path, Any]) -> dict[Path, Any]:
    """`next_state` for a library that does not say what is a statistic.

    A module keeps all its old values if it would lose one. Its counters and flags wait too, or they
    would correct for a step that was not taken. A KV cache is only ever copied into, so nothing
    lingers in it, and it is left alone.
    """
    settled, by_module = dict(new), collections.defaultdict(list)
    in_caches = kv_caches.named_pairs(new)
    for path, value in new.items():
        if path in old and has_changed(value, old[path]):
            settled[path] = next_state(value, old[path], is_statistic=False)
            if _is_alike(value, old[path]) and not (path in in_caches or kv_caches.is_named(path)):
                by_module[path[:-1]].append(path)
    for paths in by_module.values():
        kept = _guarded([settled[path] for path in paths], [old[path] for path in paths])
        settled.update(zip(paths, kept, strict=True))
    return settled


def _is_alike(new: Any, old: Any) -> bool:
    leaves = map(jax.tree.leaves, (new, old))
    return same_structure(new, old) and all(
        isinstance(a, jax.Array) and a.shape == getattr(b, "shape", None)
        for a, b in zip(*leaves, strict=True)
    )


def _guarded(new: Any, old: Any) -> Any:
    pairs = zip(jax.tree.leaves(new), jax.tree.leaves(old), strict=True)
    losses = [(jnp.isfinite(b) & ~jnp.isfinite(a)).any() for a, b in pairs if is_float_array(a)]
    if not losses:
        return new
    is_lost = functools.reduce(jnp.logical_or, losses)
    return jax.tree.map(lambda a, b: jnp.where(is_lost, b, a), new, old)
