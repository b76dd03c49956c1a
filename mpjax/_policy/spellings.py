"""Reading a policy from any of its spellings, and saying what is wrong with other text."""

import contextlib
import difflib
import enum
import numbers
import re
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from mpjax._formats.precision import Precision
from mpjax._formats.typos import corrected, quoted
from mpjax._policy.options import CHOICES, LEAN, OF_AN_OPTIMIZER, read_options
from mpjax._policy.parts import ALL_PARTS, OFF, STORABLE, Parts, make_parts

MAX_LENGTH = 500
_MAX_REASON = 1000

_PRECISIONS = {
    **{precision.value: precision for precision in Precision},
    **{precision.name.lower(): precision for precision in Precision},
    **{precision.jax_dtype.name: precision for precision in STORABLE},
}
_FOREIGN = {
    "mixed_float16": "f16/f32",
    "mixed_bfloat16": "bf16/f32",
    "16-mixed": "f16/f32",
    "bf16-mixed": "bf16/f32",
    "16-true": "f16/f16",
    "bf16-true": "bf16/bf16",
    "tf32": "tf32/f32",
    # Of quantized policies, only those whose matmuls and parameters both have formats of ours.
    "transformer-engine": "fp8/bf16",
    "transformer-engine-float16": "fp8/f16",
    "float8_from_mixed_bfloat16": "fp8/f32",
    "float8_from_bfloat16": "fp8/bf16",
    **dict.fromkeys(("f32", "fp32", "float32", "32", "32-true", "full"), "f32/f32"),
    **dict.fromkeys(("f64", "fp64", "float64", "64", "64-true"), "f64/f64"),
}
_KERAS_PURE = {"float16": "f16/f16", "bfloat16": "bf16/bf16"}
_QUANTIZED = {
    "mxfp8": "mxfp8",
    "mxfp4": "mxfp4",
    "nvfp4": "nvfp4",
    "(fp|float)8.?row": "fp8-row",
    "fp8|float8|transformer.?engine": "fp8",
    "int8": "int8",
}
_NAMED = {"no": OFF, "false": OFF, **{parts.name.lower(): parts for parts in ALL_PARTS}}
_AMBIGUOUS = {
    **dict.fromkeys(("16", "f16", "fp16", "float16", "half"), "f16"),
    **dict.fromkeys(("bf16", "bfloat16"), "bf16"),
}
_JMP_KEYS = {key: name for name in ("params", "compute", "output") for key in (name, name[0])}
_JMP_ATTRIBUTES = ("compute_dtype", "param_dtype", "output_dtype")
# Names from other tools whose nearest spelling by letters would be the wrong format.
_MEANT = {
    **{"16": "f16", "half": "f16", "32": "f32", "full": "f32", "single": "f32", "float": "f32"},
    **{"64": "f64", "double": "f64", "i8": "int8", "8bit": "int8", "tensorfloat32": "tf32"},
    **dict.fromkeys(("b16", "bfp16", "bfloat"), "bf16"),
    **dict.fromkeys(("int4", "i4", "4bit"), "nf4"),
    **dict.fromkeys(("fp4", "float4", "e2m1", "float4_e2m1fn"), "mxfp4"),
}
_ANY_FP8 = re.compile(r"(fp?|float)8|((fp?|float)8_?)?(e4m3|e5m2)\w*")
_AN_OPTION = rf"{LEAN}\b|(?!(?:{'|'.join(_JMP_KEYS)})\b)\w++\s*+="
_EXAMPLES = "Write compute/storage, such as 'bf16/f32', or 'off'."


def clean(text: str) -> str:
    """Drops the space and the byte-order mark that editors leave around a value."""
    return text.replace("\ufeff", "").strip()


def storage_named(text: str) -> Precision | None:
    """The storage precision that `text` names by itself, if any."""
    precision = _PRECISIONS.get(clean(text).lower())
    return precision if precision in STORABLE else None


def parse(spec: Any) -> Parts:
    """Reads a string, what a config file makes of one, or another tool's object."""
    try:
        if isinstance(spec, enum.Enum) and (parts := _parse_member(spec)):
            return parts
        if isinstance(spec, str):
            return _parse_with_options(_normalized(spec))
        return _parse_object(spec)
    except ValueError as reason:
        message = f"{quoted(spec)} is not a precision policy: {str(reason)[:_MAX_REASON]}"
        raise ValueError(message) from None


def _normalized(text: str) -> str:
    if len(text := clean(text)) > MAX_LENGTH:
        raise ValueError(f"it has {len(text):,} characters, and the limit is {MAX_LENGTH}.")
    return text.lower()


def is_option(item: str) -> bool:
    """Whether an item between commas sets an option, and so belongs to the policy before it."""
    name, has_value, _ = (word.strip() for word in item.lower().partition("="))
    return name in CHOICES if has_value else name == LEAN


def with_commas(text: str, others: str = ",") -> str:
    """Puts a comma before each option that follows space, or one of the characters `others`."""
    return re.sub(rf"(?i)(?<=\w)(?:\s*+[{others}]|\s)\s*+(?={_AN_OPTION})", ",", text)


def _parse_with_options(text: str) -> Parts:
    text = with_commas(text, ";")
    items = [item.strip() for item in text.removesuffix(",").split(",")]
    plain = [item for item in items if "=" not in item and item not in (*CHOICES, LEAN)]
    has_one_policy = len(plain) == 1 or [item for item in plain if "/" in item] == items[:1]
    if has_one_policy and not any(map(_is_jmp_item, items)):
        rest, options = plain[:1], list(items)
        options.remove(plain[0])
    else:  # A misspelt key in jmp's spelling may be either kind.
        rest = [item for item in items if not _is_near_option(item)]
        options = [item for item in items if _is_near_option(item)]
    if not options:
        return _parse_text(text)
    if not rest:
        raise ValueError(f"it has only options. Put a policy first, as in 'bf16/f32,{text}'.")
    return _parse_text(",".join(rest))._replace(options=read_options(options))


def _is_jmp_item(item: str) -> bool:
    return item.partition("=")[0].strip() in _JMP_KEYS


def _is_near_option(item: str) -> bool:
    return item == LEAN or (
        "=" in item and _nearest(item.partition("=")[0].strip(), [*CHOICES, *_JMP_KEYS]) in CHOICES
    )


def _parse_member(member: enum.Enum) -> Parts | None:
    """By its name, unless it is a string that is a spelling itself."""
    if isinstance(member, str):
        with contextlib.suppress(ValueError):
            return _parse_with_options(_normalized(member))
    return _NAMED.get(str(member.name).lower())


def _parse_object(spec: Any) -> Parts:
    if (keras := _keras_name(spec)) is not None:
        return _parse_text(_normalized(keras))
    if isinstance(spec, (numbers.Integral, np.bool_)):
        return _parse_text(_normalized(str(spec)))
    if all(hasattr(spec, attribute) for attribute in _JMP_ATTRIBUTES):
        return make_parts(*(_from_dtype(getattr(spec, name)) for name in _JMP_ATTRIBUTES))
    if isinstance(spec, (type, np.dtype)):
        name = _dtype_name(spec)
    else:  # YAML's aliases can make a list that would never finish printing.
        name = "" if isinstance(spec, (list, tuple, dict)) else str(spec)
    if name in _PRECISIONS:
        part = _PRECISIONS[name]
        example = "bf16/nf4" if part is Precision.NF4 else f"{part}/f32"
        raise ValueError(f"it is one precision. Write compute/storage, such as '{example}'.")
    if isinstance(spec, enum.Enum):
        raise ValueError("an Enum's member must be named as a constant is, such as BF16FP32.")
    raise ValueError(f"expected a string, a PrecisionPolicy or a jmp policy. {_EXAMPLES}")


def _dtype_name(dtype: Any) -> str:
    try:
        return "None" if dtype is None else np.dtype(dtype).name  # NumPy reads None as f64.
    except TypeError:
        return repr(dtype)


def _from_dtype(dtype: Any) -> Precision:
    name = _dtype_name(dtype)
    if (precision := storage_named(name)) is None:
        raise ValueError(f"its dtypes must be float64, float32, bfloat16 or float16, not {name}.")
    return precision


def output_named(dtype: Any) -> Precision:
    """The precision of results that a dtype, or a name for one, stands for."""
    precision = storage_named(dtype if isinstance(dtype, str) else _dtype_name(dtype))
    if precision is None:
        raise ValueError(f"Results are float64, float32, bfloat16 or float16, not {dtype!r}.")
    return precision


def _parse_text(text: str) -> Parts:
    text = text.removeprefix("precisionpolicy.")
    if text in _NAMED:
        return _NAMED[text]
    if "=" in text:
        return _parse_jmp(text)
    text = _FOREIGN.get(text, text)
    if "_from_" in text and (advice := _advice_on_quantized(text)):  # It may have a slash.
        raise ValueError(advice)
    if "/" in text:
        return _parse_slashes(text)
    if text in _AMBIGUOUS:
        half = _AMBIGUOUS[text]
        raise ValueError(
            f"it means mixed precision in some tools and pure in others. Write '{half}/f32' "
            f"({half} compute, f32 parameters) or '{half}/{half}' ({half} for both)."
        )
    if text in ("true", "yes", "on", "mixed"):
        raise _unknown("it does not say which precision to use", None)
    if text == "nf4":
        raise ValueError("it names no compute. Did you mean 'bf16/nf4'?")
    if text in _PRECISIONS:
        raise ValueError(f"it names no storage. Did you mean '{_PRECISIONS[text]}/f32'?")
    # Lightning writes f16 as plain 16, and by letters "fp16-mixed" is nearer to "bf16-mixed".
    foreign = corrected(re.sub(r"^fp?(?=\d+.(mixed|true))", "", text), _FOREIGN)
    if foreign and re.search("mixed|true|engine", foreign):
        raise _unknown("it is not a known spelling", foreign)
    words = [text] if _meant(text) else re.findall(r"[a-z]*\d+(?:.?row)?|[a-z]+", text)
    if not all(map(_meant, words)) and (advice := _advice_on_quantized(text)):
        raise ValueError(advice)
    raise _respelt("it is not a known spelling", words)


def _parse_slashes(text: str) -> Parts:
    words = [word.strip() for word in text.split("/")]
    if len(words) > 3 or not all(words):
        raise _respelt("it needs two or three parts", list(filter(None, words)))
    for word in words:
        if word not in _PRECISIONS:
            raise _respelt(f"{word!r} is not a precision", words)
    return make_parts(*(_PRECISIONS[word] for word in words))


def _parse_jmp(text: str) -> Parts:
    given: dict[str, Precision] = {}
    for item in text.removesuffix(",").split(","):
        key, _, value = (word.strip() for word in item.partition("="))
        if key not in _JMP_KEYS:
            raise _unknown(
                f"{key!r} is not one of the keys params (p), compute (c) and output (o)",
                _respell(text, key, _nearest(key, _JMP_KEYS)),
            )
        if _JMP_KEYS[key] in given:
            raise ValueError(f"it sets {_JMP_KEYS[key]} twice. Keep one.")
        if value == "half":
            value = "bf16" if jax.default_backend() == "tpu" else "f16"
        if value != "full" and value not in _PRECISIONS:
            raise _unknown(f"{value!r} is not a precision", _respell(text, value, _meant(value)))
        given[_JMP_KEYS[key]] = _PRECISIONS.get(value, Precision.FP32)
    store = given.get("params", Precision.FP32)
    compute = given.get("compute", store)
    return make_parts(compute, store, given.get("output", _held_as(compute)))


def _held_as(compute: Precision) -> Precision:
    if compute.is_scaled:
        return Precision.BF16
    return Precision.FP32 if compute is Precision.TF32 else compute


def _unknown(reason: str, nearest: str | None) -> ValueError:
    return ValueError(f"{reason}. " + (f"Did you mean {nearest!r}?" if nearest else _EXAMPLES))


def _nearest(word: str, known: Iterable[str]) -> str | None:
    return next(iter(difflib.get_close_matches(word, list(known), n=1)), None)


def _respell(text: str, wrong: str, right: str | None) -> str | None:
    """`text` with one word put right, if that makes a policy of it."""
    if not (wrong and right):
        return None
    respelt = re.sub(rf"(?<!\w){re.escape(wrong)}(?!\w)", right, text)
    with contextlib.suppress(ValueError):
        if respelt != text and _parse_jmp(respelt):
            return respelt
    return None


def _meant(word: str) -> str | None:
    """Our name for the precision that a mistyped word, or another tool's, stands for."""
    if word not in _PRECISIONS and _ANY_FP8.fullmatch(word):
        return Precision.FP8.value
    name = word if word in _PRECISIONS else _MEANT.get(word) or corrected(word, _PRECISIONS)
    return _PRECISIONS[name].value if name else None


def _respelt(reason: str, words: list[str]) -> ValueError:
    """Suggests the policy of these words, or says why there is none. It replaces no part."""
    names = list(map(_meant, words))
    if not 1 <= len(names) <= 3 or None in names:
        return _unknown(reason, None)
    compute, *rest = map(Precision, names)
    alone = Precision.FP64 if compute is Precision.FP64 else Precision.FP32
    try:
        return _unknown(reason, str(make_parts(compute, *(rest or [alone]))))
    except ValueError as why_not:
        return ValueError(f"{reason}, and {why_not}")


def _keras_name(spec: Any) -> str | None:
    """The spelling of a Keras policy, of its serialized form, or of its `config`."""
    if hasattr(spec, "variable_dtype") and hasattr(spec, "get_config"):
        spec = spec.get_config()
    config: Any = spec.get("config", spec) if _is_mapping(spec) else None
    if not _is_mapping(config):
        return None
    is_quantized = "mode" in config and "source_name" in config
    name = f"{config['mode']}_from_{config['source_name']}" if is_quantized else config.get("name")
    # In Keras a bare 16-bit name is not in doubt: it is that of the variables too.
    return _KERAS_PURE.get(name, name) if isinstance(name, str) else None


def _advice_on_quantized(text: str) -> str | None:
    """For a name that has a quantized format in it, which the nearest by letters would drop."""
    mode, _, source = text.partition("_from_")
    store = {"bfloat16": "bf16", "float16": "f16"}.get(source, "f32")
    if source and mode == "int8":
        return (
            "Keras freezes the matrices in int8 too. Did you mean 'int8/int8'? To train them, "
            f"write 'int8/{store}'."
        )
    if source and re.match("int4|gptq|awq", mode):
        return "its 4-bit format is not one of mpjax's. Did you mean 'bf16/nf4'?"
    if weights := re.search(r"^(?!.*activ)(?=.*(?:weight|a16|load_in))\D*([48])(?!\d)", text):
        frozen = "nf4" if weights[1] == "4" else "int8"
        return f"it quantizes the weights alone. Did you mean 'bf16/{frozen}'?"
    if OF_AN_OPTIMIZER.search(text) and "8" in text:
        return (
            "it names an optimizer. For 8-bit moments add an option, as in 'bf16/f32,state=int8'."
        )
    compute = next((name for words, name in _QUANTIZED.items() if re.search(words, text)), None)
    if compute is None:
        return None
    return f"it is another tool's way to quantize. Did you mean '{compute}/{store}'?"


def _is_mapping(value: Any) -> bool:
    """Not every config library's mapping is a Mapping."""
    return not isinstance(value, type) and hasattr(value, "get") and hasattr(value, "keys")
