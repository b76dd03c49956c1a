"""One decision for every leaf and every device: take this step, or skip it."""

import functools
from collections.abc import Hashable, Iterable
from typing import Any

import jax
import jax.numpy as jnp

from mpjax._jaxpr.compat import varying_axes
from mpjax._optimizer.state import Tree
from mpjax._optimizer.weights import widen


def is_inexact(leaf: Any) -> bool:
    dtype = getattr(leaf, "dtype", None)
    if dtype is None:
        return isinstance(leaf, float | complex)
    return jnp.issubdtype(dtype, jnp.inexact)


def any_anywhere(flags: Iterable[jax.Array], like: jax.Array, axis_name: Hashable) -> jax.Array:
    """Whether any flag is set on any of the devices that share the scalar `like`.

    `shard_map` tracks which mesh axes a value varies over, so there they need no naming.
    """
    if not (flags := list(flags)):
        return jnp.zeros_like(like, bool)
    flag = functools.reduce(jnp.logical_or, flags)
    if axis_name is None:
        axes = varying_axes(jax.typeof(flag)) - varying_axes(jax.typeof(like))
        axis_name = tuple(sorted(axes, key=str))
    if axis_name == ():
        return flag
    return jax.lax.psum(flag.astype(jnp.int32), axis_name) > 0


def all_finite(tree: Tree, like: jax.Array, axis_name: Hashable) -> jax.Array:
    flags = (_overflows(leaf) for leaf in jax.tree.leaves(tree) if is_inexact(leaf))
    return ~any_anywhere(flags, like, axis_name)


@jax.jit
def _overflows(leaf: jax.Array) -> jax.Array:
    """Also true where the squares overflow: they would leave an inf in Adam's state for good."""
    leaf = widen(leaf, jnp.float32)
    return ~jnp.isfinite((leaf * leaf.conj()).sum())


def cast_like(tree: Tree, like: Tree) -> Tree:
    return jax.tree.map(lambda leaf, old: with_dtype(leaf, jax.typeof(old).dtype), tree, like)


def with_dtype(leaf: Any, dtype: Any) -> jax.Array:
    """`leaf` as an array that is not weakly typed: weakness would wear off and force a retrace."""
    if jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        return leaf
    return jnp.asarray(leaf, dtype)


def no_update(leaf: Any) -> jax.Array:
    """The update that changes no bit of `leaf`: adding +0.0 would turn -0.0 into +0.0."""
    return jnp.full_like(leaf, -0.0 if is_inexact(leaf) else 0)
