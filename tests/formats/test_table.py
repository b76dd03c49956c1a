import contextlib
import pickle
import shutil
import subprocess
import sys

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from mpjax import Format, Precision, get_format, get_policy
from mpjax._formats.format import spellings

OWN_DTYPE = [f for f in Format if f is not Format.TF32]


@pytest.mark.parametrize("fmt", [f for f in OWN_DTYPE if f.is_float])
def test_floats_agree_with_finfo(fmt):
    info = ml_dtypes.finfo(fmt.dtype)
    for name in ("bits", "max", "min", "eps", "smallest_normal", "smallest_subnormal"):
        assert getattr(fmt, name) == float(getattr(info, name)), name
    assert (fmt.exponent_bits, fmt.mantissa_bits) == (info.nexp, info.nmant)


def test_iteration_gives_every_member():
    assert Format.E4M3IEEE in list(Format) and Precision.NF4 in list(Precision)


def test_tf32_is_19_bits_held_as_f32():
    tf32 = get_format("tf32")
    assert (tf32.bits, tf32.dtype, tf32.eps) == (19, np.float32, 2**-10)
    assert tf32.smallest_normal == Format.FP32.smallest_normal


@pytest.mark.parametrize(
    ("name", "facts"),
    [
        ("i4", (4, -8, 7, False, True, True, False)),
        ("i64", (64, -(2**63), 2**63 - 1, False, True, True, False)),
        ("u64", (64, 0, 2**64 - 1, False, True, False, False)),
        ("bool", (8, 0, 1, False, False, False, True)),
        ("e8m0", (8, 2.0**-127, 2.0**127, True, False, False, False)),
        ("fp4", (4, -6, 6, True, False, True, False)),
    ],
)
def test_range_and_kind(name, facts):
    f = get_format(name)
    assert (f.bits, f.min, f.max, f.is_float, f.is_integer, f.is_signed, f.is_bool) == facts


@pytest.mark.parametrize("fmt", OWN_DTYPE)
def test_each_way_of_naming_a_format_finds_it(fmt):
    for name in (fmt, fmt.dtype, fmt.dtype.type, *spellings(fmt)):
        assert get_format(name) is fmt
    assert fmt is Format.E4M3IEEE or Format.from_onnx_name(fmt.onnx_name) is fmt
    assert Format.from_torch_dtype(f"torch.{fmt.dtype.name}") is fmt
    assert pickle.loads(pickle.dumps(fmt)) is fmt


def test_usual_names():
    names = {
        " FP16 ": "f16",
        "half": "f16",
        jnp.bfloat16: "bf16",
        "fp8": "e4m3",
        "fp8_e4m3": "e4m3",
        "F8_E4M3": "e4m3",  # safetensors' name.
        "F8E5M2FNUZ": "e5m2fnuz",
        "fp8_e8m0": "e8m0",
        "fp4x2": "fp4",
        "i4x2": "i4",
    }
    assert {name: str(get_format(name)) for name in names} == names


def test_a_dtypes_name_never_gives_another_dtype():
    fmt = get_format("float8_e4m3")
    assert fmt is get_format(ml_dtypes.float8_e4m3) is get_format(str(fmt))
    assert fmt.max == float(ml_dtypes.finfo(ml_dtypes.float8_e4m3).max) == 240
    for name in (name for name in dir(ml_dtypes) if name.startswith(("float", "int", "uint"))):
        with contextlib.suppress(ValueError):
            assert get_format(name).dtype == getattr(ml_dtypes, name)


def test_onnx_and_torch_names_need_neither_library():
    class TorchDtype:
        def __str__(self):
            return "torch.float4_e2m1fn_x2"

    assert Format.from_torch_dtype(TorchDtype()) is Format.FP4
    assert Format.from_torch_dtype("torch.long") is Format.INT64
    assert Format.from_onnx_name("tensor(float)") is Format.FP32
    assert not {"torch", "onnx"} & set(sys.modules)


@pytest.mark.parametrize(
    ("find", "name", "error", "message"),
    [
        (get_format, "float8_e3m4", ValueError, "e3m4'. The formats"),
        (get_format, "bflaot16", ValueError, "Did you mean 'bfloat16'"),
        (get_format, np.complex64, ValueError, "The formats are f64, f32"),
        (get_format, ml_dtypes.float8_e3m4, ValueError, "Unknown dtype"),
        (get_format, None, TypeError, "takes a name"),
        (get_format, np.ones(2), TypeError, "x.dtype"),
        (Format.from_onnx_name, "FLOAT17", ValueError, "Did you mean 'FLOAT16'"),
        (Format.from_onnx_name, "UNDEFINED", ValueError, "Unknown ONNX type"),
        (Format.from_torch_dtype, "torch.complex64", ValueError, "Unknown torch dtype"),
    ],
)
def test_unknown_names_are_explained(find, name, error, message):
    with pytest.raises(error, match=message):
        find(name)


def test_formats_that_c_lacks_have_no_literals():
    assert {(f.c_type, f.c_zero, f.c_min, f.c_max) for f in (Format.BF16, Format.INT4)} == {
        (None,) * 4
    }


def test_c_literals_compile_to_the_right_values(tmp_path):
    def compiles(source):
        command = ["cc", "-Wall", "-Werror", "-x", "c", "-", "-o", tmp_path / "literals"]
        return subprocess.run(command, input=source, text=True).returncode == 0

    if not (shutil.which("cc") and compiles("int main(void) { return (_Float16)0; }")):
        pytest.skip("needs a C compiler that has _Float16")
    formats = [f for f in Format if f.c_type]
    body = "".join(
        f"{{ {f.c_type} v[] = {{{f.c_zero}, {f.c_min}, {f.c_max}}};"
        " fwrite(v, 1, sizeof v, stdout); }"
        for f in formats
    )
    headers = "".join(f"#include <std{name}.h>\n" for name in ("bool", "int", "io"))
    assert compiles(f"{headers}int main(void) {{ {body} }}")
    expected = b"".join(np.array([0, f.min, f.max], f.dtype).tobytes() for f in formats)
    assert subprocess.check_output(tmp_path / "literals") == expected


def test_a_precision_serves_as_a_dtype():
    policy = get_policy("bf16/f16")
    assert jnp.zeros(2, policy.store_precision).dtype == np.float16
    assert get_format(policy.store_precision) is Format.FP16
    assert np.ones(2).astype(policy.compute_precision).dtype == jnp.bfloat16
