"""The passes over a whole differentiated step. Each takes a graph and returns one like it."""

import functools

from mpjax._autocast.heads import chunk_heads
from mpjax._jaxpr.graph import Graph
from mpjax._jaxpr.widenings import narrow_inside, widen_inside, widen_outside

STEP_PASSES = (
    # The weights that were widened to be differentiated pass through scans in 16 bits.
    functools.partial(widen_inside, has_gradients_to_come=False),
    widen_outside,
    narrow_inside,
    chunk_heads,
)


def rewrite_step(graph: Graph) -> Graph:
    """A differentiated step as it is compiled."""
    for rewrite in STEP_PASSES:
        graph = rewrite(graph)
    return graph
