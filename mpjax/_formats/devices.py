"""Which devices multiply in which precision."""

import functools
import pathlib
import re
from typing import Any

import jax

from mpjax._formats.precision import Precision

_FP8 = (Precision.FP8, Precision.FP8_ROW)
_MX = (Precision.MXFP8, Precision.MXFP4)

_FIRST_CUDA_CAPABILITY = {
    Precision.FP16: (5, 3),
    Precision.INT8: (6, 1),
    Precision.TF32: (8, 0),
    Precision.BF16: (8, 0),
    **dict.fromkeys(_FP8, (8, 9)),
    **dict.fromkeys(_MX, (10, 0)),
}
_AMD_ARCHITECTURES = {
    Precision.TF32: r"gfx942",
    Precision.BF16: r"gfx(908|90a|9[45].|1[12]..)",
    Precision.INT8: r"gfx(908|90a|9[45].|1[12]..)",
    **dict.fromkeys(_FP8, r"gfx(9[45].|12..)"),
    **dict.fromkeys(_MX, r"gfx950"),
}
_TPU_KINDS = {
    Precision.BF16: r"TPU",
    Precision.INT8: r"TPU( v[56]|8t)",
    **dict.fromkeys(_FP8, r"TPU[78]"),  # A v6e has no e4m3fn, and its other fp8 is no faster.
}
_CPU_FLAGS = {
    Precision.BF16: {"avx512_bf16", "amx_bf16", "bf16"},
    Precision.INT8: {"avx512_vnni", "avx_vnni", "amx_int8", "asimddp"},
}


def runs_natively(precision: Precision, device: Any = None) -> bool:
    """Whether a device has matmul instructions for a precision, which JAX can reach.

    Anything else gives the same numbers, but is emulated and so gains no speed.

    Args:
        precision: The compute precision.
        device: A JAX device. The default is JAX's default device.
    """
    if precision is Precision.NF4:  # It is for storage only.
        return False
    device = _or_default(device)
    if device.platform == "cpu":
        return _runs_on_cpu(precision)
    if device.platform == "tpu":
        kinds = _TPU_KINDS.get(precision)
        return kinds is not None and re.match(kinds, device.device_kind) is not None
    architecture = _architecture(device)
    if architecture.startswith("gfx"):
        return re.match(_AMD_ARCHITECTURES.get(precision, "gfx"), architecture) is not None
    if capability := re.match(r"(\d+)\.(\d+)", architecture):
        return tuple(map(int, capability.groups())) >= _FIRST_CUDA_CAPABILITY.get(precision, ())
    return precision is Precision.FP32


def uses_fnuz(device: Any = None) -> bool:
    """Whether a device's fp8 formats are the fnuz ones, as on AMD's MI300."""
    return _architecture(_or_default(device)).startswith("gfx94")


def is_hopper(device: Any) -> bool:
    """Whether a device is of NVIDIA's H100 generation."""
    return _architecture(device).startswith("9.")


def first_device(platform: str | None) -> Any:
    """A device of the platform, or None when compiling for one that this process lacks."""
    try:
        return jax.local_devices(backend=platform)[0]
    except RuntimeError:
        return None


def _or_default(device: Any) -> Any:
    device = device or jax.config.jax_default_device
    if device is None or isinstance(device, str):
        return jax.local_devices(backend=device)[0]
    return device


def _architecture(device: Any) -> str:
    """A GPU's "9.0" or "gfx942", and nothing for other devices."""
    return str(getattr(device, "compute_capability", ""))


def _runs_on_cpu(precision: Precision) -> bool:
    if precision in (Precision.FP32, Precision.FP64):
        return True
    return not _CPU_FLAGS.get(precision, set()).isdisjoint(_cpu_flags())


@functools.cache
def _cpu_flags() -> frozenset[str]:
    try:
        description = pathlib.Path("/proc/cpuinfo").read_text()
    except OSError:  # Not Linux.
        return frozenset()
    flags = re.search(r"^(?:flags|Features)\s*:(.*)$", description, re.MULTILINE)
    return frozenset(flags.group(1).split() if flags else ())
