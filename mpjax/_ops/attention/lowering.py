"""Which back end runs an attention on each platform."""

import math
from collections.abc import Sequence
from typing import Any

from mpjax._ops import thresholds
from mpjax._ops.attention import cudnn
from mpjax._ops.attention.spec import AttentionSpec


def block_count(avals: Sequence[Any], platform: str | None) -> int:
    blocking = thresholds.BLOCKING.get(platform or "", thresholds.CPU_BLOCKING)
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
