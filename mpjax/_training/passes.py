"""The passes over a whole differentiated step. Each takes a graph and returns one like it."""

import functools

from mpjax._autocast.memory.casts import widen_inside
from mpjax._autocast.rewrites.heads import chunk_heads
from mpjax._jaxpr.graph import Graph
from mpjax._training.codes import share_codes
from mpjax._training.scheduling import delay_decoding, widen_apart
from mpjax._training.stacks import narrow_inside, stack_codes, unstack_weights, widen_outside

STEP_PASSES = (
    # The weights that were widened to be differentiated pass through scans in 16 bits.
    functools.partial(widen_inside, has_gradients_to_come=False),
    widen_outside,
    narrow_inside,
    unstack_weights,
    delay_decoding,
    widen_apart,
    chunk_heads,
    share_codes,
    stack_codes,
)


def rewrite_step(graph: Graph) -> Graph:
    """A differentiated step as it is compiled."""
    for rewrite in STEP_PASSES:
        graph = rewrite(graph)
    return graph
