"""What other tools call their quantized policies, and how Keras saves a policy."""

import re
from typing import Any

# Only where the formats of both the matmuls and the parameters are ours.
QUANTIZED = {
    "transformer-engine": "fp8/bf16",
    "transformer-engine-float16": "fp8/f16",
    "float8_from_mixed_bfloat16": "fp8/f32",
    "float8_from_bfloat16": "fp8/bf16",
}
_KERAS_PURE = {"float16": "f16/f16", "bfloat16": "bf16/bf16"}
_FORMATS = {
    "mxfp8": "mxfp8",
    "mxfp4": "mxfp4",
    "nvfp4": "nvfp4",
    "(fp|float)8.?row": "fp8-row",
    "fp8|float8|transformer.?engine": "fp8",
    "int8": "int8",
}
OF_AN_OPTIMIZER = re.compile(r"optim|adam|lion|moment|mu_dtype")


def keras_name(spec: Any) -> str | None:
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


def advice_on_quantized(text: str) -> str | None:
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
    compute = next((name for words, name in _FORMATS.items() if re.search(words, text)), None)
    if compute is None:
        return None
    return f"it is another tool's way to quantize. Did you mean '{compute}/{store}'?"


def _is_mapping(value: Any) -> bool:
    """Not every config library's mapping is a Mapping."""
    return not isinstance(value, type) and hasattr(value, "get") and hasattr(value, "keys")
