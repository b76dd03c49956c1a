"""The matmul of the quantized formats, which `_formats/precision.py` defines."""
