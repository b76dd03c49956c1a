"""The `config.json` of a model's folder, by which loaders know how its weights are stored."""

import json
import pathlib
from typing import Any

from mpjax._formats.matrix_codes import FROZEN
from mpjax._formats.precision import Precision
from mpjax._policy.frozen_trees import is_part
from mpjax._tools.weights import compressed_tensors
from mpjax._tools.weights.conversion import Conversion
from mpjax._tools.weights.source import Source
from mpjax._tools.weights.tensors import WeightFileError, blaming

NAME = pathlib.Path("config.json")
_QUANTIZATION = "quantization_config"
_OUR_METHOD = "mpjax"
# transformers passes over a method that it does not know, and fills the missing weights at random.
# It does refuse a config in which this key names no weights file, and prints the value.
_WEIGHTS_FILE = "transformers_weights"
_REFUSAL = "none, since only mpjax reads them. Run: mpjax convert IN OUT --precision bf16"
_DTYPE_KEYS = ("torch_dtype", "dtype")  # transformers renamed it.


def read(source: Source, storage: Precision) -> dict[str, Any] | None:
    """The folder's config, if it has one that describes its weights.

    Raises:
        WeightFileError: If it cannot be made to describe `storage`.
    """
    if NAME not in source.files:
        return None
    is_quantized = storage in (*FROZEN, Precision.FP8)
    with blaming(source.path / NAME):
        try:
            config = json.loads((source.path / NAME).read_bytes())
        except (ValueError, RecursionError):
            config = None
        # Beside an Orbax checkpoint it may hold a run's settings, whose dtype is no storage.
        if source.kind == "orbax" and not (isinstance(config, dict) and "model_type" in config):
            return None
        if not isinstance(config, dict):
            raise WeightFileError("it is not a JSON object, so it cannot name the new storage.")
        if is_quantized and config.get(_QUANTIZATION) and not _is_ours(config[_QUANTIZATION]):
            raise WeightFileError(
                "it says that the model is quantized already. Start from the unquantized one."
            )
    return config


def converted(config: dict[str, Any], conversion: Conversion) -> dict[str, Any]:
    """`config` for the weights that `conversion` wrote."""
    new = _with_dtype(config, conversion.dtype.name)
    if _is_ours(new.get(_QUANTIZATION)):
        del new[_QUANTIZATION]
    if new.get(_WEIGHTS_FILE) == _REFUSAL:
        del new[_WEIGHTS_FILE]
    new |= quantization_of(conversion)
    if _is_ours(new.get(_QUANTIZATION)):
        new.setdefault(_WEIGHTS_FILE, _REFUSAL)
    return new


def quantization_of(conversion: Conversion) -> dict[str, Any]:
    """The entry that a config needs for the tensors that `conversion` wrote, if any."""
    if conversion.storage is Precision.FP8:
        tensors = {".".join(name): spec for name, spec in conversion.outputs.items()}
        return {_QUANTIZATION: compressed_tensors.quantization_config(tensors)}
    parts = filter(is_part, (word for name in conversion.outputs for word in name))
    formats = sorted({part.rpartition("_")[0] for part in parts})
    return {_QUANTIZATION: {"quant_method": _OUR_METHOD, "formats": formats}} if formats else {}


def _is_ours(quantization: Any) -> bool:
    return isinstance(quantization, dict) and quantization.get("quant_method") == _OUR_METHOD


def _with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """A model of several parts, such as text and vision, has a config inside it for each."""
    keys = [key for key in _DTYPE_KEYS if key in config]
    is_model = "model_type" in config or "architectures" in config
    parts = {
        key: value | {name: dtype for name in _DTYPE_KEYS if value.get(name)}
        for key, value in config.items()
        if isinstance(value, dict) and key != _QUANTIZATION
        if key.endswith("_config") or "model_type" in value
    }
    return config | parts | dict.fromkeys(keys or _DTYPE_KEYS[:is_model], dtype)
