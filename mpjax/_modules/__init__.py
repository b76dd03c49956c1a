"""Flax modules under a policy: `wrap`, and its per-module rules."""

from mpjax._modules.wrapping import wrap

__all__ = ["wrap"]
