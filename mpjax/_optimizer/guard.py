"""One decision for every leaf and every device: take this step, or skip it."""

import functools
from collections.abc import Hashable, Iterable
from typing import Any

import jax
import jax.numpy as jnp

from mpjax._ops.xla_workarounds import computed_once
from mpjax._optimizer.pieces import SMALLEST_LARGE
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
    # Copied into each leaf's kernels, this chain would take quadratic time to compile.
    flag = computed_once(functools.reduce(jnp.logical_or, flags))
    return unset | (flag if axes == () else jax.lax.psum(flag.astype(jnp.int32), axes) > 0)


def amax(tree: Tree) -> jax.Array:
    """A bound on all magnitudes, finite if they are: at most the sum of each leaf's largest."""
    groups: list[list[Any]] = [[]]  # The first holds the small leaves that no mesh can have cut.
    for leaf in filter(is_inexact, jax.tree.leaves(tree)):
        aval = jax.typeof(leaf)
        if aval.sharding.mesh.empty and isinstance(aval.size, int) and aval.size < SMALLEST_LARGE:
            groups[0].append(leaf)
        else:
            groups.append([leaf])
    sizes = [_amax(leaves) for leaves in groups if leaves]
    return functools.reduce(jnp.add, sizes) if sizes else jnp.zeros(())


@jax.jit
def _amax(leaves: list[jax.Array]) -> jax.Array:
    leaves = widen(jax.lax.stop_gradient(leaves), jnp.float32)
    leaves = [jnp.abs(leaf) if jnp.iscomplexobj(leaf) else leaf for leaf in leaves]
    return jax.lax.platform_dependent(
        leaves,
        cpu=_amax_by_extremes,
        default=lambda leaves: functools.reduce(jnp.add, map(_amax_by_bits, leaves)),
    )


@jax.jit
def _amax_by_bits(leaf: jax.Array) -> jax.Array:
    """One reduction. Bits sort as magnitudes do, with NaN last."""
    bits = jax.lax.bitcast_convert_type(abs(leaf), jnp.dtype(f"uint{8 * leaf.dtype.itemsize}"))
    return jax.lax.bitcast_convert_type(bits.max(initial=0), leaf.dtype)


def _amax_by_extremes(leaves: list[jax.Array]) -> jax.Array:
    """A CPU would write `abs(x)` to memory, and its maximum may drop a NaN, unlike its sum.

    Each reduction of a small array takes several kernels to compile, so the leaves are joined. The
    barrier keeps XLA from parting them again.
    """
    x = leaves[0]
    if len(leaves) > 1:
        x = jax.lax.optimization_barrier(jnp.concatenate(leaves, axis=None))
    size = jnp.maximum(x.max(initial=0), -x.min(initial=0))
    return jnp.where(jnp.isnan(x.sum()), jnp.nan, size)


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
