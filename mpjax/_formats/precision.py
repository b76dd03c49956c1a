"""The precisions that a policy is made of, and one row for each that says all about it."""

import enum
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from mpjax._formats.quantizers import Quantizer, to_closest_mx, to_float, to_int8, to_mx, to_nvfp4


class Precision(enum.Enum):
    """A precision to compute or store in. Its value is its spelling in a policy string.

    `NF4` is for storage only.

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
    NVFP4 = "nvfp4"
    NF4 = "nf4"

    @property
    def jax_dtype(self) -> np.dtype:
        """The dtype that holds one value: f32 for tf32, the element type for a quantized format.

        nf4 has two values in each uint8.
        """
        return np.dtype((ROWS[self].forward or ROWS[self]).dtype)

    dtype = jax_dtype  # By this name, NumPy and JAX take a precision wherever they take a dtype.

    @property
    def is_scaled(self) -> bool:
        """Whether matmuls in it scale their operands, so that only weight matmuls use it."""
        return ROWS[self].forward is not None

    def __str__(self) -> str:
        return self.value


class Hardware(NamedTuple):
    """The devices that have a precision's matmul instructions. None is no device of that kind."""

    cuda: tuple[int, int] | None = None  # The first compute capability.
    amd: str | None = None  # A pattern of architectures.
    tpu: str | None = None  # A pattern of device kinds.
    cpu: str | None = None  # A pattern of flags.


class Row(NamedTuple):
    """A precision's facts.

    Attributes:
        words: What `describe` calls it.
        error: The least and the most that a matmul of normal operands errs by, in `mpjax check`.
        forward: In a quantized format, the quantizer of both operands.
        backward: Those of a cotangent and of the other operand, if they are not `forward`.
        dtype: That of a precision with no quantizer.
    """

    words: str
    hardware: Hardware = Hardware()
    error: tuple[float, float] | None = None
    forward: Quantizer | None = None
    backward: tuple[Quantizer, Quantizer] | None = None
    dtype: Any = None


_ANY = Hardware((0, 0), "gfx", cpu="")
_MATRIX_CORES = r"gfx(908|90a|9[45].|1[12]..)"
_HAS_BF16 = Hardware((8, 0), _MATRIX_CORES, "TPU", "(avx512_|amx_)?bf16")
# A TPU v6e has no e4m3fn, and its other fp8 is no faster.
_HAS_FP8 = Hardware((8, 9), r"gfx(9[45].|12..)", "TPU[78]")
_HAS_MX = Hardware((10, 0), "gfx950")

_E4M3, _E5M2 = Quantizer(to_float, jnp.float8_e4m3fn), Quantizer(to_float, jnp.float8_e5m2)
_MXFP8 = Quantizer(to_mx, jnp.float8_e4m3fn, block=32)

ROWS = {
    Precision.FP64: Row("f64", _ANY, dtype=jnp.float64),
    Precision.FP32: Row("true f32", _ANY, (0.0, 1e-5), dtype=jnp.float32),
    Precision.TF32: Row(
        "tf32 (f32's range, 10 bits of mantissa)",
        Hardware((8, 0), "gfx942"),
        error=(1e-4, 2e-3),  # A GPU's kernel may truncate.
        dtype=jnp.float32,
    ),
    Precision.BF16: Row("bf16", _HAS_BF16, (1e-3, 5e-3), dtype=jnp.bfloat16),
    Precision.FP16: Row("f16", Hardware((5, 3), "gfx"), (1e-4, 7e-4), dtype=jnp.float16),
    Precision.FP8: Row(
        "fp8 with one scale a tensor", _HAS_FP8, (2e-2, 9e-2), _E4M3, backward=(_E5M2, _E4M3)
    ),
    Precision.FP8_ROW: Row(
        "fp8 with one scale a row",
        _HAS_FP8,
        error=(2e-2, 9e-2),
        forward=_E4M3._replace(by_row=True),
        backward=(_E5M2._replace(by_row=True), _E4M3._replace(by_row=True)),
    ),
    Precision.INT8: Row(
        "int8 with one scale a row",
        Hardware((6, 1), _MATRIX_CORES, "TPU( v[56]|8t)", "avx(512)?_vnni|amx_int8|asimddp"),
        error=(5e-3, 2e-2),
        forward=Quantizer(to_int8, jnp.int8, by_row=True, scale_dtype=jnp.float32),
    ),
    Precision.MXFP8: Row(
        "mxfp8, with one power-of-two scale for each 32 values", _HAS_MX, (2e-2, 6e-2), _MXFP8
    ),
    Precision.MXFP4: Row(
        "mxfp4, with one power-of-two scale for each 32 values",
        _HAS_MX,
        error=(2e-2, 0.25),
        forward=Quantizer(to_closest_mx, jnp.float4_e2m1fn, block=32, rotation=32),
        # With fp4 cotangents training diverges, and clipping would bias a gradient.
        backward=(_MXFP8, _MXFP8._replace(dtype=jnp.float4_e2m1fn)),
    ),
    Precision.NVFP4: Row(
        "nvfp4, with one e4m3 scale for each 16 values and one f32 scale a tensor",
        Hardware((10, 0)),
        error=(2e-2, 0.2),
        forward=Quantizer(to_nvfp4, jnp.float4_e2m1fn, block=16, scale_dtype=jnp.float8_e4m3fn),
        backward=(_MXFP8, _MXFP8),  # No instruction multiplies nvfp4 by fp8.
    ),
    Precision.NF4: Row("nf4", dtype=jnp.uint8),
}
