"""Casting all the floating leaves of a tree at once."""

import collections
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, Sharding
from jax.tree_util import keystr

from mpjax._policy.frozen_trees import is_in_frozen, is_parameter, name_of
from mpjax._policy.leaves import is_float_array, is_float_dtype, narrows
from mpjax._policy.non_weights import non_weights_in
from mpjax._policy.overflow import without_overflow
from mpjax._policy.roles import Fields, as_fields

_Shardings = Sharding | tuple[Sharding, ...]
_CODES = frozenset({np.dtype(np.int8), np.dtype(np.uint8)})


def cast_weights(tree: Any, dtype: np.dtype, fields: Fields | None = None) -> Any:
    """As `cast_floats`, but narrows only weights, and refuses to make one infinite."""
    leaves = jax.tree.leaves(tree)
    narrowed = {i for i, x in enumerate(leaves) if _narrows(x, dtype)}
    if not narrowed:
        return cast_floats(tree, dtype, fields)
    kept = narrowed & _non_weights(tree)
    cast = functools.partial(cast_floats, dtype=dtype, fields=fields, kept=kept)
    # This may be in a train step, which a callback would slow and keep from being cached.
    return without_overflow(cast, tree, lambda path: f"tree{keystr(path)}", may_call_python=False)


def _non_weights(tree: Any) -> set[int]:
    """Their positions among the leaves."""
    found, nodes = non_weights_in(tree), jax.tree.leaves_with_path(tree, is_parameter)
    names = (name_of(path) for path, node in nodes for _ in jax.tree.leaves(node))
    return {i for i, name in enumerate(names) if name in found}


def cast_floats(
    tree: Any, dtype: np.dtype, fields: Fields | None = None, kept: Collection[int] = ()
) -> Any:
    """Casts real floating array leaves to `dtype`, but no scales, nor what `fields` keeps wide.

    Nor does it cast those at the positions `kept`.
    """
    leaves, treedef = jax.tree.flatten(tree)
    if fields is not None:
        roles, paths = as_fields(fields), enumerate(jax.tree.leaves_with_path(tree))
        kept = {
            *kept,
            *(i for i, (path, x) in paths if _narrows(x, dtype) and roles.keeps_wide(path)),
        }
    # Only a tree with codes in it can hold scales, and reading paths is slow.
    if not _CODES.isdisjoint(leaf.dtype for leaf in leaves if _is_array(leaf.__class__)):
        paths = enumerate(jax.tree.leaves_with_path(tree))
        kept = {*kept, *(i for i, (path, _) in paths if is_in_frozen(path))}
    on_devices = []
    for i, leaf in enumerate(leaves):
        if i in kept:
            continue
        kind: type = type(leaf)
        if _is_device_array(kind):
            if _needs_cast(leaf.dtype, dtype):
                on_devices.append(i)
        elif is_float_array(leaf) and leaf.dtype != dtype:
            leaves[i] = leaf.astype(dtype)
    if on_devices:
        results = _cast_on_devices([leaves[i] for i in on_devices], dtype)
        for i, result in zip(on_devices, results, strict=True):
            leaves[i] = result
    return jax.tree.unflatten(treedef, leaves)


def _narrows(leaf: Any, dtype: np.dtype) -> bool:
    return is_float_array(leaf) and narrows(leaf.dtype, dtype)


# These are cached because, on small leaves, asking costs as much as the cast.
@functools.lru_cache(maxsize=256)
def _is_array(kind: type) -> bool:
    return issubclass(kind, jax.Array | jax.core.Tracer | np.ndarray)


@functools.lru_cache(maxsize=256)
def _is_device_array(kind: type) -> bool:
    return issubclass(kind, jax.Array) and not issubclass(kind, jax.core.Tracer)


@functools.cache
def _needs_cast(source: Any, target: np.dtype) -> bool:
    return is_float_dtype(source) and source != target


def _cast_on_devices(arrays: list[jax.Array], dtype: np.dtype) -> Sequence[jax.Array]:
    """Casts in one compiled call for each set of devices, since one call cannot span two."""
    try:
        # An ambient mesh would pull every result onto itself, and refuse arrays from elsewhere.
        without_mesh = jax.set_mesh(None)
    except ValueError:
        # Under a transformation the caller's own program does the casts and places the results.
        return [array.astype(dtype) for array in arrays]
    with without_mesh:
        shardings = [array.sharding for array in arrays]
        committed = [array.committed for array in arrays]
        if _all_equal(committed) and _all_equal(shardings):  # The usual case, and much cheaper.
            return _cast_together(arrays, dtype, shardings[0])
        groups = collections.defaultdict(list)
        for i, sharding in enumerate(shardings):
            place = sharding.mesh if type(sharding) is NamedSharding else sharding
            groups[place, committed[i]].append(i)
        results = list(arrays)
        for indices in groups.values():
            kept = tuple(shardings[i] for i in indices)
            group = _cast_together([arrays[i] for i in indices], dtype, kept)
            for i, result in zip(indices, group, strict=True):
                results[i] = result
        return results


def _all_equal(values: list[Any]) -> bool:
    return values.count(values[0]) == len(values)


def _cast_together(
    arrays: list[jax.Array], dtype: np.dtype, shardings: _Shardings
) -> Sequence[jax.Array]:
    if arrays[0].committed:
        return _compiled_cast(dtype, shardings)(*arrays)
    # Naming a sharding would commit the results, and a later jit could no longer move them.
    with jax.default_device(next(iter(arrays[0].devices()))):
        return _compiled_cast(dtype, None)(*arrays)


@functools.lru_cache(maxsize=256)
def _compiled_cast(
    dtype: np.dtype, shardings: _Shardings | None
) -> Callable[..., Sequence[jax.Array]]:
    def cast(*arrays: jax.Array) -> tuple[jax.Array, ...]:
        return tuple(jax.lax.convert_element_type(array, dtype) for array in arrays)

    return jax.jit(cast, out_shardings=shardings)
