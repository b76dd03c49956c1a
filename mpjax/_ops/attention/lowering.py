"""Which back end runs an attention on each platform."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from mpjax._ops.attention import cudnn
from mpjax._ops.attention.spec import AttentionSpec


class _Blocking(NamedTuple):
    """How a platform cuts attention.

    Attributes:
        fewest_scores: Below this many, it stays whole.
        fewest_rows: Of a block.
        most_blocks: Each takes time to compile.
    """

    fewest_scores: int
    fewest_rows: int
    most_blocks: int


# On a GPU, blocks add traffic, so they are only for scores of a gibibyte or more in f32.
_GPU = _Blocking(2**28, 256, 8)
_BLOCKING = {"cuda": _GPU, "rocm": _GPU, "tpu": _Blocking(2**24, 256, 8)}
_CPU = _Blocking(2**20, 128, 16)


def block_count(avals: Sequence[Any], platform: str | None) -> int:
    blocking = _BLOCKING.get(platform or "", _CPU)
    queries, keys = avals[0].shape, avals[1].shape
    scores = math.prod(size for size in (*queries[:-1], keys[-2]) if isinstance(size, int))
    if scores < blocking.fewest_scores:
        return 1
    return max(1, min(queries[-2] // blocking.fewest_rows, blocking.most_blocks))


def takes_cudnn(spec: AttentionSpec, avals: Sequence[Any], platform: str | None) -> bool:
    return platform == "cuda" and cudnn.refusal(spec, avals) is None


def describe_back_end(spec: AttentionSpec, avals: Sequence[Any], platform: str) -> str:
    """In words, for a report."""
    if takes_cudnn(spec, avals, platform):
        return "cuDNN"
    count = block_count(avals, platform)
    blocks = f"{count} blocks in plain JAX" if count > 1 else "1 block in plain JAX"
    return f"{blocks}, as {cudnn.refusal(spec, avals)}" if platform == "cuda" else blocks
