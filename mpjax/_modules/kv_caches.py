"""Telling which of a model's new variables are KV caches, to be held in bf16."""

import collections
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from mpjax._autocast.memory.cache_writes import roundings_of
from mpjax._jaxpr.fills import find_fills
from mpjax._jaxpr.tracing import trace
from mpjax._jaxpr.warning_filters import filter_warnings
from mpjax._modules.rules import Path
from mpjax._policy.leaves import is_float_dtype, weakly_typed
from mpjax._policy.policy import PrecisionPolicy

_KEY_OR_VALUE = re.compile(r"(.*_)?(?:(?P<key>k|keys?)|v|values?)(_caches?)?")
_ACCUMULATING = re.compile(r"sum|total|mean|av(g|erage)|ema|acc|running|moving|moment")


def is_wide(value: Any) -> bool:
    """Whether a variable holds one wide array, which may be abstract or carry metadata."""
    leaves = jax.tree.leaves(value)
    if len(leaves) != 1 or not hasattr(leaves[0], "dtype"):
        return False
    return is_float_dtype(leaves[0].dtype) and leaves[0].dtype.itemsize >= 4 and leaves[0].ndim > 1


def is_named(path: Path) -> bool:
    """Whether a variable, or the module that holds it, is called a cache."""
    return "cache" in "/".join(path[-2:]).lower()


def named_pairs(paths: Iterable[Path]) -> set[Path]:
    """Those named as a key and a value side by side, such as `cached_key` and `cached_value`.

    An accumulator, such as linear attention's `kv`, has no such twin, or says what it is.
    """
    twins: dict[Any, dict[bool, Path]] = collections.defaultdict(dict)
    for path in paths:
        name = str(path[-1]).lower()
        if (match := _KEY_OR_VALUE.fullmatch(name)) and not _ACCUMULATING.search(name):
            twins[path[:-1], match[1], match[3]][bool(match["key"])] = path
    return {path for pair in twins.values() if len(pair) == 2 for path in pair.values()}


def find_roundings(
    next_call: Callable[[dict[Path, Any]], Any], variables: dict[Path, Any]
) -> dict[Path, set[Any]]:
    """The dtypes to which `next_call(variables)` rounds what each holds. None is a wide reading,
    as of all that it returns.

    All the sets are empty if that call cannot be made, as when a cache is sized by a longer input
    than a step takes.
    """

    def on_values(*values: Any) -> Any:
        return next_call(dict(zip(variables, values, strict=True)))

    try:
        with filter_warnings("ignore"):
            graph, _ = trace(on_values, list(variables.values()))
    except Exception:
        return {key: set() for key in variables}
    return dict(zip(variables, roundings_of(graph), strict=True))


def may_narrow(policy: PrecisionPolicy) -> bool:
    """Whether a cache can be held in the compute dtype. In f16 it would lose f32's range."""
    return bool(policy.compute_dtype == jnp.bfloat16)


def as_provisional(caches: Mapping[Path, Any], may: Callable[[Path], bool]) -> dict[Path, Any]:
    """The named pairs that `may` allows, in bf16 while the calls to come only multiply them.

    Only their names say that they are caches, so any starting values but zeros must not be rounded.
    """
    pairs = named_pairs(path for path, value in caches.items() if is_wide(value))
    paths = [path for path in caches if path in pairs and may(path)]
    fills = find_fills([jax.tree.leaves(caches[path])[0] for path in paths])
    return {
        path: jax.tree.map(lambda leaf: weakly_typed(leaf, jnp.dtype(jnp.bfloat16)), caches[path])
        for path, own in zip(paths, fills, strict=True)
        if own == {0}
    }
