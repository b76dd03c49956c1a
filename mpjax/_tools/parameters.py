"""Parameters by name, whatever holds them, and the compensation that belongs to each."""

from typing import Any

import jax
from flax import nnx
from jax.tree_util import GetAttrKey, keystr

from mpjax._optimizer import grid
from mpjax._optimizer.state import ABSENT, OptimizerState, Tree, is_absent
from mpjax._optimizer.weights import exact_weight
from mpjax._policy import frozen_trees
from mpjax._policy.non_weights import Name


def is_parameter(node: Any) -> bool:
    """Whether `node` is one parameter that JAX would take apart: frozen, or with metadata."""
    return frozen_trees.is_frozen(node) or frozen_trees.unboxed(node) is not node


def name_of(path: Any) -> Name:
    """The same with and without Flax's boxes and variables."""
    keys = path[:-1] if path and path[-1] == GetAttrKey("value") else path
    return tuple(keystr((key,), simple=True) for key in keys)


def by_name(params: Tree) -> dict[Name, Any]:
    return {name_of(path): node for path, node in jax.tree.leaves_with_path(params, is_parameter)}


def residuals_of(params: Tree, state: Any) -> dict[Name, Any]:
    """The residual of each parameter, or `ABSENT`. The state may be that of more or of fewer."""
    names = by_name(params).keys()
    if not isinstance(state, OptimizerState) or state.residual is None:
        return dict.fromkeys(names, ABSENT)
    kept = {}
    for path, residual in jax.tree.leaves_with_path(nnx.as_pure(state.residual), is_absent):
        name = name_of(path)
        kept[name[:-1] if frozen_trees.is_in_frozen(path) else name] = residual
    if not (names <= kept.keys() or kept.keys() <= names):
        ours, theirs = ("/".join(min(only)) for only in (names - kept.keys(), kept.keys() - names))
        raise ValueError(
            f"opt_state does not belong to these parameters: it has no {ours!r}, and they have no "
            f"{theirs!r}. Pass the tree that the optimizer updates."
        )
    return {name: kept.get(name, ABSENT) for name in names}


def compensated(weight: Any, residual: Any, label: str) -> Any:
    """The weight in f32 with its residual folded in, or as it is if it has none."""
    if is_absent(residual):
        return weight
    if not grid.is_16_bit(weight.dtype) or residual.shape != weight.shape:
        raise ValueError(
            f"{label} is not the 16-bit weight that opt_state has a residual for. "
            "Pass the parameters as they were saved with that state."
        )
    return exact_weight(weight, residual, "float32")
