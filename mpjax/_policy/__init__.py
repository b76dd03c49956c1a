"""Policies, their spellings and their casts: the layer that knows pytrees."""

from mpjax._policy.policy import PolicyLike as PolicyLike
from mpjax._policy.policy import PrecisionPolicy, get_policy
from mpjax._policy.roles import Field, Fields

__all__ = ["Field", "Fields", "PrecisionPolicy", "get_policy"]
