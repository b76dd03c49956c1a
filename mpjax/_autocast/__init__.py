"""Evaluating a function under a policy: the layer that knows jaxprs."""

from mpjax._autocast.transform import autocast

__all__ = ["autocast"]
