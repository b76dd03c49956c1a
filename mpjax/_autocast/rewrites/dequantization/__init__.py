"""Frozen matrices: what a model uses each for, and the pass that dequantizes it there."""

from mpjax._autocast.rewrites.dequantization.deferral import defer_dequantization, placeholder
from mpjax._autocast.rewrites.dequantization.uses import find_weight_roles

__all__ = ["defer_dequantization", "find_weight_roles", "placeholder"]
