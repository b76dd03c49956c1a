"""A head with its loss and their gradients as one operation, a chunk of tokens at a time."""

from mpjax._ops.chunked.loop import Loop, Total
from mpjax._ops.chunked.primitive import Chunked, chunk_count, chunked_p
from mpjax._ops.chunked.rows import Rows, View
from mpjax._ops.chunked.statistics import RowStatistics, ShiftedSum

__all__ = [
    "Chunked",
    "Loop",
    "RowStatistics",
    "Rows",
    "ShiftedSum",
    "Total",
    "View",
    "chunk_count",
    "chunked_p",
]
