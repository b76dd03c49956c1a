"""The facts about each scalar format, and the names that it goes by."""

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from mpjax._formats.rounding import Encoding


class Row(NamedTuple):
    """One format. `aliases` are its names besides the table's key and the dtype's own."""

    dtype: Any
    onnx_name: str
    c_type: str | None
    aliases: str = ""


_NAMES_OF_FP4 = "f4 float4 e2m1 e2m1fn fp4_e2m1 f4e2m1fn fp4x2 float4_e2m1fn_x2"
ROWS = {
    "f64": Row(np.float64, "DOUBLE", "double", "fp64 double"),
    "f32": Row(np.float32, "FLOAT", "float", "fp32 float single"),
    "tf32": Row(np.float32, "FLOAT", "float", "tfloat32 tensorfloat32"),
    "bf16": Row(ml_dtypes.bfloat16, "BFLOAT16", None),
    "f16": Row(np.float16, "FLOAT16", "_Float16", "fp16 half"),
    "e4m3": Row(ml_dtypes.float8_e4m3fn, "FLOAT8E4M3FN", None, "e4m3fn"),
    "e4m3fnuz": Row(ml_dtypes.float8_e4m3fnuz, "FLOAT8E4M3FNUZ", None),
    "e4m3ieee": Row(ml_dtypes.float8_e4m3, "UNDEFINED", None),
    "e5m2": Row(ml_dtypes.float8_e5m2, "FLOAT8E5M2", None, "bf8"),
    "e5m2fnuz": Row(ml_dtypes.float8_e5m2fnuz, "FLOAT8E5M2FNUZ", None),
    "e8m0": Row(ml_dtypes.float8_e8m0fnu, "FLOAT8E8M0", None, "e8m0fnu"),
    "fp4": Row(ml_dtypes.float4_e2m1fn, "FLOAT4E2M1", None, _NAMES_OF_FP4),
    "i4": Row(ml_dtypes.int4, "INT4", None, "s4 i4x2 int4x2"),
    "i8": Row(np.int8, "INT8", "int8_t", "s8"),
    "i16": Row(np.int16, "INT16", "int16_t", "s16 short"),
    "i32": Row(np.int32, "INT32", "int32_t", "s32 int"),
    "i64": Row(np.int64, "INT64", "int64_t", "s64 long"),
    "u8": Row(np.uint8, "UINT8", "uint8_t"),
    "u16": Row(np.uint16, "UINT16", "uint16_t"),
    "u32": Row(np.uint32, "UINT32", "uint32_t"),
    "u64": Row(np.uint64, "UINT64", "uint64_t"),
    "bool": Row(np.bool_, "BOOL", "bool", "boolean pred i1"),
}


def _encoding(dtype: Any) -> Encoding:
    """A dtype's name ends in what it lacks: "fn" has no infinity, and "fnuz" no -0 either."""
    info, name = ml_dtypes.finfo(dtype), np.dtype(dtype).name
    specials: Any = next((end for end in ("fnuz", "fn") if end in name), "ieee")
    specials, signed = "none" if info.bits == 4 else specials, bool(info.min < 0)
    return Encoding(info.nexp, info.nmant, signed - info.minexp, float(info.max), specials, signed)


ENCODINGS = {key: _encoding(row.dtype) for key, row in ROWS.items() if "float" in str(row.dtype)}
ENCODINGS["tf32"] = ENCODINGS["f32"]._replace(mantissa_bits=10, max=(2 - 2.0**-10) * 2.0**127)


def normalize(name: str) -> str:
    """Drops what differs between spellings of one name: case, space and separators."""
    return name.strip().lower().replace("_", "").replace("-", "")


def spellings(key: str) -> list[str]:
    """Every name of a format, the usual one first."""
    row = ROWS[key]
    names = [key, *row.aliases.split()]
    if np.dtype(row.dtype).name.startswith("float8"):
        layouts = [name for name in names if name.startswith("e")]
        names += [f"{family}_{name}" for family in ("fp8", "f8", "float8") for name in layouts]
    if key != "tf32":  # It borrows f32's dtype.
        names.append(np.dtype(row.dtype).name)
    # "float8_e4m3" is a dtype's name, and that dtype is not the one that people call e4m3.
    others = {np.dtype(other.dtype).name for other in ROWS.values() if other.dtype != row.dtype}
    return [name for name in names if name not in others]


def c_literal(key: str, value: float) -> str | None:
    """A C expression for one of the format's values, or None where C lacks the format."""
    row = ROWS[key]
    if row.c_type is None:
        return None
    if key == "bool":
        return "true" if value else "false"
    if key in ENCODINGS:
        return repr(float(value)) + {"double": "", "float": "f", "_Float16": "f16"}[row.c_type]
    suffix = {"i64": "LL", "u32": "U", "u64": "ULL"}.get(key, "")
    if value <= -(2**31):  # C negates a positive literal, which would not fit the type.
        return f"({value + 1}{suffix} - 1)"
    return f"{value}{suffix}"
