"""Which leaves of the parameters train."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from mpjax._optimizer.guard import is_inexact
from mpjax._optimizer.state import Tree


def trainable_flags(mask: Any, params: Tree) -> list[bool]:
    """One flag for each leaf of `params`. Integers have no gradient, so they never train."""
    with_paths = jax.tree.leaves_with_path(params)
    if not with_paths:  # optax.tree_map_params probes `init` with such a tree, which no mask fits.
        return []
    marks = [True] * len(with_paths) if mask is None else _read_mask(mask, params)
    flags = [mark and is_inexact(leaf) for mark, (_, leaf) in zip(marks, with_paths, strict=True)]
    for trains, (path, leaf) in zip(flags, with_paths, strict=True):
        if trains and jnp.result_type(leaf).itemsize < 2:
            raise TypeError(
                f"The parameter {jax.tree_util.keystr(path)} is {leaf.dtype}, and only f64, f32, "
                "bf16 and f16 weights can be trained. Widen it, or freeze it with trainable=."
            )
    return flags


def _read_mask(mask: Any, params: Tree) -> list[bool]:
    # A mask shaped like a callable model, as Equinox's are, is a tree and not a function.
    if callable(mask) and all(map(callable, jax.tree.leaves(mask))):
        mask = mask(params)
    try:
        # nnx.Optimizer passes its variables to `init`, and their bare values to `update`.
        marks = jax.tree.leaves(jax.tree.broadcast(nnx.as_pure(mask), nnx.as_pure(params)))
    except ValueError as error:
        raise ValueError(
            "trainable must be a tree of booleans shaped like the parameters or like a prefix of "
            f"them, or a function that returns one. {error}"
        ) from None
    for mark in marks:
        if isinstance(mark, jax.core.Tracer) or np.ndim(mark) or np.asarray(mark).dtype != bool:
            raise TypeError(f"trainable must hold one True or False for each leaf, not {mark!r}.")
    if not any(marks):
        raise ValueError("trainable is False for every parameter, so nothing would be trained.")
    return [bool(mark) for mark in marks]
