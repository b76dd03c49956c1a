"""Differentiating with respect to trees that also hold functions, flags and integers."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from mpjax._modules.libraries import is_equinox
from mpjax._optimizer.guard import is_inexact
from mpjax._policy.frozen_trees import holds_frozen, is_in_frozen


def without_other_leaves(
    fn: Callable[..., Any], argnums: Any, args: Sequence[Any]
) -> tuple[Callable[..., Any], list[Any]]:
    """`args` with None for what has no gradient, and a function that puts that back for `fn`."""
    entries = argnums if isinstance(argnums, Sequence) else [argnums]
    positions = {n % len(args) for n in entries if -len(args) <= n < len(args)}
    flags = {position: _has_gradient(args[position]) for position in positions}
    # For an argument with nothing to differentiate, JAX has the error.
    flags = {
        i: own for i, own in flags.items() if not all(own) and (any(own) or holds_frozen(args[i]))
    }

    def refilled(position: int, moving: Any) -> Any:
        structure: Any
        (leaves, structure), new = jax.tree.flatten(args[position]), iter(jax.tree.leaves(moving))
        pairs = zip(leaves, flags[position], strict=True)
        return structure.unflatten(next(new) if moves else leaf for leaf, moves in pairs)

    def emptied(position: int) -> Any:
        structure: Any
        leaves, structure = jax.tree.flatten(args[position])
        pairs = zip(leaves, flags[position], strict=True)
        return structure.unflatten(leaf if moves else None for leaf, moves in pairs)

    def on_whole(*given: Any, **kwargs: Any) -> Any:
        return fn(*(refilled(i, x) if i in flags else x for i, x in enumerate(given)), **kwargs)

    return on_whole if flags else fn, [emptied(i) if i in flags else x for i, x in enumerate(args)]


def _has_gradient(tree: Any) -> list[bool]:
    """A Python float has one, as for `jax.grad`, but not in a module, as for Equinox's own."""
    return [
        is_inexact(leaf)
        and not is_in_frozen((*path, *inner))
        and (hasattr(leaf, "dtype") or not is_equinox(node))
        for path, node in jax.tree.leaves_with_path(tree, is_equinox)
        for inner, leaf in jax.tree.leaves_with_path(node)
    ]
