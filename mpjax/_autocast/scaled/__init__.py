"""The matmul of the scaled kinds: fp8, fp8-row, int8, mxfp8 and mxfp4."""

from mpjax._autocast.scaled.dot import scaled_dot
from mpjax._autocast.scaled.support import is_eligible, warn_if_emulated

__all__ = ["is_eligible", "scaled_dot", "warn_if_emulated"]
