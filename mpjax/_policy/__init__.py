"""Policies, their spellings and their casts: the layer that knows pytrees."""

__all__: list[str] = []
