"""Models under a policy: `wrap`, `autocast`, their rules, and one adapter for each library."""

from mpjax._modules import old_pickles  # noqa: F401
from mpjax._modules.functions import autocast
from mpjax._modules.wrapping import unwrap, wrap

__all__ = ["autocast", "unwrap", "wrap"]
