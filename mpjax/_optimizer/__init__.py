"""Loss scaling and lossless updates: the layer that knows optax."""

__all__: list[str] = []
