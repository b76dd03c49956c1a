"""Which devices multiply in which precision, and running a function across a mesh of them."""

import functools
import pathlib
import re
from collections.abc import Callable
from typing import Any

import jax

from mpjax._formats.precision import ROWS, Precision


def runs_natively(precision: Precision, device: Any = None) -> bool:
    """Whether a device has matmul instructions for a precision, which JAX can reach.

    Anything else gives the same numbers, but is emulated and so gains no speed.

    Args:
        precision: The compute precision.
        device: A JAX device. The default is JAX's default device.
    """
    device, (cuda, amd, tpu, cpu) = _or_default(device), ROWS[precision].hardware
    if device.platform == "cpu":
        return cpu is not None and any(re.fullmatch(cpu, flag) for flag in ("", *_cpu_flags()))
    if device.platform == "tpu":
        return tpu is not None and re.match(tpu, device.device_kind) is not None
    architecture = _architecture(device)
    if architecture.startswith("gfx"):
        return amd is not None and re.match(amd, architecture) is not None
    if capability := re.match(r"(\d+)\.(\d+)", architecture):
        return cuda is not None and tuple(map(int, capability.groups())) >= cuda
    return precision is Precision.FP32


def speedup_over_f32(precision: Precision, device: Any) -> int:
    """About how many times as fast as true f32 a GPU multiplies in bf16 or f16, with f32 sums.

    The ratios are those of peak rates. A device that is not at hand is taken for a data centre's.
    """
    if device is None:
        return 8
    architecture, name = _architecture(device), getattr(device, "device_kind", "")
    has_matrix_units = re.match(r"gfx9(08|0a|[45].)|([7-9]|\d\d)\.", architecture)
    if not has_matrix_units or not runs_natively(precision, device) or "GTX" in name:
        return 1
    if re.match(r"8\.[1-9]|12\.", architecture):  # These have twice the f32 units.
        return 2 if "GeForce" in name else 4
    return 4 if "GeForce" in name or architecture.startswith("gfx90") else 8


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


def local_platform() -> str:
    """The platform that JAX lowers for here, which tells "cuda" from "rocm" as "gpu" does not."""
    client = jax.local_devices()[0].client
    gpus = (name for name in ("cuda", "rocm") if name in client.platform_version)
    return next(gpus, client.platform)


def with_auto_axes(fn: Callable[..., Any], shardings: Any) -> Callable[..., Any]:
    """`fn`, whose results get `shardings`. An explicit mesh has no rules for its reshapes."""
    axes = jax.tree.leaves(shardings)[0].mesh.explicit_axes
    return jax.sharding.auto_axes(fn, axes=axes, out_sharding=shardings) if axes else fn


def _or_default(device: Any) -> Any:
    device = device or jax.config.jax_default_device
    if device is None or isinstance(device, str):
        return jax.local_devices(backend=device)[0]
    return device


def _architecture(device: Any) -> str:
    """A GPU's "9.0" or "gfx942", and nothing for other devices."""
    return str(getattr(device, "compute_capability", ""))


@functools.cache
def _cpu_flags() -> frozenset[str]:
    try:
        description = pathlib.Path("/proc/cpuinfo").read_text()
    except OSError:  # Not Linux.
        return frozenset()
    flags = re.search(r"^(?:flags|Features)\s*:(.*)$", description, re.MULTILINE)
    return frozenset(flags.group(1).split() if flags else ())
