"""The planner: gives each value that the backward pass reads a fate.

It is kept, kept as a narrow copy, kept in int8, or recomputed. A minimum cut chooses, as in He and
Yu, "Transcending Runtime-Memory Tradeoffs in Checkpointing by being Fusion Aware" (MLSys 2023).
Cheap steps are recomputed in regions, and matmuls only in checkpoints: the author's, or a budget's.
The forward pass reads nothing that is saved, so no plan changes a result.
"""

from mpjax._autocast.context import Context
from mpjax._autocast.memory.amax import with_amaxes
from mpjax._autocast.memory.casts import round_bias_gradients, unwiden_operands, widen_inside
from mpjax._autocast.memory.planner.budget import within_budget
from mpjax._autocast.memory.planner.checkpoints import with_copies
from mpjax._autocast.memory.planner.regions import in_regions
from mpjax._autocast.memory.planner.segments import in_segments
from mpjax._autocast.memory.planner.survey import saving_at
from mpjax._autocast.memory.pooling import with_saved_choices
from mpjax._jaxpr.graph import Graph

__all__ = ["plan_memory"]


def plan_memory(graph: Graph, context: Context) -> Graph:
    """Plans what the backward pass keeps."""
    is_planned = context.is_traced and context.is_planned
    if is_planned:
        graph = in_segments(graph, context)
    graph = unwiden_operands(widen_inside(graph, has_gradients_to_come=context.is_traced))
    if not (is_planned and any(saving_at(node, context) for node, _ in graph.walk())):
        return graph
    graph = with_amaxes(round_bias_gradients(with_saved_choices(graph, context)))
    return in_regions(within_budget(with_copies(graph, context), context), context)
