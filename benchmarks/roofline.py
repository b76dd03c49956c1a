"""An estimate of a compiled step's time on an H100. It is no timing.

Each kernel takes the longer of its arithmetic and its traffic. Collectives are left out, since a
real step overlaps them with the kernels.
"""

import json
import math
import re
from typing import Any

from benchmarks import hlo

# Assumed: about 70% of the data sheet's dense peaks, and 87% of its bandwidth.
FLOPS_BY_BITS = {8: 1300e12, 16: 700e12, 32: 350e12}  # On the tensor cores, where 32 is tf32.
TRUE_F32_FLOPS = 47e12
ATTENTION_FLOPS = 450e12
BYTES_A_SECOND = 2.9e12
KINDS = ("matmuls", "attention", "other")


def seconds(text: str) -> dict[str, float]:
    """The time that the kernels of each of `KINDS` take."""
    totals = dict.fromkeys(KINDS, 0.0)
    for kernel in hlo.kernels(text):
        kind, arithmetic = "other", 0.0
        if "__cublas" in kernel.op.attributes:
            kind, arithmetic = "matmuls", _of_matmul(kernel)
        elif fused := hlo.FUSED_ATTENTION.search(kernel.op.attributes):
            kind, arithmetic = "attention", _of_attention(kernel, is_backward=bool(fused[1]))
        totals[kind] += kernel.rounds * max(arithmetic, kernel.bytes / BYTES_A_SECOND)
    return totals


def _of_matmul(kernel: hlo.Kernel) -> float:
    config = _config(kernel, "gemm_backend_config")
    numbers = config["dot_dimension_numbers"]
    lhs, result = _shape(kernel.operands[0]), _shape(kernel.op.result)
    terms = math.prod(lhs[int(axis)] for axis in numbers["lhs_contracting_dimensions"])
    bits = 8 * hlo.size_in_bytes(kernel.operands[0]) // math.prod(lhs)
    rate = TRUE_F32_FLOPS if bits == 32 and _forbids_tf32(config) else FLOPS_BY_BITS[bits]
    return 2 * terms * math.prod(result) / rate


def _forbids_tf32(config: Any) -> bool:
    precision = config.get("precision_config", {})
    is_highest = "HIGHEST" in precision.get("operand_precision", ())
    return is_highest or precision.get("algorithm") == "ALG_DOT_F32_F32_F32"


def _of_attention(kernel: hlo.Kernel, is_backward: bool) -> float:
    """It runs two matmuls forward and five backward. A causal mask skips half of each."""
    config = _config(kernel, "cudnn_fmha_backend_config")
    scores = math.prod(map(int, config["intermediate_tensor_shape"]["dimensions"]))
    share = 0.5 if "CAUSAL" in config["mask_type"] else 1.0
    one_matmul = 2 * scores * share * _shape(kernel.operands[0])[-1]
    return (5 if is_backward else 2) * one_matmul / ATTENTION_FLOPS


def _config(kernel: hlo.Kernel, name: str) -> Any:
    text = re.split(r"\bbackend_config=", kernel.op.attributes)[-1]
    return json.JSONDecoder().raw_decode(text)[0][name]


def _shape(text: str) -> list[int]:
    """That of the first array."""
    return [int(length) for length in hlo.ARRAY.findall(text)[0][1].split(",") if length]
