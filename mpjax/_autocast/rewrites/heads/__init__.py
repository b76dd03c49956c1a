"""Running each large head, with its loss, a chunk of tokens at a time."""

from mpjax._autocast.rewrites.heads.chunking import chunk_heads, has_chunks
from mpjax._autocast.rewrites.heads.tails import checkpoint_tails, chunk_scoring, saves_logits

__all__ = ["checkpoint_tails", "chunk_heads", "chunk_scoring", "has_chunks", "saves_logits"]
