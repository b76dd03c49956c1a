"""Choosing which matmuls go narrow, and which values are rounded on the way to them."""
