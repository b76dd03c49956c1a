"""Carries one optimizer's state into another's, either of which may be ours or plain optax."""

import collections
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import GetAttrKey, SequenceKey, keystr

from mpjax._optimizer import guard, moments, noise
from mpjax._optimizer.scale import with_counts
from mpjax._optimizer.sharding import place_like
from mpjax._optimizer.state import (
    OptimizerState,
    ScaleState,
    Tree,
    is_ours,
    our_state,
    scale_state,
    structure_of,
)
from mpjax._policy.leaves import is_float_array, is_float_dtype

_WRAPPED = GetAttrKey("inner_state")


def transfer(old: Tree, fresh: Tree) -> Tree:
    """`fresh`, a new state, holding what `old` has learnt, but for its compensation."""
    target = _wide_view(fresh)
    filled = structure_of(target).unflatten(_matching_leaves(_wide_view(old), target))
    source = our_state(old)

    def store(node: Any, content: Any) -> Any:
        if isinstance(node, ScaleState):
            return _carry_scale(source, node)
        if not isinstance(node, OptimizerState):
            return content
        step = source.rounding_step if isinstance(source, OptimizerState) else node.rounding_step
        return node._replace(
            scaling=_carry_scale(source, node.scaling),
            rounding_step=step,
            inner_state=moments.narrow(content, node.inner_state, noise.step_key(0, step)),
        )

    new = jax.tree.map(store, fresh, filled, is_leaf=is_ours)
    for (path, leaf), like in zip(
        jax.tree.leaves_with_path(new), jax.tree.leaves(fresh), strict=True
    ):
        check_range(leaf, jax.typeof(like).dtype, f"opt_state{keystr(path)}")
    # Copies, so that donating the new state leaves the old one alive.
    copies = jax.tree.map(jnp.copy, guard.cast_like(new, fresh))
    return jax.tree.map(place_like, copies, fresh)


def _wide_view(opt_state: Tree) -> Tree:
    """The state as plain optax would have it."""

    def unwrap(node: Any) -> Any:
        if isinstance(node, OptimizerState):
            return moments.decode(node.inner_state)
        return None if isinstance(node, ScaleState) else node

    return jax.tree.map(unwrap, opt_state, is_leaf=is_ours)


def _by_name(state: Tree) -> dict[tuple[str, int], Any]:
    """The leaves, under names that do not depend on how chains and wrappers are nested."""
    seen: collections.Counter[str] = collections.Counter()
    named = {}
    for path, leaf in jax.tree.leaves_with_path(state):
        keys = tuple(key for key in path if not isinstance(key, SequenceKey) and key != _WRAPPED)
        name = keystr(keys, simple=True, separator="/")
        named[name, seen[name]] = leaf
        seen[name] += 1
    return named


def _matching_leaves(source: Tree, target: Tree) -> list[Any]:
    held, wanted = _by_name(source), _by_name(target)
    faults = [
        *(f"opt_state lacks {key[0]}" for key in wanted if key not in held),
        *(f"tx has no place for {key[0]}" for key in held if key not in wanted),
        *(
            f"{key[0]} has the shape {jnp.shape(held[key])}, not {jnp.shape(leaf)}"
            for key, leaf in wanted.items()
            if key in held and jnp.shape(held[key]) != jnp.shape(leaf)
        ),
    ]
    if faults:
        more = f", and {len(faults) - 3} more" if len(faults) > 3 else ""
        raise ValueError(
            f"opt_state is not the state of the optimizer in tx: {'; '.join(faults[:3])}{more}. "
            "Use the same transformations on the same trainable parameters, and restore opt_state "
            "with its own optimizer's init as the template. To start afresh, leave opt_state out."
        )
    return [held[key] for key in wanted]


def _carry_scale(source: OptimizerState | ScaleState | None, fresh: ScaleState) -> ScaleState:
    """Keeps a dynamic scale that stays dynamic. A static one says nothing of what is safe."""
    if source is None:
        return fresh
    old = scale_state(source)
    if old.calm_steps is not None and fresh.calm_steps is not None:
        return old._replace(version=fresh.version, wide=fresh.wide)
    counts: Any = with_counts(old)
    if fresh.skipped is None:
        return fresh._replace(wide=counts.skipped, loss_scale=counts.skipped_total + 1)
    return fresh._replace(skipped=counts.skipped, skipped_total=counts.skipped_total)


def check_range(leaf: Any, dtype: Any, name: str) -> None:
    """Raises if a finite value of `leaf` is too large for `dtype`."""
    if not (is_float_array(leaf) and is_float_dtype(dtype)):
        return
    limit = float(jnp.finfo(dtype).max)
    if float(jnp.finfo(leaf.dtype).max) <= limit:
        return
    xp = jnp if isinstance(leaf, jax.Array) else np
    largest = float(xp.where(xp.isfinite(leaf), abs(leaf), 0).max(initial=0))
    if largest > limit:
        raise ValueError(
            f"{name} holds a value of size {largest:g}, and {jnp.dtype(dtype)} ends at {limit:g}. "
            "Store it wider, with another policy or a rule for its module. Nothing was changed."
        )
