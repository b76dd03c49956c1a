"""fp8 weights in the compressed-tensors format, which transformers and vLLM load.

This is its scheme FP8_DYNAMIC: a linear layer's `weight` in e4m3, and a `weight_scale` for each
output. The loader scales each token. See https://github.com/vllm-project/compressed-tensors.
"""

import re
from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np

from mpjax._formats.tiles import is_named_to_stay_wide, words_of
from mpjax._tools.weights.tensors import Name, Spec, WeightFileError

CODES, SCALES = np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.bfloat16)
SCALE_SUFFIX = "_scale"

_LARGEST = float(ml_dtypes.finfo(CODES).max)
_SHORTEST_SIDE = 16  # Of an fp8 kernel's tiles.
_SLAB = 2**22  # Values that are quantized at a time.
# The format covers `torch.nn.Linear` alone, and a file does not say what class a layer has.
_TABLE = re.compile(r".*(emb|wte|wpe|table|lookup|codebook|bias|tokens?$|positions?$).*|shared")
# A head that is tied to the embedding is a linear layer with no tensor in the file.
_TIED_HEADS = (
    "lm_head",
    "proj_out",
    "lm_head.decoder",
    "cls.predictions.decoder",
    "vocab_projector",
)


def is_linear(name: Name, shape: tuple[int, ...]) -> bool:
    """Whether a tensor has the name and shape of a PyTorch linear layer's weight."""
    if len(shape) != 2 or min(shape) < _SHORTEST_SIDE or not name[-1].endswith("weight"):
        return False
    *_, module, last = ("", "", *(word.lower() for word in words_of(name) if not word.isdecimal()))
    return last == "weight" and not (_TABLE.fullmatch(module) or is_named_to_stay_wide(name))


def check_layout(specs: Mapping[Name, Spec]) -> None:
    """Refuses weights that have their outputs last, as GPT-2's do. A layer's bias tells."""
    shapes = {".".join(words_of(name)): spec.shape for name, spec in specs.items()}
    for label, shape in shapes.items():
        bias = shapes.get(label.removesuffix("weight") + "bias")
        if label.endswith(".weight") and len(shape) == 2 and shape[:1] != bias == shape[1:]:
            raise WeightFileError(
                f"{label!r} has its outputs last, so it is no torch.nn.Linear's, and loaders take "
                "fp8 for no other layer. Convert it to bf16."
            )


def quantize(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The codes and scales. Loaders hold a scale in bf16, so the codes are made for that value.

    Raises:
        ValueError: If it holds an inf or a NaN.
    """
    codes, scales = np.empty(matrix.shape, CODES), np.empty((len(matrix), 1), SCALES)
    step = max(1, _SLAB // matrix.shape[1])
    for rows in (slice(start, start + step) for start in range(0, len(matrix), step)):
        with np.errstate(over="ignore"):
            values = matrix[rows].astype(np.float32)
        amaxes = np.abs(values).max(1, keepdims=True)
        if not np.isfinite(amaxes).all():
            raise ValueError("The matrix is not finite.")
        scales[rows] = np.maximum(amaxes / _LARGEST, np.finfo(np.float32).tiny)
        codes[rows] = np.clip(values / scales[rows].astype(np.float32), -_LARGEST, _LARGEST)
    return codes, scales


def quantization_config(tensors: Mapping[str, Spec]) -> dict[str, Any]:
    """What `config.json` must say of these tensors. Each matrix that is not in fp8 is ignored."""
    matrices = {
        label.removesuffix(".weight"): spec.dtype == CODES
        for label, spec in tensors.items()
        if label.endswith(".weight") and len(spec.shape) == 2
    }
    in_fp8 = {"num_bits": 8, "type": "float", "symmetric": True}
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {
            "group_0": {
                "targets": ["Linear"],
                "weights": {**in_fp8, "strategy": "channel", "dynamic": False},
                "input_activations": {**in_fp8, "strategy": "token", "dynamic": True},
            }
        },
        "ignore": sorted(name for name in {*matrices, *_TIED_HEADS} if not matrices.get(name)),
    }
