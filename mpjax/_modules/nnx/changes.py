"""Carrying what a call did to copies of NNX objects back to the objects themselves.

NNX's own transforms write every object back, which would leave tracers in a model that a jitted
function merely closes over. So only what changed is written.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx

from mpjax._modules import values
from mpjax._modules.nnx.frozen import is_node


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Changes:
    """What was done to some objects, each of which is known by its index."""

    values: dict[int, Any] = dataclasses.field(default_factory=dict)
    metadata: dict[int, Any] = dataclasses.field(default_factory=dict)
    assigned: dict[tuple[int, str], Any] = dataclasses.field(default_factory=dict)
    deleted: list[tuple[int, str]] = dataclasses.field(default_factory=list)


class Snapshot:
    """The attributes and values of some objects before a call."""

    def __init__(self, objects: Mapping[int, Any]) -> None:
        self._variables = {
            index: (node, _copy_containers(node.get_raw_value()), node.get_metadata())
            for index, node in objects.items()
            if isinstance(node, nnx.Variable)
        }
        self._nodes = {
            index: (node, {name: _copy_containers(v) for name, v in vars(node).items()})
            for index, node in objects.items()
            if isinstance(node, nnx.Pytree)
        }

    def changes(self) -> Changes:
        changes = Changes()
        for index, (variable, value, metadata) in self._variables.items():
            if values.has_changed(variable.get_raw_value(), value):
                changes.values[index] = variable.get_raw_value()
            if values.has_changed(variable.get_metadata(), metadata):
                changes.metadata[index] = variable.get_metadata()
        for index, (node, before) in self._nodes.items():
            changes.deleted += [(index, name) for name in before.keys() - vars(node).keys()]
            for name, value in vars(node).items():
                if name not in before or not _is_same(value, before[name]):
                    changes.assigned[index, name] = value
        return changes


def apply_changes(changes: Changes, objects: Mapping[int, Any]) -> None:
    for index, new in changes.values.items():
        objects[index].set_raw_value(new)
    for index, metadata in changes.metadata.items():
        objects[index].set_metadata(metadata)
    # NNX's record of which attributes are data goes first, so that it accepts the others.
    for index, name in sorted(changes.assigned, key=lambda key: not key[1].startswith("_pytree")):
        setattr(objects[index], name, changes.assigned[index, name])
    for index, name in changes.deleted:
        delattr(objects[index], name)


def _copy_containers(value: Any) -> Any:
    is_mutable = isinstance(value, (list, dict))
    return jax.tree.map(lambda leaf: leaf, value, is_leaf=is_node) if is_mutable else value


def _is_same(value: Any, old: Any) -> bool:
    """Whether an attribute is as it was. A transform inside the call rebuilds it, equal."""
    if value is old:
        return True
    leaves = (jax.tree.leaves(tree, is_leaf=is_node) for tree in (value, old))
    return values.same_structure(value, old, is_node) and all(map(_is_same_leaf, *leaves))


def _is_same_leaf(leaf: Any, old: Any) -> bool:
    if leaf is old or is_node(leaf) or isinstance(leaf, (jax.Array, np.ndarray)):
        return leaf is old
    return type(leaf) is type(old) and (leaf == old) is True
