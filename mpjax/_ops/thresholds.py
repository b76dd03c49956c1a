"""The sizes from which each rewrite pays.

Read one as `thresholds.NAME` where it is used, so that a test can lower it and run the rewrite on
small arrays.
"""

from collections.abc import Mapping
from typing import NamedTuple

# Elements. Less is not worth a barrier, or the time that a recomputed region takes to trace.
RECOMPUTED_ELEMENTS = 1024
INT8_ELEMENTS = 2**12  # Of an activation that `saved=int8` encodes.
TABLE_ELEMENTS = 2**18  # Of an embedding that is rounded before its rows are looked up.
# The inputs, and the outputs, from which an f16 layer gives up range to write its result in f16.
BOUNDED_FEATURES = 257
BOUNDED_CHANNELS = 33  # A convolution with a wide result is slow on a GPU.
OPENED_ELEMENTS = 2**22  # Of an operand or the result of an f16 layer, for `open_f16_layers`.

ATTENTION_LENGTH = 32  # With fewer queries or keys, the scores are no larger than the operands.
CUDNN_BATCH = 65535  # With more examples or heads in one call, its kernels fail to launch.

# Multiplying this many rows by a weight takes about as long as reading it.
TILE_ROWS = 240
CPU_TILE_ROWS = 16
TILE_LAUNCH_BYTES = 2**25  # Moving them takes about as long as starting one round's kernels.
TILE_ROUND_BYTES = 2**29  # The most that a round of several tiles holds.
TILE_SPARE_BYTES = 2**25  # What tiles may take beyond the memory of XLA's own ragged dot.

PICKED_LOGITS = 2**16  # From which the gradient of picking labels is a comparison.
CHUNKED_LOGITS = 2**22
CHUNKED_CLASSES = 1024


class Blocking(NamedTuple):
    """How a platform cuts attention.

    Attributes:
        fewest_scores: Below this many, it stays whole.
        fewest_rows: Of a block.
        most_blocks: More would gain little.
        most_shapes: Of the blocks. Each takes time to compile, and blocks of one share a loop.
    """

    fewest_scores: int
    fewest_rows: int
    most_blocks: int
    most_shapes: int = 16


class Chunk(NamedTuple):
    """The least that a chunk of a head holds on a device. Each chunk reads the whole weight."""

    logits: int
    rows: int


class LayerChunk(NamedTuple):
    """The fewest tokens on a device for which a wide layer runs in chunks.

    Attributes:
        tokens: In each chunk, which reads all the weights.
        for_each_output: In all. Fewer save less than the wide sums of the weights' gradients take.
    """

    tokens: int
    for_each_output: int


LAYER_CHUNK = LayerChunk(2048, 4)

# On a GPU, blocks add traffic, so they are only for scores of a gibibyte or more in f32.
BLOCKING: Mapping[str, Blocking] = {
    **dict.fromkeys(("cuda", "rocm"), Blocking(2**28, 256, 8, 2)),
    "tpu": Blocking(2**24, 256, 8),
}
CPU_BLOCKING = Blocking(2**20, 128, 16)

CHUNKS: Mapping[str, Chunk] = {
    **dict.fromkeys(("cuda", "rocm"), Chunk(2**26, 2048)),
    "tpu": Chunk(2**24, 1024),
}
CPU_CHUNK = Chunk(2**20, 256)
