"""One decision for every leaf and every device: take this step, or skip it."""

import functools
from collections.abc import Hashable, Iterable
from typing import Any

import jax
import jax.numpy as jnp

from mpjax._optimizer.state import Tree


def is_inexact(leaf: Any) -> bool:
    dtype = getattr(leaf, "dtype", None)
    if dtype is None:
        return isinstance(leaf, float | complex)
    return jnp.issubdtype(dtype, jnp.inexact)


def any_anywhere(flags: Iterable[jax.Array], like: jax.Array, axis_name: Hashable) -> jax.Array:
    """Whether any flag is set on any of the devices that share the scalar `like`.

    `shard_map` tracks which mesh axes a value varies over, so there they need no naming.
    """
    flag = functools.reduce(jnp.logical_or, flags, jnp.zeros((), bool))
    if axis_name is None:
        axis_name = tuple(sorted(_varying_axes(flag) - _varying_axes(like), key=str))
    if axis_name == ():
        return flag
    return jax.lax.psum(flag.astype(jnp.int32), axis_name) > 0


def _varying_axes(value: jax.Array) -> frozenset[Hashable]:
    return jax.typeof(value).manual_axis_type.varying


def all_finite(tree: Tree, like: jax.Array, axis_name: Hashable) -> jax.Array:
    flags = (_has_non_finite(leaf) for leaf in jax.tree.leaves(tree) if is_inexact(leaf))
    return ~any_anywhere(flags, like, axis_name)


@jax.jit
def _has_non_finite(leaf: jax.Array) -> jax.Array:
    return ~jnp.isfinite(leaf).all()


def select(finite: jax.Array | None, new: Tree, old: Tree) -> Tree:
    """`new` in the dtypes of `old`; `old` itself if the step is skipped. None never skips."""

    def choose(new_leaf: Any, old_leaf: Any) -> Any:
        new_leaf = with_dtype(new_leaf, jax.typeof(old_leaf).dtype)
        return new_leaf if finite is None else jnp.where(finite, new_leaf, old_leaf)

    return jax.tree.map(choose, new, old)


def with_dtype(leaf: Any, dtype: Any) -> jax.Array:
    """`leaf` as an array that is not weakly typed: weakness would wear off and force a retrace."""
    if jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        return leaf
    return jnp.asarray(leaf, dtype)


def no_update(leaf: Any) -> jax.Array:
    """The update that changes no bit of `leaf`: adding +0.0 would turn -0.0 into +0.0."""
    return jnp.full_like(leaf, -0.0 if is_inexact(leaf) else 0)
