"""Which of a call's arguments are parameters, and the module that holds each."""

from typing import Any

from mpjax._jaxpr import flow, kinds
from mpjax._jaxpr.graph import Graph, Node
from mpjax._modules.libraries import Split, adapter_for
from mpjax._tools.inspection.matmul_index import OUTSIDE


def split(model: Any, args: tuple[Any, ...]) -> Split:
    if adapter := adapter_for(model):
        return adapter.split(model, args)
    if not args:
        raise TypeError(
            "For a plain function, the argument after it is what is differentiated, such as "
            "its weights, and the loss function is loss_fn(fn, params, ...). Got nothing."
        )
    return Split(args, lambda args: (model, args), lambda keys: None if keys[0].idx else "")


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
