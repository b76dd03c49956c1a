"""The passes. Each takes a graph and returns one that has the same inputs and outputs."""

from mpjax._autocast.context import Context
from mpjax._autocast.memory.amax import with_amaxes
from mpjax._autocast.memory.cache_writes import narrow_caches
from mpjax._autocast.memory.casts import share_casts, unwiden_operands, widen_inside
from mpjax._autocast.memory.checkpoints import with_narrow_checkpoints
from mpjax._autocast.memory.compression import in_codes
from mpjax._autocast.memory.pooling import with_saved_choices
from mpjax._autocast.memory.regions import in_regions
from mpjax._autocast.memory.stream import narrow_stream
from mpjax._autocast.misses import warn_of_attention, warn_of_matmuls
from mpjax._autocast.normalize import normalize
from mpjax._autocast.precision.assignment import assign_precision
from mpjax._autocast.precision.patterns import recognize
from mpjax._autocast.rewrites.attention.fusion import fuse_attention
from mpjax._autocast.rewrites.attention.spellings import respell_attention
from mpjax._autocast.rewrites.dequantization import defer_dequantization
from mpjax._autocast.rewrites.experts import tile_wide_experts
from mpjax._autocast.rewrites.heads import chunk_scoring
from mpjax._jaxpr.graph import Graph


def plan_saved(graph: Graph, context: Context) -> Graph:
    """Plans what the backward pass keeps."""
    graph = unwiden_operands(widen_inside(graph, has_gradients_to_come=context.is_traced))
    if not context.is_traced:
        return graph
    graph = with_saved_choices(with_narrow_checkpoints(graph, context), context)
    return in_codes(with_amaxes(in_regions(graph, context)), context)


PASSES = (
    normalize,
    respell_attention,
    recognize,
    assign_precision,
    warn_of_matmuls,
    narrow_stream,
    narrow_caches,
    fuse_attention,
    warn_of_attention,
    share_casts,
    plan_saved,
    tile_wide_experts,
    defer_dequantization,
    chunk_scoring,
)


def run_passes(graph: Graph, context: Context) -> Graph:
    for rewrite in PASSES:
        graph = rewrite(graph, context)
    return graph
