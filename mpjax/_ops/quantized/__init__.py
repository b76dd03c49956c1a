"""The matmul of the quantized formats, which `_formats/precision.py` defines."""

from mpjax._ops.quantized.dot import count_lost, quantized_dot
from mpjax._ops.quantized.experts import quantized_ragged_dot
from mpjax._ops.quantized.support import (
    is_eligible,
    is_wide_enough,
    warn_if_emulated,
    warn_if_mx_is_unused,
)

__all__ = [
    "count_lost",
    "is_eligible",
    "is_wide_enough",
    "quantized_dot",
    "quantized_ragged_dot",
    "warn_if_emulated",
    "warn_if_mx_is_unused",
]
