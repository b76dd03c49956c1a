"""Casting all the floating leaves of a tree at once."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, Sharding

from mpjax._policy.leaves import is_float_array, narrows
from mpjax._policy.roles import Fields, as_fields


def cast_floats(tree: Any, dtype: np.dtype, fields: Fields | None = None) -> Any:
    """Casts real floating array leaves to `dtype`, but narrows none that `fields` keeps wide."""
    leaves, treedef = jax.tree.flatten(tree)
    pending = [i for i, leaf in enumerate(leaves) if is_float_array(leaf) and leaf.dtype != dtype]
    if fields is not None:
        keeps_wide = as_fields(fields).keeps_wide
        paths = [path for path, _ in jax.tree.leaves_with_path(tree)]
        pending = [
            i for i in pending if not (narrows(leaves[i].dtype, dtype) and keeps_wide(paths[i]))
        ]
    groups = collections.defaultdict(list)
    for i in pending:
        leaf = leaves[i]
        if isinstance(leaf, (np.ndarray, np.generic, jax.core.Tracer)):
            leaves[i] = leaf.astype(dtype)
        else:
            sharding = leaf.sharding
            place = sharding.mesh if isinstance(sharding, NamedSharding) else sharding
            groups[place, leaf.committed].append(i)
    for (_, committed), indices in groups.items():
        arrays = [leaves[i] for i in indices]
        shardings = tuple(array.sharding for array in arrays) if committed else None
        for i, array in zip(indices, _compiled_cast(dtype, shardings)(*arrays), strict=True):
            leaves[i] = array
    return treedef.unflatten(leaves)


@functools.lru_cache(maxsize=256)
def _compiled_cast(
    dtype: np.dtype, shardings: tuple[Sharding, ...] | None
) -> Callable[..., Sequence[jax.Array]]:
    def cast(*arrays: jax.Array) -> tuple[jax.Array, ...]:
        return tuple(jax.lax.convert_element_type(array, dtype) for array in arrays)

    return jax.jit(cast, out_shardings=shardings)
