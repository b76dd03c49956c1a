"""The pass that runs each large head, with its loss, a chunk of tokens at a time."""

from mpjax._autocast.heads.chunking import chunk_heads, has_chunks

__all__ = ["chunk_heads", "has_chunks"]
