import enum
import re
import types

import jax
import jax.numpy as jnp
import jmp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mpjax import Precision, PrecisionPolicy, get_policy

SPELLINGS = {
    "f32/f16": ["fp32/fp16", "FP32FP16", "float32/float16", "f32 / f16"],
    "f16/f32": ["mixed_float16", "16-mixed", "f16/f32/f32", "params=full,compute=half,output=full"],
    "bf16/f32": ["bfloat16/float32", "mixed_bfloat16", "bf16-mixed", "c=bf16, o=f32,"],
    "bf16/f32/bf16": ["p=f32,c=bfloat16", "c = bf16", "BF16FP32BF16"],
    "f16/f16": ["16-true"],
    "f16/f16/f16": ["p=f16"],
    "bf16/bf16": ["bf16-true"],
    "f32/f32": ["f32", "fp32", "float32", "32", "32-true", "full", "p=f32", "f32/f32/f32"],
    "f64/f64": ["f64", "float64", "64", "64-true", "p=f64"],
    "tf32/f32": ["tf32", "TF32FP32", "c=tf32"],
    "fp8-row/bf16": ["fp8_row/bf16", "FP8_ROWBF16"],
    "int8/f32/bf16": ["c=int8"],
    "mxfp4/f32": ["MXFP4FP32"],
    "fp8/bf16": ["transformer-engine", "float8_from_bfloat16"],
    "fp8/f16": ["transformer-engine-float16"],
    "fp8/f32": ["float8_from_mixed_bfloat16", "PrecisionPolicy.FP8FP32"],
    "off": ["no", "False"],
}


@pytest.mark.parametrize("canonical", SPELLINGS)
def test_every_spelling_in_any_case_and_spacing(canonical):
    for text in (canonical, *SPELLINGS[canonical]):
        for written in (text, text.upper(), text.lower(), f"\ufeff \t{text}\u00a0\r\n"):
            assert str(get_policy(written)) == canonical


@pytest.mark.parametrize(
    ("value", "canonical"), [(32, "f32/f32"), (np.int64(64), "f64/f64"), (False, "off")]
)
def test_what_yaml_makes_of_a_spelling(value, canonical):
    assert str(get_policy(value)) == canonical


@pytest.mark.parametrize(
    "text",
    [
        "c=f16",
        "p=bf16",
        "o=f16",
        "p=f16,c=bf16",
        "p=f64,c=f32",
        "c=half,o=full",
        "p=f32,c=f64,o=f32",
    ],
)
def test_jmp_strings_and_objects_have_jmps_dtypes(text):
    theirs, ours = jmp.get_policy(text), get_policy(text)
    assert get_policy(theirs) is ours
    for name in ("param_dtype", "compute_dtype", "output_dtype"):
        assert getattr(ours, name) == getattr(theirs, name)


def test_half_is_bf16_on_a_tpu(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    assert str(get_policy("c=half,o=full")) == "bf16/f32"


@pytest.mark.parametrize("dtype", [None, jnp.int8, jnp.float8_e4m3fn, "nonsense"])
def test_a_jmp_object_with_another_dtype_is_refused(dtype):
    policy = types.SimpleNamespace(param_dtype=dtype, compute_dtype="float32", output_dtype="f4")
    with pytest.raises(ValueError, match="its dtypes must be"):
        get_policy(policy)


@pytest.mark.parametrize(
    ("wrong", "nearest"),
    [
        ("bf61/f32", "bf16/f32"),
        ("fb16/fp32", "bf16/f32"),
        ("bfp16/f32", "bf16/f32"),
        ("f32/f15", "f32/f16"),
        ("bflaot16/float32", "bf16/f32"),
        ("16/32", "f16/f32"),
        ("bf16/", "bf16/f32"),
        ("bf16//f32", "bf16/f32"),
        ("bf16-f32", "bf16/f32"),
        ("f32\\f16", "f32/f16"),
        ("f32_f16", "f32/f16"),
        ("f32f16", "f32/f16"),
        ("bf16f32", "bf16/f32"),
        ("'bf16/f32'", "bf16/f32"),
        ("FP32FP61", "f32/f16"),
        ("mixed_bfloat", "mixed_bfloat16"),
        ("bf16_mixed", "bf16-mixed"),
        ("fp16-mixed", "16-mixed"),
        ("flaot32", "f32/f32"),
        ("double", "f64/f64"),
        ("fp8", "fp8/f32"),
        ("fp8row/f32", "fp8-row/f32"),
        ("f32/fp8", "fp8/f32"),
        ("nf4/bf16", "bf16/nf4"),
        ("nf4", "bf16/nf4"),
        ("bf16/int4", "bf16/nf4"),
        ("bf16/fn4", "bf16/nf4"),
        ("f32/tf32", "tf32/f32"),
        ("bf16/f32/fp8", "bf16/f32"),
        ("bfloat16/float8_e4m3fn", "bf16/int8"),
        ("float8_e5m2/float32", "fp8/f32"),
        ("float8_e4m3fn", "fp8/f32"),
        ("bf16/fp4", "bf16/nf4"),
        ("int4/f32", "nvfp4/f32"),
        ("nvpf4/f32", "nvfp4/f32"),
        ("int8_weight_only", "bf16/int8"),
        ("load_in_4bit", "bf16/nf4"),
        ("adamw_8bit", "bf16/f32,state=int8"),
        ("param=f32,c=bf16", "params=f32,c=bf16"),
        ("p=f32,c=bf61", "p=f32,c=bf16"),
        ("nanoo_fp8", "fp8/f32"),
        ("fp8_full", "fp8/f32"),
        ("te_mxfp8", "mxfp8/f32"),
        ("transformer_engine", "transformer-engine"),
        ("float8_from_mixed_float16", "fp8/f32"),
        ("float8_from_float32", "fp8/f32"),
        ("int8_from_mixed_bfloat16", "int8/int8"),
        ("int8_from_mixed_bfloat16", "int8/f32"),
        ("int8_from_bfloat16", "int8/bf16"),
        ("int4/128_from_float32", "bf16/nf4"),
        ("fp8-bf16", "fp8/bf16"),
        ("PrecisionPolicy.FP32FP61", "f32/f16"),
        ("of", "off"),
        ("none", "off"),
        (jnp.bfloat16, "bf16/f32"),
        (Precision.FP16, "f16/f32"),
    ],
)
def test_a_misspelling_raises_with_the_nearest_spelling(wrong, nearest):
    with pytest.raises(ValueError, match=re.escape(repr(wrong)) + ".*" + re.escape(repr(nearest))):
        get_policy(wrong)


@pytest.mark.parametrize(
    "foreign",
    [
        *("bfloat16/float8_e4m3fn", "mxfp6/f32", "fp6/f32", "f32/int16", "int32/f32", "f128/f64"),
        *("mixed_float32", "8-mixed", "bf16/fp4", "bf16/f32/f16/f32", "p=e4m3,c=bf16"),
        *("bf16/uint3", "bf16/int5", "bf16/nf3", "fp7/f32"),
    ],
)
def test_no_policy_of_other_bits_is_suggested(foreign):
    with pytest.raises(ValueError) as refusal:
        get_policy(foreign)
    assert "Did you mean" not in str(refusal.value)


@pytest.mark.parametrize(
    ("bare", "half"), [("bf16", "bf16"), ("bfloat16", "bf16"), ("fp16", "f16"), (16, "f16")]
)
def test_a_bare_16_bit_name_offers_mixed_and_pure(bare, half):
    with pytest.raises(ValueError, match=f"'{half}/f32'.*'{half}/{half}'"):
        get_policy(bare)


@pytest.mark.parametrize("wrong", [None, True, 0, 8, 32.0, "", "/", "=", b"f32", ["f32"], dict])
def test_other_things_raise_with_an_example(wrong):
    with pytest.raises(ValueError, match="is not a precision policy"):
        get_policy(wrong)


@pytest.mark.parametrize("kind", [enum.Enum, enum.IntEnum, enum.StrEnum])
def test_another_enums_member_is_read_by_its_name(kind):
    values = "ab" if kind is enum.StrEnum else (32, 1)
    theirs = kind("PrecisionPolicy", dict(zip(("FP32FP16", "MIXED"), values, strict=True)))
    assert get_policy(theirs.FP32FP16) is PrecisionPolicy.FP32FP16
    with pytest.raises(ValueError, match="is not a precision policy"):
        get_policy(theirs.MIXED)


def test_a_string_member_that_is_a_spelling_is_read_as_one():
    theirs = enum.StrEnum("Choice", {"BF16FP32": "p=f32,c=bf16"})
    assert str(get_policy(theirs.BF16FP32)) == "bf16/f32/bf16"


@pytest.mark.parametrize(
    ("name", "config", "canonical"),
    [
        ("DTypePolicy", {"name": "mixed_float16"}, "f16/f32"),
        ("Policy", {"name": "float32"}, "f32/f32"),
        ("FloatDTypePolicy", {"name": "bfloat16"}, "bf16/bf16"),
        (
            "QuantizedFloat8DTypePolicy",
            {"mode": "float8", "source_name": "mixed_bfloat16", "amax_history_length": 1024},
            "fp8/f32",
        ),
    ],
)
def test_kerass_serialized_policy(name, config, canonical):
    saved = {"module": "keras", "class_name": name, "config": config, "registered_name": None}
    live = types.SimpleNamespace(variable_dtype="float32", get_config=lambda: config)
    assert {str(get_policy(each)) for each in (saved, config, live)} == {canonical}


def test_a_jmp_key_set_twice_raises():
    with pytest.raises(ValueError, match="compute twice"):
        get_policy("c=f16,compute=bf16")


WORDS = ["f32", "bf16", "fp8", "f16", "16", "mixed", "p", "c", "half", "x", *"/=,-_ \\"]


@pytest.mark.thorough
@settings(max_examples=300)
@given(st.lists(st.sampled_from(WORDS), max_size=7).map("".join))
def test_any_text_parses_or_raises_and_a_suggestion_always_parses(text):
    try:
        policy = get_policy(text)
    except ValueError as error:
        assert repr(text) in str(error)
        for suggestion in re.findall(r"Did you mean '(.*)'\?", str(error)):
            get_policy(suggestion)
    else:
        assert get_policy(str(policy)) is policy


def test_from_string_alone_is_lenient_and_warns():
    assert PrecisionPolicy.from_string("F32/F16") is PrecisionPolicy.FP32FP16
    assert PrecisionPolicy.from_string(None) is PrecisionPolicy.FP32FP32
    with pytest.warns(UserWarning, match="'f32/f61'.*'f61' is not a precision.*'f32/f32'") as seen:
        assert PrecisionPolicy.from_string("f32/f61") is PrecisionPolicy.FP32FP32
    assert seen[0].filename == __file__


@pytest.mark.parametrize("wrong", ["f32/f61", "bf16", None])
def test_from_string_strict_raises(wrong):
    with pytest.raises(ValueError, match="is not a precision policy"):
        PrecisionPolicy.from_string(wrong, strict=True)
