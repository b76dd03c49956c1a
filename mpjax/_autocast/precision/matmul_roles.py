"""What each matmul is in its network. Models name layers as they like, so their wiring tells."""

import collections
from collections.abc import Callable, Iterator, Mapping

from mpjax._autocast.context import Context
from mpjax._autocast.precision.facts import CONTENTS, Demand, Origin
from mpjax._autocast.precision.matmul_rules import Site
from mpjax._jaxpr import flow, kinds
from mpjax._jaxpr.graph import Atom, Graph, Node, is_inexact, shape_of
from mpjax._jaxpr.matching import operand_orders
from mpjax._jaxpr.record import Reason, Role

Nodes = frozenset[Node]
_NONE: Nodes = frozenset()
# What may stand between an adapter's factors, and after them: moves, a scale, dropout and a bias.
_BETWEEN_FACTORS = kinds.COPIES | kinds.CASTS | kinds.FACTORS | {"select_n", "add"}


def find_roles(
    graph: Graph, context: Context, sites: Mapping[Node, Site], origins: flow.Facts[Origin]
) -> dict[Node, Role]:
    """The role of each of `sites`, which are all the matmuls."""
    layers = {node: site for node, site in sites.items() if site.is_layer}
    return {
        **dict.fromkeys(sites, Role.ARITHMETIC),
        **dict.fromkeys(layers, Role.LAYER),
        **dict.fromkeys(_heads(graph, context, sites, origins), Role.HEAD),
        **dict.fromkeys(_adapters(graph, context, layers, origins), Role.ADAPTER),
        **{node: Role.ROUTER for node, site in layers.items() if site.is_router},
        **{node: Role.ATTENTION for node, site in sites.items() if site.is_attention},
    }


def find_spared(sites: Mapping[Node, Site], roles: Mapping[Node, Role]) -> dict[Node, Reason]:
    """The layers that a quantized format spares, and that run in bf16, each with the reason.

    No later layer averages out a head's error, and an adapter is little work that carries all that
    is being learned. A layer that follows no other is no network's head.
    """
    spared, by_rule = {}, collections.defaultdict(set)
    for node, site in sites.items():
        if roles[node] is Role.ADAPTER:
            spared[node] = Reason.ADAPTER
        elif roles[node] is Role.HEAD and Origin.MATMUL in site.origins[0 if site.weight else 1]:
            spared[node] = Reason.HEAD
        if site.is_layer and node.record.rule:
            by_rule[node.record.rule, node.record.ruled_from].add(node)
    # A rule that covers nothing but such layers was written for them.
    asked = {node for nodes in by_rule.values() if nodes <= spared.keys() for node in nodes}
    return {node: reason for node, reason in spared.items() if node not in asked}


def _heads(
    graph: Graph, context: Context, sites: Mapping[Node, Site], origins: flow.Facts[Origin]
) -> Nodes:
    """The layers that lead to no other, but for those of a residual block."""

    def is_network(node: Node) -> bool:
        if node not in sites:
            return node.name == "finished"
        return (sites[node].is_layer or sites[node].is_attention) and not node.record.is_backward

    def step(node: Node, latest: flow.Facts[Nodes]) -> Nodes:
        return frozenset([node]) if is_network(node) else latest.union(_floats(node))

    latest = _forward(graph, step)
    network = [node for node, _ in graph.walk() if is_network(node)]
    read = [atom for node in network for atom in _floats(node)]
    read += (x for x, d in zip(graph.outputs, context.demands, strict=True) if Demand.MATMUL in d)
    last = frozenset(
        node for node in set(network) - latest.union(read) if node in sites and sites[node].is_layer
    )

    def step_back(node: Node, feeds: flow.Facts[Nodes]) -> Nodes:
        return feeds.union(filter(is_inexact, node.outputs)) | last & {node}

    feeds = flow.backward(graph, [_NONE] * len(graph.outputs), _NONE, step_back)
    return last.difference(
        *(
            latest[term] & feeds[skip]
            for term, skip in _sums(graph)
            if Origin.INPUT in origins[skip]
        )
    )


def _adapters(
    graph: Graph, context: Context, layers: Mapping[Node, Site], origins: flow.Facts[Origin]
) -> Iterator[Node]:
    """Those of `layer(x) + x @ a @ b` and `w + a @ b`, where `a` narrows and `b` widens again."""

    def step(node: Node, sources: flow.Facts[Nodes]) -> Nodes:
        joined = sources.union(node.inputs)
        if node.name in kinds.MATMULS:
            return frozenset([node])
        is_bias = any(
            context.is_weight(origin) or not origin & (CONTENTS | Origin.MATMUL)  # Or a constant.
            for origin in origins.of(node.inputs)
        )
        is_passed_on = node.name in _BETWEEN_FACTORS and (node.name != "add" or is_bias)
        # Any other step is a second source, so that what follows it has no single one.
        return joined if is_passed_on or not joined else joined | {node}

    sources = _forward(graph, step)

    def only_source(atom: Atom) -> Site | None:
        found = sources[atom]
        site = layers.get(next(iter(found))) if len(found) == 1 else None
        return site if site and site.widths else None

    for term, other in _sums(graph):
        if not (up := only_source(term)):
            continue
        rank, outputs = up.widths
        is_merged = context.knows_parameters and shape_of(term) == shape_of(other)
        if Origin.MATMUL in origins[other] and (down := only_source(_activation(up))):
            if down.widths[1] == rank < min(down.widths[0], outputs):
                yield from (down.node, up.node)
        elif is_merged and all(map(context.is_weight, (*up.origins, origins[other]))):
            yield up.node


def _activation(layer: Site) -> Atom:
    return layer.node.inputs[0 if layer.weight else 1]


def _forward(graph: Graph, step: Callable[[Node, flow.Facts[Nodes]], Nodes]) -> flow.Facts[Nodes]:
    return flow.forward(graph, [_NONE] * len(graph.inputs), _NONE, step)


def _sums(graph: Graph) -> Iterator[tuple[Atom, ...]]:
    for node, _ in graph.walk():
        if node.name == "add":
            yield from operand_orders(node)


def _floats(node: Node) -> Iterator[Atom]:
    """A token that is chosen from logits and fed back does not make a head an inner layer."""
    return filter(is_inexact, node.inputs)
