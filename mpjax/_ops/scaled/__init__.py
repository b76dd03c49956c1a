"""f16 with f32's range: values are held as f16 codes under power-of-two scales.

A value of type f16 has a cotangent of type f16, with no scale. So a program keeps its values wide,
and codes exist only inside a lowering (`product.py`) or in what is saved (`Copy` in `copies.py`).
"""

from mpjax._ops.scaled.codes import amax, encode, scale_for
from mpjax._ops.scaled.product import RESULT, encode_weight, scaled_product
from mpjax._ops.scaled.sides import sides_of

__all__ = ["RESULT", "amax", "encode", "encode_weight", "scale_for", "scaled_product", "sides_of"]
