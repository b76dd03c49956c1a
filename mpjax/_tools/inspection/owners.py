"""Which of a call's arguments are parameters, and the module that holds each, in each library."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from flax import nnx

from mpjax._jaxpr import flow, kinds
from mpjax._jaxpr.graph import Graph, Node
from mpjax._modules import libraries
from mpjax._policy.frozen import is_part
from mpjax._tools.inspection.matmul_index import OUTSIDE
from mpjax._tools.inspection.models import is_function


class Split(NamedTuple):
    """A model and its arguments, taken apart.

    Attributes:
        held: A tree of the parameters.
        others: A tree of all else.
        join: Makes the model and its arguments of two such trees.
        owner: The path of the module that holds a parameter, by its key path in `held`.
    """

    held: Any
    others: Any
    join: Callable[[Any, Any], tuple[Any, tuple[Any, ...]]]
    owner: Callable[[Sequence[Any]], str]


def split(model: Any, args: tuple[Any, ...]) -> Split:
    if isinstance(model, nnx.Module):
        graph, held, *state = nnx.split(model, nnx.Param, ..., graph=True)
        return Split(
            held, (state, args), lambda p, rest: (nnx.merge(graph, p, *rest[0]), rest[1]), _owner
        )
    if libraries.is_equinox(model):
        return _split_equinox(model, args)
    if is_function(model):
        if not args:
            raise TypeError(
                "For a plain function, the argument after it is what is differentiated, such as "
                "its weights, and the loss function is loss_fn(fn, params, ...). Got nothing."
            )
        return _split_first(model, args, lambda _: "")
    library, first = ("Haiku", "params") if libraries.is_haiku(model) else ("linen", "variables")
    if not args or not isinstance(args[0], Mapping):
        raise TypeError(
            f"For a {library} model, the argument after it must be its {first}, as `init` returns "
            f"them, and the loss function is loss_fn(model, {first}, ...). Got "
            f"{type(args[0]).__name__ if args else 'nothing'}."
        )
    if library == "Haiku":
        from mpjax._modules.haiku.paths import path_of

        return _split_first(model, args, lambda path: "/".join(path_of(_owner(path))))
    return _split_linen(model, args) if "params" in args[0] else _split_first(model, args, _owner)


def owners_by_use(graph: Graph, count: int) -> list[str]:
    """For a plain function's first `count` inputs, the path at which each first meets the data."""
    data = frozenset({-1})
    seeds = [frozenset({i}) if i < count else data for i in range(len(graph.inputs))]

    def sources_of(node: Node, facts: flow.Facts[frozenset[int]]) -> frozenset[int]:
        joined = facts.union(node.inputs)
        return data if data <= joined or node.name in kinds.MATMULS else joined

    sources = flow.forward(graph, seeds, frozenset[int](), sources_of)
    owners: dict[int, str] = {}
    for node, _ in graph.walk():
        path = node.record.module
        if path is not None and not node.bodies and sources_of(node, sources) == data:
            owners = dict.fromkeys(sources.union(node.inputs), path) | owners
    return [owners.get(position, OUTSIDE) for position in range(count)]


def _split_first(model: Any, args: tuple[Any, ...], owner: Callable[..., str]) -> Split:
    return Split(args[0], args[1:], lambda held, rest: (model, (held, *rest)), owner)


def _split_linen(model: Any, args: tuple[Any, ...]) -> Split:
    variables = args[0]

    def join(held: Any, others: Any) -> tuple[Any, tuple[Any, ...]]:
        return model, (type(variables)({**others[0], "params": held}), *others[1])

    state = {name: value for name, value in variables.items() if name != "params"}
    return Split(variables["params"], (state, args[1:]), join, _owner)


def _split_equinox(model: Any, args: tuple[Any, ...]) -> Split:
    from mpjax._modules.equinox.paths import find_parameters, flatten

    (leaves, structure), paths = flatten(model), find_parameters(model)

    def join(held: Any, others: Any) -> tuple[Any, tuple[Any, ...]]:
        given = held | others[0]
        return structure.unflatten(given[i] for i in range(len(leaves))), others[1]

    rest = {i: leaf for i, leaf in enumerate(leaves) if i not in paths}
    held = {i: leaves[i] for i in paths}
    return Split(held, (rest, args), join, lambda path: "/".join(paths[path[0].key][:-1]))


def _owner(path: Sequence[Any]) -> str:
    keys = (key.key for key in path if isinstance(key, jax.tree_util.DictKey))
    return "/".join([str(key) for key in keys if not is_part(key)][:-1])
