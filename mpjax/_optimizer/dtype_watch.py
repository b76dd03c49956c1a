"""Noticing 16-bit weights that came back wide, because their updates were added with no cast."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp

from mpjax._optimizer.grid import is_16_bit
from mpjax._optimizer.state import Tree
from mpjax._policy.leaves import nodes_in

APPLY_WITH_OPTAX = (
    "Updates are wide, so eqx.apply_updates and `p + u` widen 16-bit weights. Write "
    "optax.apply_updates(params, updates); for an Equinox model, "
    "eqx.combine(optax.apply_updates(eqx.filter(model, eqx.is_inexact_array), updates), model)."
)

_Form = tuple[tuple[Any, bool], ...]


class WideningWatch:
    """Remembers the forms in which one optimizer has met its weights.

    A state with no compensation does not show the dtypes that it was made for, and wide weights
    under a 16-bit policy are allowed. Only weights that were updated as 16-bit ones are suspect.
    """

    def __init__(self) -> None:
        self._initialised: set[_Form] = set()
        self._suspect: set[_Form] = set()

    def at_init(self, weights: Tree) -> None:
        self._initialised.add(_form(weights))

    def at_update(self, weights: Tree) -> None:
        form = _form(weights)
        if any(is_narrow for _, is_narrow in form):
            self._suspect.add(tuple((shape, False) for shape, _ in form))
        elif form in self._suspect and form not in self._initialised:
            message = (
                f"These weights had 16 bits at an earlier update, and are wide now. "
                f"{APPLY_WITH_OPTAX} To widen them on purpose, use mpjax.convert(params, 'f32', "
                "tx, opt_state)."
            )
            # Elsewhere a cast on purpose is as likely, and its run is right.
            if nodes_in(weights, _is_equinox):
                raise ValueError(message)
            warnings.warn(message, stacklevel=3)


def _form(weights: Tree) -> _Form:
    return tuple((jnp.shape(x), is_16_bit(jnp.result_type(x))) for x in jax.tree.leaves(weights))


def _is_equinox(node: object) -> bool:
    return any(cls.__module__.startswith("equinox.") for cls in type(node).__mro__)
