"""The pass that fuses attention."""

from mpjax._autocast.fusion.attention import fuse

__all__ = ["fuse"]
