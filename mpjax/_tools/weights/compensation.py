"""The compensation that a checkpoint of ours holds beside its weights, known by names alone."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from mpjax._optimizer.grid import is_16_bit
from mpjax._optimizer.weights import split_weight
from mpjax._policy.leaves import shared_depth
from mpjax._policy.non_weights import Name, optimizers_among, path_of


def find_compensation(tensors: Mapping[Name, Any], changing: Collection[Name]) -> dict[Name, Name]:
    """For each 16-bit weight among `changing` that has a compensation, that compensation's name."""
    names = {path_of(name): name for name in tensors}
    roots = optimizers_among(names)
    narrow = {
        path: tensors[name].shape
        for path, name in names.items()
        if is_16_bit(tensors[name].dtype)
        and not any(_is_under(path, (*r, "inner_state")) for r in roots)
    }
    found: dict[Name, Name] = {}
    for root in roots:
        start = (*root, "residual")
        compensations = {p[len(start) :]: name for p, name in names.items() if _is_under(p, start)}
        shapes = {tail: tensors[name].shape for tail, name in compensations.items()}
        pairs = {
            tree: {
                names[*tree, *tail]: compensation for tail, compensation in compensations.items()
            }
            for tree in _trees_shaped_like(shapes, narrow)
        }
        ranks = {
            tree: (
                shared_depth(tree, root),
                tree[-1:] in (("params",), ("model",)),
                any(name in changing for name in pairs[tree]),
            )
            for tree in pairs
        }
        top = max(ranks.values(), default=None)
        best = sorted(tree for tree in ranks if ranks[tree] == top)
        if len(best) > 1 and ranks[best[0]][-1]:
            first, second = ("/".join(tree) for tree in best[:2])
            raise ValueError(
                f"The compensation in {'/'.join(start)!r} fits both {first!r} and {second!r}. "
                "Leave out the one that the optimizer does not update, as with --keep."
            )
        found.update(pairs[best[0]] if best else {})
    return {name: compensation for name, compensation in found.items() if name in changing}


def stored_anew(exact: Any, rounded: Any, compensation: Any) -> tuple[Any, Any]:
    """An exact weight in the dtype of `rounded`, and what then stands in `compensation`'s place."""
    if is_16_bit(rounded.dtype):
        return split_weight(exact, rounded.dtype, compensation.dtype)
    return rounded, compensation * np.zeros((), compensation.dtype)


def _trees_shaped_like(shapes: Mapping[Name, Any], among: Mapping[Name, Any]) -> list[Name]:
    if not shapes:
        return []
    length = len(max(shapes, key=len))
    trees = {path[: len(path) - length] for path in among if len(path) >= length}
    return [t for t in trees if all(among.get((*t, *tail)) == shapes[tail] for tail in shapes)]


def _is_under(path: Name, start: Name) -> bool:
    return path[: len(start)] == start
