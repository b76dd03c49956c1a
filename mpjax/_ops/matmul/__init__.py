"""The narrow matmul: a dot, convolution or ragged dot of JAX's, tagged with a precision."""

from mpjax._ops.matmul.f16 import encode_weight
from mpjax._ops.matmul.primitive import Matmul, checkable, dot, matmul_p, product_and_scale
from mpjax._ops.matmul.spec import (
    HIGHEST,
    RESULT,
    MatmulSpec,
    Splitting,
    f16_layer,
    flops,
    scalable_layer,
    spec_of,
)

__all__ = [
    "HIGHEST",
    "RESULT",
    "Matmul",
    "MatmulSpec",
    "Splitting",
    "checkable",
    "dot",
    "encode_weight",
    "f16_layer",
    "flops",
    "matmul_p",
    "product_and_scale",
    "scalable_layer",
    "spec_of",
]
