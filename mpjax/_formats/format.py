"""`Format`, the scalar formats, and `get_format`, which finds one by any of its names."""

import enum
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax.typing import ArrayLike

from mpjax._formats import devices, rounding
from mpjax._formats.precision import Precision
from mpjax._formats.typos import corrected, quoted

_NAMES_OF_FP4 = "f4 float4 e2m1 e2m1fn fp4_e2m1 f4e2m1fn fp4x2 float4_e2m1fn_x2"


class _Facts(NamedTuple):
    dtype: Any
    onnx_name: str
    c_type: str | None
    aliases: str = ""


class Format(enum.Enum):
    """A scalar number format.

    `E4M3IEEE` is NumPy's `float8_e4m3`, which ONNX and PyTorch lack.
    `str(format)` is its short name, which `get_format` reads back.

    Example:
        >>> e4m3 = mpjax.get_format("fp8_e4m3")
        >>> e4m3.bits, e4m3.max, e4m3.eps
        (8, 448.0, 0.125)
        >>> e4m3.round(jnp.array([0.3, 500.0])).tolist()
        [0.3125, 448.0]
    """

    # Each one's value, dtype, name in ONNX, type in C, and names besides its value and its dtype's.
    FP64 = "f64", np.float64, "DOUBLE", "double", "fp64 double"
    FP32 = "f32", np.float32, "FLOAT", "float", "fp32 float single"
    TF32 = "tf32", np.float32, "FLOAT", "float", "tfloat32 tensorfloat32"
    BF16 = "bf16", ml_dtypes.bfloat16, "BFLOAT16", None
    FP16 = "f16", np.float16, "FLOAT16", "_Float16", "fp16 half"
    E4M3 = "e4m3", ml_dtypes.float8_e4m3fn, "FLOAT8E4M3FN", None, "e4m3fn"
    E4M3FNUZ = "e4m3fnuz", ml_dtypes.float8_e4m3fnuz, "FLOAT8E4M3FNUZ", None
    E4M3IEEE = "e4m3ieee", ml_dtypes.float8_e4m3, "UNDEFINED", None
    E5M2 = "e5m2", ml_dtypes.float8_e5m2, "FLOAT8E5M2", None, "bf8"
    E5M2FNUZ = "e5m2fnuz", ml_dtypes.float8_e5m2fnuz, "FLOAT8E5M2FNUZ", None
    E8M0 = "e8m0", ml_dtypes.float8_e8m0fnu, "FLOAT8E8M0", None, "e8m0fnu"
    FP4 = "fp4", ml_dtypes.float4_e2m1fn, "FLOAT4E2M1", None, _NAMES_OF_FP4
    INT4 = "i4", ml_dtypes.int4, "INT4", None, "s4 i4x2 int4x2"
    INT8 = "i8", np.int8, "INT8", "int8_t", "s8"
    INT16 = "i16", np.int16, "INT16", "int16_t", "s16 short"
    INT32 = "i32", np.int32, "INT32", "int32_t", "s32 int"
    INT64 = "i64", np.int64, "INT64", "int64_t", "s64 long"
    UINT8 = "u8", np.uint8, "UINT8", "uint8_t"
    UINT16 = "u16", np.uint16, "UINT16", "uint16_t"
    UINT32 = "u32", np.uint32, "UINT32", "uint32_t"
    UINT64 = "u64", np.uint64, "UINT64", "uint64_t"
    BOOL = "bool", np.bool_, "BOOL", "bool", "boolean pred i1"

    _value_: str
    _facts: _Facts

    def __new__(cls, value: str, *facts: Any) -> "Format":
        member = object.__new__(cls)
        member._value_, member._facts = value, _Facts(*facts)
        return member

    def __str__(self) -> str:
        return self.value

    @property
    def dtype(self) -> np.dtype:
        """The dtype that holds the format's values: float32 for tf32."""
        return np.dtype(self._facts.dtype)

    @property
    def bits(self) -> int:
        """The bits of one value: 19 for tf32, 4 for fp4 and i4, and a byte for bool."""
        if self.is_float:
            return self._encoding.sign_shift + self._encoding.signed
        return 8 if self.is_bool else ml_dtypes.iinfo(self.dtype).bits

    @property
    def exponent_bits(self) -> int | None:
        """The exponent's bits, or None if this is no float."""
        return self._encoding.exponent_bits if self.is_float else None

    @property
    def mantissa_bits(self) -> int | None:
        """The mantissa's stored bits, or None if this is no float."""
        return self._encoding.mantissa_bits if self.is_float else None

    @property
    def is_float(self) -> bool:
        """Whether this is a floating-point format."""
        return self in _ENCODINGS

    @property
    def is_integer(self) -> bool:
        """Whether this is a signed or unsigned integer. bool is not one."""
        return not (self.is_float or self.is_bool)

    @property
    def is_signed(self) -> bool:
        """Whether the format holds negative values."""
        return self.min < 0

    @property
    def is_bool(self) -> bool:
        """Whether this is bool."""
        return self is Format.BOOL

    @property
    def max(self) -> float:
        """The largest finite value, as a Python number."""
        if self.is_float:
            return self._encoding.max
        return 1 if self.is_bool else int(ml_dtypes.iinfo(self.dtype).max)

    @property
    def min(self) -> float:
        """The lowest finite value, as a Python number."""
        if self.is_float:
            return -self.max if self._encoding.signed else self.smallest_normal
        return 0 if self.is_bool else int(ml_dtypes.iinfo(self.dtype).min)

    @property
    def eps(self) -> float:
        """The gap between 1 and the next value, which is 1 if this is no float."""
        return 2.0**-self._encoding.mantissa_bits if self.is_float else 1

    @property
    def smallest_normal(self) -> float:
        """The smallest positive value that has the format's full precision."""
        return self._encoding.smallest_normal if self.is_float else 1

    @property
    def smallest_subnormal(self) -> float:
        """The smallest positive value."""
        return self._encoding.smallest_subnormal if self.is_float else 1

    @property
    def onnx_name(self) -> str:
        """The name in ONNX's `TensorProto.DataType`: FLOAT for tf32, UNDEFINED for e4m3ieee."""
        return self._facts.onnx_name

    @property
    def c_type(self) -> str | None:
        """The C type that holds the format, or None if C has none."""
        return self._facts.c_type

    @property
    def c_zero(self) -> str | None:
        """Zero as a literal of `c_type`."""
        return self._c_literal(0)

    @property
    def c_min(self) -> str | None:
        """`min` as a literal of `c_type`."""
        return self._c_literal(self.min)

    @property
    def c_max(self) -> str | None:
        """`max` as a literal of `c_type`."""
        return self._c_literal(self.max)

    @classmethod
    def from_onnx_name(cls, name: str) -> "Format":
        """The format of an ONNX type, written "FLOAT16" or "tensor(float16)"."""
        bare = str(name).strip().upper().removeprefix("TENSOR(").removesuffix(")")
        if bare not in _BY_ONNX_NAME:
            raise _unknown("ONNX type", name, bare, _BY_ONNX_NAME)
        return _BY_ONNX_NAME[bare]

    @classmethod
    def from_torch_dtype(cls, dtype: Any) -> "Format":
        """The format of a `torch.dtype`, or of its name such as "torch.float16"."""
        bare = str(dtype).strip().removeprefix("torch.")
        if found := _BY_NAME.get(_normalized(bare)):
            return found
        raise _unknown("torch dtype", dtype, bare, (candidate.dtype.name for candidate in cls))

    def round(self, x: ArrayLike, *, saturate: bool = False) -> jax.Array:
        """Rounds to the nearest value of this float format, with ties to even.

        Unlike a cast down and up again, this survives every compiler. Subnormals are kept, and
        NaN stays NaN. An infinity stays one, or becomes NaN if the format has none. e8m0's ties go
        up, and it has no zero and no sign: zero gives its smallest value, and a negative number
        NaN. The derivative is 1.

        Args:
            x: Real values.
            saturate: Whether a finite value beyond the range gives the largest value instead of
                infinity. In a format with no infinity it always does. Unlike ONNX's `saturate`,
                it never makes an infinity finite.

        Returns:
            The rounded values as float32, or as float64 if `x` is.
        """
        return rounding.round_to(_widen(x), self._encoding, saturate)

    def to_bits(self, x: ArrayLike, *, saturate: bool = False) -> jax.Array:
        """Rounds as `round` does, and gives the values' bit patterns.

        The patterns fill the low `bits` bits of the smallest unsigned dtype that has room. fp4
        has none for NaN, which gives 0xFF.
        """
        rounded = self.round(x, saturate=saturate)
        if self is Format.FP64:
            rounded = rounded.astype(self._carrier_dtype())
        return rounding.encode(rounded, self._encoding)

    def from_bits(self, bits: ArrayLike) -> jax.Array:
        """The values of integer bit patterns, as float32 (float64 for f64).

        A pattern with more bits than the format has gives NaN.
        """
        encoding, dtype = self._encoding, self._carrier_dtype()
        if not isinstance(bits, jax.Array) and np.asarray(bits).dtype == np.int64:
            bits = np.asarray(bits).astype(f"uint{8 * dtype.itemsize}")  # Not JAX's int32.
        codes = jnp.asarray(bits)
        if not jnp.issubdtype(codes.dtype, jnp.integer):
            raise TypeError(f"from_bits takes integers, as to_bits returns, not {codes.dtype}.")
        if codes.dtype.itemsize == encoding.code_dtype.itemsize:
            codes = codes.astype(encoding.code_dtype)  # The top bit is the format's sign.
        return rounding.decode(codes, encoding, dtype)

    @property
    def _encoding(self) -> rounding.Encoding:
        if not self.is_float:
            raise TypeError(
                f"{self} is not a float format, so it has no round, to_bits or from_bits. "
                "Use jnp.round, jnp.clip and astype."
            )
        return _ENCODINGS[self]

    def _c_literal(self, value: float) -> str | None:
        if self.c_type is None:
            return None
        if self.is_bool:
            return "true" if value else "false"
        if self.is_float:
            return repr(float(value)) + {"double": "", "float": "f", "_Float16": "f16"}[self.c_type]
        suffix = {"i64": "LL", "u32": "U", "u64": "ULL"}.get(self.value, "")
        if value <= -(2**31):  # C negates a positive literal, which would not fit the type.
            return f"({value + 1}{suffix} - 1)"
        return f"{value}{suffix}"

    def _carrier_dtype(self) -> np.dtype:
        if self is not Format.FP64:
            return np.dtype(np.float32)
        if jax.dtypes.canonicalize_dtype(np.float64) != np.float64:
            raise ValueError(
                "f64's bit patterns need 64-bit types: call "
                'jax.config.update("jax_enable_x64", True) at the start of the program.'
            )
        return self.dtype


def _normalized(name: str) -> str:
    """Drops what differs between spellings of one name: case, space and separators."""
    return name.strip().lower().replace("_", "").replace("-", "")


def spellings(format: Format) -> list[str]:
    """Every name of a format, the usual one first."""
    names = [format.value, *format._facts.aliases.split()]
    if format.dtype.name.startswith("float8"):
        layouts = [name for name in names if name.startswith("e")]
        names += [f"{family}_{name}" for family in ("fp8", "f8", "float8") for name in layouts]
    if format is not Format.TF32:  # It borrows f32's dtype.
        names.append(format.dtype.name)
    # "float8_e4m3" is a dtype's name, and that dtype is not the one that people call e4m3.
    others = {other.dtype.name for other in Format if other.dtype != format.dtype}
    return [name for name in names if name not in others]


_ENCODINGS = {f: rounding.encoding_of(f.dtype) for f in Format if "float" in f.dtype.name}
_ENCODINGS[Format.TF32] = _ENCODINGS[Format.FP32]._replace(mantissa_bits=10, max=2.0**128 - 2**117)
_BY_NAME = {_normalized(name): f for f in Format for name in spellings(f)}
_BY_DTYPE = {f.dtype: f for f in Format if f is not Format.TF32}
_BY_ONNX_NAME = {f.onnx_name: f for f in _BY_DTYPE.values() if f is not Format.E4M3IEEE}


def get_format(name_or_dtype: Any, device: Any = None) -> Format:
    """Finds a format by its dtype or any usual name.

    Example:
        >>> mpjax.get_format("fp16") is mpjax.get_format(jnp.float16) is mpjax.Format.FP16
        True

    Args:
        name_or_dtype: A `Format`, a dtype, or a name such as "fp16", "float16", "fp8_e8m0" or
            the packed "fp4x2". Letter case does not matter.
        device: The device whose own format plain "fp8" means: e4m3fnuz on AMD's gfx942 (MI300),
            and e4m3 elsewhere. The default is JAX's default device.

    Raises:
        ValueError: No format has that name or dtype.
        TypeError: The argument is neither a name nor a dtype.
    """
    if isinstance(name_or_dtype, Format):
        return name_or_dtype
    if isinstance(name_or_dtype, Precision):
        return Format.TF32 if name_or_dtype is Precision.TF32 else _BY_DTYPE[name_or_dtype.dtype]
    if isinstance(name_or_dtype, str):
        name = _normalized(name_or_dtype)
        if name in ("fp8", "f8", "float8"):
            return Format.E4M3FNUZ if devices.uses_fnuz(device) else Format.E4M3
        if name in _BY_NAME:
            return _BY_NAME[name]
        known = (spelling for f in Format for spelling in spellings(f))
        raise _unknown("format", name_or_dtype, name_or_dtype.strip().lower(), known)
    if not isinstance(name_or_dtype, np.dtype | type):
        raise TypeError(
            'get_format takes a name such as "bf16" or a dtype such as x.dtype, '
            f"not a {type(name_or_dtype).__name__}."
        )
    dtype = np.dtype(name_or_dtype)
    if dtype not in _BY_DTYPE:
        raise _unknown("dtype", dtype.name, dtype.name, ())
    return _BY_DTYPE[dtype]


def _unknown(what: str, given: Any, cleaned: str, known: Iterable[str]) -> ValueError:
    nearest = corrected(cleaned, list(known))
    hint = f" Did you mean {nearest!r}?" if nearest else ""
    formats = ", ".join(map(str, Format))
    return ValueError(f"Unknown {what} {quoted(given)}.{hint} The formats are {formats}.")


def _widen(x: ArrayLike) -> jax.Array:
    array = jnp.asarray(x)
    if jnp.iscomplexobj(array):
        raise TypeError("A format holds real values: round x.real and x.imag apart.")
    return array.astype(np.float64 if array.dtype == np.float64 else np.float32)
