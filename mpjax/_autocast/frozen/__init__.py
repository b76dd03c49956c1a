"""The pass that dequantizes each frozen matrix where it is used."""

from mpjax._autocast.frozen.deferral import defer_dequantization
from mpjax._autocast.frozen.matrix import placeholder

__all__ = ["defer_dequantization", "placeholder"]
