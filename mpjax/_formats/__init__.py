"""Number formats and rounding: the layer that knows dtypes and devices."""

__all__: list[str] = []
