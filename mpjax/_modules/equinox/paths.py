"""Finding the modules, the parameters and the state of an Equinox model, by their paths.

All use of the undocumented names of Equinox's `State` is in this file.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import numpy as np

from mpjax._modules.placement import ModuleTag
from mpjax._modules.rules import Path
from mpjax._modules.tree import ModuleTree
from mpjax._modules.values import next_states
from mpjax._policy.frozen_trees import is_frozen
from mpjax._policy.leaves import is_float_dtype, names_of, nodes_in
from mpjax._policy.non_weights import find_non_weights
from mpjax._policy.policy import PrecisionPolicy


def tag_of(node: Any) -> ModuleTag | None:
    return getattr(type(node), "_mpjax_tag", None)


class EquinoxTree(ModuleTree):
    """Of a fresh copy of a model, in which no module stands twice."""

    module_class = eqx.Module
    tag_of = staticmethod(tag_of)

    @staticmethod
    def children(node: Any) -> list[tuple[Path, Any]]:
        found = jax.tree.leaves_with_path(
            node, lambda x: x is not node and isinstance(x, eqx.Module)
        )
        return [
            (names_of(k), x) for k, x in found if isinstance(x, eqx.Module) and not _is_index(x)
        ]

    def parameters(self, root: eqx.Module) -> Iterator[tuple[int, Path, PrecisionPolicy]]:
        """Each one's position among `flatten`'s leaves, its path, and the policy that stores it."""
        for position, path in find_parameters(root).items():
            if not any(path[: len(nested)] == nested for nested, _ in self.nested):
                (policy,) = self.owner_policies([path])
                yield position, path, self.plan.storage_policy([path], None, self._modules, policy)


def flatten(model: Any) -> tuple[list[Any], Any]:
    """A frozen matrix is one leaf, and so is a state's index, which may hold its first value."""
    return jax.tree.flatten(model, _is_whole)


def paths_in(model: Any) -> list[tuple[Path, Any]]:
    """The leaves of `flatten`, with their paths."""
    return [(names_of(keys), leaf) for keys, leaf in jax.tree.leaves_with_path(model, _is_whole)]


def find_parameters(model: Any) -> dict[int, Path]:
    """Among `flatten`'s leaves, the floating arrays that are not named as tables or statistics."""
    entries = paths_in(model)
    arrays = jax.Array | np.ndarray | jax.ShapeDtypeStruct
    floats = {p: x.dtype for p, x in entries if isinstance(x, arrays) and is_float_dtype(x.dtype)}
    weights = floats.keys() - find_non_weights(floats)
    return {i: p for i, (p, leaf) in enumerate(entries) if p in weights or is_frozen(leaf)}


def next_state(new: Any, given: Any) -> Any:
    """The `State` `new`, guarded by those among `given`, which also holds their model."""
    paths = {x.marker: path for path, x in paths_in(given) if _is_index(x)}

    def by_path(state: Any) -> dict[Any, Any]:
        held, markers = state.tree_flatten()
        return {paths.get(m, (str(m), "")): x for m, x in zip(markers, held, strict=True)}

    olds = nodes_in(given, lambda node: isinstance(node, eqx.nn.State))
    old = {path: value for state in reversed(olds) for path, value in by_path(state).items()}
    settled = next_states(by_path(new), old)
    return new.tree_unflatten(new.tree_flatten()[1], list(settled.values()))


def before_any_index(path: Path) -> Path:
    """The path that all the layers of a list have in common."""
    return (*path[:1], *itertools.takewhile(lambda name: not name.isdigit(), path[1:]))


def _is_index(node: Any) -> bool:
    return isinstance(node, eqx.nn.StateIndex)


def _is_whole(node: Any) -> bool:
    return is_frozen(node) or _is_index(node)
