"""Telling the leaves that a policy governs from the ones it passes through."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Name = tuple[str, ...]


@functools.cache
def is_float_dtype(dtype: Any) -> bool:
    """Whether `dtype` is real floating, which a PRNG key's and `float0` are not."""
    return bool(jnp.issubdtype(dtype, jnp.floating))


def is_float_array(leaf: Any) -> bool:
    """Whether `leaf` is a real floating JAX or NumPy array, NumPy scalar or tracer."""
    return isinstance(leaf, (jax.Array, np.ndarray, np.generic)) and is_float_dtype(leaf.dtype)


def is_concrete(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)


def nodes_in(tree: Any, is_wanted: Callable[[Any], bool]) -> list[Any]:
    """The outermost nodes of `tree` that are wanted."""
    return list(filter(is_wanted, jax.tree.leaves(tree, is_wanted)))


@functools.cache
def narrows(source: Any, target: Any) -> bool:
    """Whether a cast between two floating dtypes can lose digits or range."""
    old, new = jnp.finfo(source), jnp.finfo(target)
    return bool(new.nmant < old.nmant or new.nexp < old.nexp)


def names_of(path: Iterable[Any]) -> Name:
    """Each key of a JAX key path as text."""
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def names_on(path: Iterable[Any]) -> Iterator[str]:
    """The dictionary keys and attribute names on a JAX key path, outermost first."""
    for key in path:
        name = key.name if isinstance(key, jax.tree_util.GetAttrKey) else getattr(key, "key", key)
        if isinstance(name, str):
            yield name


def shared_depth(path: Name, other: Name) -> int:
    """How many names two paths begin with in common."""
    forks = (depth for depth, (a, b) in enumerate(zip(path, other, strict=False)) if a != b)
    return next(forks, min(len(path), len(other)))


def cast(array: Any, dtype: Any) -> Any:
    """`array` in `dtype`: the same object, if it has that already."""
    return array if array.dtype == dtype else array.astype(dtype)


def weakly_typed(array: Any, dtype: Any) -> Any:
    """`array` in `dtype`, as a value that takes the dtype of whatever it is combined with."""
    if isinstance(array, jax.ShapeDtypeStruct):
        return array.update(dtype=dtype, weak_type=True)
    return lax.convert_element_type_p.bind(array, new_dtype=dtype, weak_type=True, sharding=None)


def is_provisional(leaf: Any) -> bool:
    """Whether it is a cache that is held in 16 bits only as long as calls just write into it.

    It is weakly typed, so a loop that carries it widens it if a call gives it back wide.
    """
    is_weak = isinstance(leaf, jax.Array) and is_float_dtype(leaf.dtype) and leaf.weak_type
    return is_weak and leaf.dtype.itemsize < 4
