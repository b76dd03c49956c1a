"""The matmul of the quantized formats: fp8, fp8-row, int8, mxfp8 and mxfp4."""

from mpjax._ops.quantized.dot import quantized_dot, quantized_values
from mpjax._ops.quantized.support import is_eligible, warn_if_emulated

__all__ = ["is_eligible", "quantized_dot", "quantized_values", "warn_if_emulated"]
