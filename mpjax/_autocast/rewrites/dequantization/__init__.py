"""Frozen matrices: what a model uses each for, and the pass that dequantizes it there."""

from mpjax._autocast.rewrites.dequantization.deferral import defer_dequantization, placeholder
from mpjax._autocast.rewrites.dequantization.uses import Use, find_weight_uses

__all__ = ["Use", "defer_dequantization", "find_weight_uses", "placeholder"]
