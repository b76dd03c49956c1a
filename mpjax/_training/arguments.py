"""Preparing the arguments that are differentiated: widened, and without their other leaves."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from flax import nnx

from mpjax._modules.libraries import is_equinox
from mpjax._modules.nnx.frozen import is_node
from mpjax._optimizer.guard import is_inexact
from mpjax._optimizer.weights import widen
from mpjax._policy.frozen_trees import holds_frozen, is_in_frozen
from mpjax._policy.leaves import is_float_array

Argnums = int | nnx.DiffState | Sequence[int | nnx.DiffState]


def _is_object(node: object) -> bool:
    return isinstance(node, nnx.Pytree)


def _entries(argnums: Argnums) -> Sequence[int | nnx.DiffState]:
    return argnums if isinstance(argnums, Sequence) else [argnums]


def _wanted(argnums: Argnums, count: int) -> list[tuple[int, Any]]:
    """Returns each position with its NNX filter. JAX has the error for one that is out of range."""
    entries = _entries(argnums)
    states = (e if isinstance(e, nnx.DiffState) else nnx.DiffState(e, nnx.Param) for e in entries)
    return [(each.argnum % count, each.filter) for each in states if -count <= each.argnum < count]


def differentiated(argnums: Argnums, args: tuple[Any, ...]) -> list[Any]:
    return [args[index] for index, _ in _wanted(argnums, len(args))]


def needs_nnx(argnums: Argnums, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the call holds something whose changes NNX would carry out of the function."""
    return (
        any(isinstance(entry, nnx.DiffState) for entry in _entries(argnums))
        or any(isinstance(arg, nnx.Variable) for arg in args)
        or any(map(_is_object, jax.tree.leaves((args, kwargs), is_leaf=_is_object)))
    )


def nnx_grad(fn: Callable[..., Any], **options: Any) -> Callable[..., tuple[Any, Any]]:
    """`nnx.grad` with `has_aux`, which gives None for integers and for frozen matrices."""

    def kept(path: Any, gradient: Any) -> Any:
        return gradient if is_inexact(gradient) and not is_in_frozen(path) else None

    def grad_fn(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        grads, aux = nnx.grad(fn, **options, allow_int=True)(*args, **kwargs)
        return jax.tree.map_with_path(kept, grads), aux

    return grad_fn


@contextlib.contextmanager
def widened(
    argnums: Argnums, args: tuple[Any, ...], at_least: Any, *, by_reference: bool
) -> Iterator[list[Any]]:
    """Yields `args` with the differentiated ones wide.

    With `by_reference`, NNX variables are widened in place and narrowed again on the way out.
    A copy would lose what the function does to the module: statistics, RNG counts, sown values.
    """
    swapped: list[tuple[nnx.Variable, Any]] = []

    def widen_node(node: Any, wanted: Any) -> Any:
        if not is_node(node):
            return widen(node, at_least)
        is_wanted = nnx.filterlib.to_predicate(wanted if _is_object(node) else ...)
        for path, variable in nnx.iter_graph(node, graph=True):
            if isinstance(variable, nnx.Variable) and is_wanted(path, variable):
                stored = variable.get_raw_value()
                if (
                    is_float_array(stored)
                    and (wide := widen(stored, at_least)).dtype != stored.dtype
                ):
                    variable.set_raw_value(wide)
                    swapped.append((variable, stored))
        return node

    wide_args = list(args)
    try:
        for index, wanted in _wanted(argnums, len(args)):
            change = functools.partial(widen_node, wanted=wanted)
            is_leaf = is_node if by_reference else None
            wide_args[index] = jax.tree.map(change, args[index], is_leaf=is_leaf)
        yield wide_args
    finally:
        for variable, stored in swapped:
            variable.set_raw_value(variable.get_raw_value().astype(stored.dtype))


def without_other_leaves(
    fn: Callable[..., Any], argnums: Any, args: Sequence[Any]
) -> tuple[Callable[..., Any], list[Any]]:
    """`args` with None for what has no gradient, and a function that puts that back for `fn`."""
    flags = {i: _has_gradient(args[i]) for i, _ in _wanted(argnums, len(args))}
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
