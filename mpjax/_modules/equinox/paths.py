"""Finding the modules of an Equinox model, and the policy of each module and parameter."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import numpy as np

from mpjax._modules.placement import Placement
from mpjax._modules.rules import Path
from mpjax._modules.subclasses import original_class
from mpjax._policy.frozen import is_frozen
from mpjax._policy.leaves import is_float_dtype
from mpjax._policy.non_weights import find_non_weights
from mpjax._policy.policy import PrecisionPolicy


class Layout:
    """The modules of `root`, itself included, by attribute path.

    Attributes:
        modules: Each with its place.
        nested: The submodules that were wrapped by themselves, with their paths. They keep their
            own policy, so nothing inside them is listed.
    """

    def __init__(self, root: eqx.Module, placement: Placement, was_wrapped: Callable) -> None:
        self._root, self._top = root, placement.path
        self._was_wrapped = was_wrapped
        self._placements = {placement.path: placement}  # The containers' too.
        self.modules: list[tuple[eqx.Module, Placement]] = []
        self.nested: list[tuple[Path, eqx.Module]] = []
        self._visit(root, placement)

    def parameters(self) -> Iterator[tuple[int, Path, PrecisionPolicy]]:
        """Each one's position among `flatten`'s leaves, its path, and the policy that stores it."""
        for position, path in find_parameters(self._root).items():
            path = self._top + path
            if not any(path[: len(nested)] == nested for nested, _ in self.nested):
                owner = self._placement_at(path[:-1])
                own = owner.plan.storage_policy([path], None, self._placements, owner.policy)
                yield position, path, own

    def check_all_rules_match(self) -> None:
        parameters = {path: () for _, path, _ in self.parameters()}
        classes = {place.path: [original_class(type(module))] for module, place in self.modules}
        modules = {path: classes.get(path, []) for path in self._placements}
        self._placements[self._top].plan.check_all_match(modules, parameters)

    def _visit(self, module: eqx.Module, placement: Placement) -> None:
        self.modules.append((module, placement))
        for keys, child in jax.tree.leaves_with_path(
            module, lambda node: node is not module and isinstance(node, eqx.Module)
        ):
            path = placement.path + names_of(keys)
            if self._was_wrapped(child):
                self.nested.append((path, child))
            elif isinstance(child, eqx.Module) and not _is_index(child):
                self._visit(child, self._placement_at(path, type(child)))

    def _placement_at(self, path: Path, *classes: type) -> Placement:
        if path not in self._placements:
            self._placements[path] = self._placement_at(path[:-1]).child(path[-1], classes)
        return self._placements[path]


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


def names_of(keys: Any) -> Path:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)


def before_any_index(path: Path) -> Path:
    """The path that all the layers of a list have in common."""
    return (*path[:1], *itertools.takewhile(lambda name: not name.isdigit(), path[1:]))


def _is_index(node: Any) -> bool:
    return isinstance(node, eqx.nn.StateIndex)


def _is_whole(node: Any) -> bool:
    return is_frozen(node) or _is_index(node)
