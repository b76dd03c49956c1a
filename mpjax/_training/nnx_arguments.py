"""Widens the arguments that are differentiated, NNX objects among them."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from flax import nnx

from mpjax._modules.nnx.frozen import is_node
from mpjax._optimizer.guard import is_inexact
from mpjax._optimizer.weights import widen
from mpjax._policy.frozen_trees import is_in_frozen
from mpjax._policy.leaves import is_float_array

Argnums = int | nnx.DiffState | Sequence[int | nnx.DiffState]


def _is_object(node: object) -> bool:
    return isinstance(node, nnx.Pytree)


def _entries(argnums: Argnums) -> Sequence[int | nnx.DiffState]:
    return argnums if isinstance(argnums, Sequence) else [argnums]


def differentiated(argnums: Argnums, args: tuple[Any, ...]) -> list[Any]:
    indices = (e.argnum if isinstance(e, nnx.DiffState) else e for e in _entries(argnums))
    return [args[index] for index in indices if -len(args) <= index < len(args)]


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
        for entry in _entries(argnums):
            index, wanted = (
                (entry.argnum, entry.filter)
                if isinstance(entry, nnx.DiffState)
                else (entry, nnx.Param)
            )
            if -len(args) <= index < len(args):  # JAX has the error for one that is not.
                wide_args[index] = jax.tree.map(
                    lambda node, wanted=wanted: widen_node(node, wanted),
                    args[index],
                    is_leaf=is_node if by_reference else None,
                )
        yield wide_args
    finally:
        for variable, stored in swapped:
            variable.set_raw_value(variable.get_raw_value().astype(stored.dtype))
