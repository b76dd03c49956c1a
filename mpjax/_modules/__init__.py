"""Wrapping models: the layer that knows Flax."""

__all__: list[str] = []
