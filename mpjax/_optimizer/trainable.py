"""Which leaves of the parameters train."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.tree_util import keystr

from mpjax._optimizer.guard import is_inexact
from mpjax._optimizer.state import Tree, structure_of
from mpjax._policy.frozen_trees import is_in_frozen


class Trainable:
    """A `trainable=` argument.

    `nnx.Optimizer` passes its variables to `init`, and their bare values to `update`. A function
    may be written for either, so `init` tries both, and `update` takes what `init` found.
    """

    def __init__(self, mask: Any) -> None:
        self._mask = mask
        self._found_at_init: dict[Any, list[bool]] = {}

    def flags(self, params: Tree) -> list[bool]:
        """One flag for each leaf of `params`. Integers and frozen matrices never train."""
        with_paths = jax.tree.leaves_with_path(params)
        # optax.tree_map_params probes `init` with a tree that has no leaves, which no mask fits.
        is_masked = with_paths and self._mask is not None
        marks = self._marks(params) if is_masked else [True] * len(with_paths)
        flags = [
            mark and is_inexact(leaf) and not is_in_frozen(path)
            for mark, (path, leaf) in zip(marks, with_paths, strict=True)
        ]
        for trains, (path, leaf) in zip(flags, with_paths, strict=True):
            if trains and jnp.result_type(leaf).itemsize < 2:
                raise TypeError(
                    f"The parameter {keystr(path)} is {leaf.dtype}, and only f64, f32, bf16 and "
                    "f16 weights can be trained. Widen it, or freeze it with trainable=."
                )
        return flags

    def _marks(self, params: Tree) -> list[bool]:
        # A mask shaped like a callable model, as Equinox's are, is a tree and not a function.
        if not (callable(self._mask) and all(map(callable, jax.tree.leaves(self._mask)))):
            return _read_mask(self._mask, params)
        bare = nnx.as_pure(params)
        structure = structure_of(bare)
        if structure == structure_of(params):
            return self._found_at_init.get(structure) or _read_mask(self._mask(params), params)
        marks = _read_either(self._mask, params, bare)
        if self._found_at_init.setdefault(structure, marks) != marks:
            raise ValueError(
                "trainable chose other parameters for an earlier model of the same structure. "
                "Make an mpjax.optimizer for each model."
            )
        return marks


def _read_either(choose: Any, variables: Tree, bare: Tree) -> list[bool]:
    """On the form that it was not written for, a function raises, or finds no match."""
    answers, errors = [], []
    for params in (variables, bare):
        try:
            answers.append(_read_mask(choose(params), params))
        except Exception as error:
            errors.append(error)
    if not answers:
        raise errors[0]
    telling = [marks for marks in answers if not all(marks)] or answers
    if telling[0] != telling[-1]:
        raise ValueError(
            "trainable chooses some parameters among NNX's variables, and others among their bare "
            "values. Pass its result: trainable=choose(nnx.state(model, nnx.Param))."
        )
    return telling[0]


def _read_mask(mask: Any, params: Tree) -> list[bool]:
    try:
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
