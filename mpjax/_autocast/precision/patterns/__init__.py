"""The second pass: collapses each pattern into one node, by what it computes."""

from mpjax._autocast.context import Context
from mpjax._autocast.precision.patterns.base import Pattern
from mpjax._autocast.precision.patterns.norm import Norm
from mpjax._autocast.precision.patterns.relu import Relu
from mpjax._autocast.precision.patterns.softmax import Softmax
from mpjax._jaxpr.graph import Graph, Node

__all__ = ["Norm", "Pattern", "Relu", "Softmax", "recognize"]

PATTERNS: tuple[type[Pattern], ...] = (Softmax, Relu, Norm)


def recognize(graph: Graph, context: Context) -> Graph:
    """A step of a pattern that is read elsewhere too stays beside it, and XLA merges the two."""
    rewritten = context.rewritten_nodes(graph)

    def collapsed(node: Node, graph: Graph) -> list[Node] | None:
        matches = (pattern.match(graph, node) for pattern in PATTERNS if node in rewritten)
        return next(([match] for match in matches if match is not None), None)

    return graph.splice(collapsed)
