"""One decision for every leaf and every device: take this step, or skip it."""

import functools
from collections.abc import Hashable, Iterable
from typing import Any

import jax
import jax.numpy as jnp

from mpjax._optimizer.state import Tree
from mpjax._optimizer.weights import widen


def is_inexact(leaf: Any) -> bool:
    dtype = getattr(leaf, "dtype", None)
    if dtype is None:
        return isinstance(leaf, float | complex)
    return jnp.issubdtype(dtype, jnp.inexact)


def agreeing_axes(axis_name: Hashable) -> Hashable:
    """The axes whose devices decide together: by default those of every `pmap` and `shard_map`."""
    return jax.sharding.get_abstract_mesh().manual_axes if axis_name is None else axis_name


def any_anywhere(flags: Iterable[jax.Array], like: jax.Array, axes: Hashable) -> jax.Array:
    """Whether any flag is set on any device along `axes`, typed as the scalar `like` is."""
    unset = jnp.zeros_like(like, bool)
    if not (flags := list(flags)):
        return unset
    flag = functools.reduce(jnp.logical_or, flags)
    return unset | (flag if axes == () else jax.lax.psum(flag.astype(jnp.int32), axes) > 0)


def amax(tree: Tree) -> jax.Array:
    """The sum of the leaves' largest magnitudes, which is finite if they are."""
    sizes = [_amax(leaf) for leaf in jax.tree.leaves(tree) if is_inexact(leaf)]
    return functools.reduce(jnp.add, sizes) if sizes else jnp.zeros(())


@jax.jit
def _amax(leaf: jax.Array) -> jax.Array:
    leaf = widen(jax.lax.stop_gradient(leaf), jnp.float32)
    leaf = jnp.abs(leaf) if jnp.iscomplexobj(leaf) else leaf
    return jax.lax.platform_dependent(leaf, cpu=_amax_by_extremes, default=_amax_by_bits)


def _amax_by_bits(leaf: jax.Array) -> jax.Array:
    """One reduction. Bits sort as magnitudes do, with NaN last."""
    bits = jax.lax.bitcast_convert_type(abs(leaf), jnp.dtype(f"uint{8 * leaf.dtype.itemsize}"))
    return jax.lax.bitcast_convert_type(bits.max(initial=0), leaf.dtype)


def _amax_by_extremes(leaf: jax.Array) -> jax.Array:
    """A CPU would write `abs(leaf)` to memory, and its maximum may drop a NaN, unlike its sum."""
    size = jnp.maximum(leaf.max(initial=0), -leaf.min(initial=0))
    return jnp.where(jnp.isnan(leaf.sum()), jnp.nan, size)


def cast_like(tree: Tree, like: Tree) -> Tree:
    """Arrays in the dtypes of `like`, and not weakly typed: that would wear off, and retrace."""

    def cast(leaf: Any, old: Any) -> jax.Array:
        dtype = jax.typeof(old).dtype
        return (
            leaf if jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key) else jnp.asarray(leaf, dtype)
        )

    return jax.tree.map(cast, tree, like)


def no_update(leaf: Any) -> jax.Array:
    """The update that changes no bit of `leaf`: adding +0.0 would turn -0.0 into +0.0."""
    return jnp.full_like(leaf, -0.0 if is_inexact(leaf) else 0)
