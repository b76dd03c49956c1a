"""The narrow matmul: a dot, convolution or ragged dot of JAX's, tagged with a precision."""

from mpjax._ops.matmul.primitive import Matmul, matmul_p
from mpjax._ops.matmul.spec import HIGHEST, MatmulSpec, flops, spec_of

__all__ = ["HIGHEST", "Matmul", "MatmulSpec", "flops", "matmul_p", "spec_of"]
