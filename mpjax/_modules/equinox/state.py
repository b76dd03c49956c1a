"""Equinox's `State` across a call. All use of its undocumented names is in this file."""

from typing import Any

import equinox as eqx
import jax

from mpjax._modules.equinox.paths import paths_in
from mpjax._modules.running_state import next_states

State: Any = eqx.nn.State


def next_state(new: State, given: Any) -> State:
    """`new`, guarded by the states among `given`, which also holds the model that indexes them."""
    paths = {x.marker: path for path, x in paths_in(given) if isinstance(x, eqx.nn.StateIndex)}

    def by_path(state: State) -> dict[Any, Any]:
        held, markers = state.tree_flatten()
        return {paths.get(m, (str(m), "")): x for m, x in zip(markers, held, strict=True)}

    found = jax.tree.leaves(given, lambda node: isinstance(node, State))
    olds = [by_path(node) for node in found if isinstance(node, State)]
    old = {path: value for state in reversed(olds) for path, value in state.items()}
    settled = next_states(by_path(new), old)
    return State.tree_unflatten(new.tree_flatten()[1], list(settled.values()))
