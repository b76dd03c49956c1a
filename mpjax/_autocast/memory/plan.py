"""The pass that plans what the backward pass keeps."""

from mpjax._autocast.context import Context
from mpjax._autocast.memory.casts import unwiden_operands, widen_inside
from mpjax._autocast.memory.checkpoints import with_narrow_checkpoints
from mpjax._autocast.memory.compression import in_codes
from mpjax._autocast.memory.peaks import with_peaks
from mpjax._autocast.memory.pooling import with_saved_choices
from mpjax._autocast.memory.regions import in_regions
from mpjax._jaxpr.graph import Graph


def plan_saved(graph: Graph, context: Context) -> Graph:
    graph = unwiden_operands(widen_inside(graph, has_gradients_to_come=context.is_traced))
    if not context.is_traced:
        return graph
    graph = with_saved_choices(with_narrow_checkpoints(graph, context), context)
    return in_codes(with_peaks(in_regions(graph, context)), context)
