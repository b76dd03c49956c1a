"""The pass that runs each large head, with its loss, a chunk of tokens at a time."""

from mpjax._training.heads.chunking import Outcome, chunk_heads

__all__ = ["Outcome", "chunk_heads"]
