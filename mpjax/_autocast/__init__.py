"""Evaluating a function under a policy: the layer that knows jaxprs."""

__all__: list[str] = []
