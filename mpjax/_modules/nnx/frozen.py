"""Frozen matrices in an NNX model."""

from collections.abc import Collection, Mapping
from typing import Any

import jax
from flax import nnx

from mpjax._policy import frozen_trees


class FrozenParam(nnx.Pytree):
    """Stands in a parameter's place, and holds its codes and scales as variables of its type.

    Each has sharding metadata of its own, and the model's state is a plain tree of arrays.
    """

    def __init__(self, parts: Mapping[str, nnx.Variable]) -> None:
        for name, part in parts.items():
            setattr(self, name, part)


def is_node(value: Any) -> bool:
    """Whether NNX keeps `value` by reference."""
    return isinstance(value, (nnx.Pytree, nnx.Variable))


def parts_of(parameter: FrozenParam) -> dict[str, nnx.Variable]:
    return {name: part for name, part in vars(parameter).items() if frozen_trees.is_part(name)}


def type_of(parameter: nnx.Variable | FrozenParam) -> type:
    is_frozen = isinstance(parameter, FrozenParam)
    return type(next(iter(parts_of(parameter).values())) if is_frozen else parameter)  # type: ignore[arg-type]


def put_parameters(model: nnx.Module, *states: nnx.State) -> None:
    """As `nnx.update`, but a matrix may be frozen in one and not in the other."""

    def is_parameter(node: Any) -> bool:
        return isinstance(node, nnx.Variable) or frozen_trees.is_frozen(node)

    entries = (
        entry for state in states for entry in jax.tree.leaves_with_path(state, is_parameter)
    )
    new = {tuple(key.key for key in path): value for path, value in entries}
    nodes = dict(nnx.iter_graph(model, graph=True))
    replace_in(nodes.values(), {id(nodes[path]): new[path] for path in new.keys() & nodes.keys()})


def replace_in(nodes: Collection[Any], new: Mapping[int, Any]) -> None:
    """Gives the parameters with these ids new values, each a variable or a frozen matrix of them.

    One that keeps its form is written in place. Any other is replaced wherever `nodes` hold it.
    """
    swapped = {}
    for node in nodes:
        if (value := new.get(id(node))) is None:
            continue
        is_frozen = frozen_trees.is_frozen(value)
        if isinstance(node, nnx.Variable) and not is_frozen:
            node.set_raw_value(value.get_raw_value())
        elif isinstance(node, FrozenParam) and is_frozen and parts_of(node).keys() == set(value):
            for name, part in parts_of(node).items():
                part.set_raw_value(value[name].get_raw_value())
        elif isinstance(node, nnx.Variable | FrozenParam):
            swapped[id(node)] = FrozenParam(value) if is_frozen else value
    for node in nodes if swapped else ():
        for name, value in list(vars(node).items()) if isinstance(node, nnx.Pytree) else ():
            leaves, structure = jax.tree.flatten(value, is_node)
            if any(id(leaf) in swapped for leaf in leaves):
                new_leaves = (swapped.get(id(leaf), leaf) for leaf in leaves)
                vars(node)[name] = jax.tree.unflatten(structure, new_leaves)
