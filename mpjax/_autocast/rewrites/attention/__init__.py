"""The fusions: passes that each replace a whole computation by one operation."""

from mpjax._autocast.rewrites.attention.fusion import fuse_attention

FUSIONS = (fuse_attention,)
