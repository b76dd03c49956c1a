"""Frozen matrices in an NNX model."""

from collections.abc import Callable, Iterable, Mapping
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


def thaw_in(nodes: Iterable[Any], dequantize: Callable[..., Any]) -> None:
    """Gives the modules among `nodes` plain parameters in place of their frozen ones."""
    nodes = list(nodes)
    held = (node for node in nodes if isinstance(node, FrozenParam))
    swap_in(nodes, {id(node): frozen_trees.thaw(parts_of(node), dequantize) for node in held})


def put_parameters(model: nnx.Module, *states: nnx.State) -> None:
    """As `nnx.update`, but a matrix may be frozen in one and not in the other."""

    def is_parameter(node: Any) -> bool:
        return isinstance(node, nnx.Variable) or frozen_trees.is_frozen(node)

    entries = (
        entry for state in states for entry in jax.tree.leaves_with_path(state, is_parameter)
    )
    new = {tuple(key.key for key in path): value for path, value in entries}
    nodes, swapped = list(nnx.iter_graph(model, graph=True)), {}
    for path, node in nodes:
        if (value := new.get(path)) is None:
            continue
        if isinstance(node, nnx.Variable) and isinstance(value, nnx.Variable):
            node.set_raw_value(value.get_raw_value())
        elif isinstance(node, FrozenParam) and parts_of(node).keys() == _names(value):
            for name, part in parts_of(node).items():
                part.set_raw_value(value[name].get_raw_value())
        elif isinstance(node, nnx.Variable | FrozenParam):
            swapped[id(node)] = FrozenParam(value) if frozen_trees.is_frozen(value) else value
    swap_in((node for _, node in nodes), swapped)


def _names(value: Any) -> set[str]:
    return set(value) if frozen_trees.is_frozen(value) else set()


def swap_in(nodes: Iterable[Any], new: Mapping[int, Any]) -> None:
    """Replaces the objects with these ids, wherever one of `nodes` holds them."""
    for node in nodes if new else ():
        for name, value in list(vars(node).items()) if isinstance(node, nnx.Pytree) else ():
            if any(id(leaf) in new for leaf in jax.tree.leaves(value, is_node)):
                vars(node)[name] = jax.tree.map(lambda x: new.get(id(x), x), value, is_leaf=is_node)
