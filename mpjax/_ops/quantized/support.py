"""Which matmuls run in a quantized format, and where that gains no speed."""

import functools
import warnings
from typing import Any

import jax.numpy as jnp
import numpy as np

from mpjax._formats import Precision, devices
from mpjax._formats.precision import ROWS
from mpjax._formats.quantizers import Quantizer
from mpjax._ops.xla_workarounds import GPUS

ACCELERATORS = (*GPUS, "tpu")
MIN_WIDTH = 32
ALIGNMENT = 16
_FNUZ = {jnp.float8_e4m3fn: jnp.float8_e4m3fnuz, jnp.float8_e5m2: jnp.float8_e5m2fnuz}


def quantizers_of(
    precision: Precision, gradient_operand: int | None, platform: str | None
) -> list[Quantizer]:
    """Those of a matmul's left and right operands."""
    row = ROWS[precision]
    pair: list[Any] = [row.forward] * 2
    if row.backward and gradient_operand is not None:
        pair = [row.backward[slot != gradient_operand] for slot in range(2)]
    device = devices.first_device(platform) if platform == "rocm" else None
    if device is not None and devices.uses_fnuz(device) and not pair[0].block:
        return [each._replace(dtype=_FNUZ.get(each.dtype, each.dtype)) for each in pair]
    return pair


def carrier(platform: str | None) -> np.dtype:
    """The dtype that multiplies fastest where a format is emulated. Either holds it exactly."""
    return np.dtype(np.float32 if platform in ("cpu", None) else jnp.bfloat16)


def is_wide_enough(inputs: Any, outputs: Any) -> bool:
    """Whether hardware takes a weight of this size. A symbolic one belongs to data.

    The number of tokens does not count, so a model decodes as it trained: they and the outputs are
    padded as the hardware needs.
    """
    is_known = isinstance(inputs, int) and isinstance(outputs, int)
    return is_known and inputs % ALIGNMENT == 0 and min(inputs, outputs) >= MIN_WIDTH


def may_have_blocks(precision: Precision, platform: str | None) -> bool:
    """Whether the platform's devices have a block-scaled format, or there is none to ask."""
    if platform not in GPUS or not quantizers_of(precision, None, None)[0].block:
        return False
    device = devices.first_device(platform)
    return device is None or devices.runs_natively(precision, device)


@functools.cache
def warn_if_emulated(precision: Precision, platform: str | None) -> None:
    """Warns, once, if this process's devices of the platform lack the precision."""
    device = devices.first_device(platform)
    if device is not None and not devices.runs_natively(precision, device):
        warnings.warn(
            f"{precision} matmuls are emulated on this device ({device.device_kind}): the numbers "
            "are those of hardware that has the format, but it will not be faster than bf16.",
            stacklevel=2,
        )


@functools.cache
def warn_if_mx_is_unused(precision: Precision, platform: str | None, where: str) -> None:
    """Warns, once, if XLA cannot reach block-scaled instructions that the devices have."""
    if may_have_blocks(precision, platform):
        warnings.warn(
            f"{precision} matmuls are emulated {where}, where XLA has no block-scaled matmul: the "
            "numbers are the same, but it will not be faster than bf16. For speed, use fp8.",
            stacklevel=2,
        )
