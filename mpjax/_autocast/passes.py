"""The passes. Each takes a graph and returns one that has the same inputs and outputs."""

from mpjax._autocast.context import Context
from mpjax._autocast.memory.cache_writes import narrow_caches
from mpjax._autocast.memory.casts import share_casts
from mpjax._autocast.memory.planner import plan_memory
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
    plan_memory,
    tile_wide_experts,
    defer_dequantization,
    chunk_scoring,
)


def run_passes(graph: Graph, context: Context) -> Graph:
    for rewrite in PASSES:
        graph = rewrite(graph, context)
    return graph
