"""Attention as one operation, whose back end is chosen when the platform is known."""

from mpjax._ops.attention.lowering import describe_back_end
from mpjax._ops.attention.primitive import attention, attention_p, unfused

__all__ = ["attention", "attention_p", "describe_back_end", "unfused"]
