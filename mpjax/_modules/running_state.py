"""Guarding state of which the library does not say what is a statistic."""

import collections
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from mpjax._modules import kv_caches, values
from mpjax._modules.rules import Path
from mpjax._policy.leaves import is_float_array


def next_states(new: Mapping[Path, Any], old: Mapping[Path, Any]) -> dict[Path, Any]:
    """The new values in their old dtypes. A module keeps all its old ones if it would lose one.

    Its counters and flags wait too, or they would correct for a step that was not taken. A KV
    cache is only ever copied into, so nothing lingers in it, and it is left alone.
    """
    settled, by_module = dict(new), collections.defaultdict(list)
    in_caches = kv_caches.named_pairs({path: path for path in new})
    for path, value in new.items():
        if path in old and values.has_changed(value, old[path]):
            settled[path] = values.next_state(value, old[path], is_statistic=False)
            if _is_alike(value, old[path]) and not (path in in_caches or kv_caches.is_named(path)):
                by_module[path[:-1]].append(path)
    for paths in by_module.values():
        kept = _guarded([settled[path] for path in paths], [old[path] for path in paths])
        settled.update(zip(paths, kept, strict=True))
    return settled


def _is_alike(new: Any, old: Any) -> bool:
    leaves = map(jax.tree.leaves, (new, old))
    return values.same_structure(new, old) and all(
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
