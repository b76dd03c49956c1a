"""The precisions that a policy is made of."""

import enum

import jax.numpy as jnp
import numpy as np

from mpjax._formats.listing import PartlyListed


class Precision(enum.Enum, metaclass=PartlyListed):
    """A precision to compute or store in. Its value is its spelling in a policy string.

    Iterating gives those to compute in, which are all but `NF4`.

    Example:
        >>> Precision.BF16.jax_dtype
        dtype(bfloat16)
        >>> Precision("fp8-row").is_scaled
        True
    """

    FP64 = "f64"
    FP32 = "f32"
    TF32 = "tf32"
    BF16 = "bf16"
    FP16 = "f16"
    FP8 = "fp8"
    FP8_ROW = "fp8-row"
    INT8 = "int8"
    MXFP8 = "mxfp8"
    MXFP4 = "mxfp4"
    NF4 = "nf4"

    # Programs sweep over `Precision` to make a policy of each, and nothing computes in nf4.
    __unlisted__ = ("nf4",)

    @property
    def jax_dtype(self) -> np.dtype:
        """The dtype that holds one value: f32 for tf32, the element type for a quantized format.

        nf4 has two values in each uint8.
        """
        return np.dtype(_DTYPES[self])

    @property
    def is_scaled(self) -> bool:
        """Whether matmuls in it scale their operands, so that only weight matmuls use it."""
        return self.jax_dtype.itemsize == 1 and self is not Precision.NF4

    def __str__(self) -> str:
        return self.value


_DTYPES = {
    Precision.FP64: jnp.float64,
    Precision.FP32: jnp.float32,
    Precision.TF32: jnp.float32,
    Precision.BF16: jnp.bfloat16,
    Precision.FP16: jnp.float16,
    Precision.FP8: jnp.float8_e4m3fn,
    Precision.FP8_ROW: jnp.float8_e4m3fn,
    Precision.INT8: jnp.int8,
    Precision.MXFP8: jnp.float8_e4m3fn,
    Precision.MXFP4: jnp.float4_e2m1fn,
    Precision.NF4: jnp.uint8,
}
