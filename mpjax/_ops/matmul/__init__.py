"""The narrow matmul: a dot, convolution or ragged dot of JAX's, tagged with a precision."""

from mpjax._ops.matmul.lowering import PLATFORMS
from mpjax._ops.matmul.primitive import Matmul, checkable, dot, matmul_p, product_and_scale
from mpjax._ops.matmul.spec import HIGHEST, MatmulSpec, flops, spec_of

__all__ = [
    "HIGHEST",
    "PLATFORMS",
    "Matmul",
    "MatmulSpec",
    "checkable",
    "dot",
    "flops",
    "matmul_p",
    "product_and_scale",
    "spec_of",
]
