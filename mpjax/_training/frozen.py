"""Differentiating with respect to parameters of which some are frozen."""

from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from mpjax._policy.frozen import holds_frozen, is_in_frozen


def passing_over_frozen(differentiate: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.grad` or `nnx.grad` with `has_aux`, which gives None for codes and scales."""

    def transform(fn: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        def grad_fn(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
            if not _holds_frozen(args):
                return differentiate(fn, **options)(*args, **kwargs)
            grads, aux = differentiate(fn, **options, allow_int=True)(*args, **kwargs)
            return jax.tree.map_with_path(
                lambda path, g: None if is_in_frozen(path) else g, grads
            ), aux

        return grad_fn

    return transform


def _holds_frozen(args: Any) -> bool:
    """A model that holds itself is a graph and no tree, so it is read through its state."""

    def is_object(node: Any) -> bool:
        return isinstance(node, nnx.Pytree)

    states = jax.tree.map(
        lambda node: nnx.state(node, graph=True) if is_object(node) else node,
        args,
        is_leaf=is_object,
    )
    return holds_frozen(states)
