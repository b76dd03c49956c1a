"""What every benchmark prints: versions and hardware, tables, and targets as met or not."""

import importlib.metadata
import os
import platform
import re
import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path

import jax

MISSED = "NOT MET"


def versions() -> str:
    packages = ", ".join(
        f"{name} {importlib.metadata.version(name)}" for name in ("jax", "jaxlib", "flax", "optax")
    )
    return f"Python {platform.python_version()}, {packages}"


def cpu() -> tuple[str, bool | None]:
    """The CPU's name, and whether it multiplies bf16 natively (None if that cannot be told)."""
    if platform.system() == "Linux":
        text = Path("/proc/cpuinfo").read_text()
        name = re.search(r"model name\s*: (.*)", text)
        native = re.search(r"\b(avx512_|amx_)?bf16\b", text)
        return name[1] if name else platform.machine(), bool(native)
    if platform.system() == "Darwin":
        query = ["sysctl", "-in", "machdep.cpu.brand_string", "hw.optional.arm.FEAT_BF16"]
        name, *native = subprocess.check_output(query, text=True).splitlines()
        return name, native == ["1"]
    return platform.processor(), None


def machine() -> str:
    """The versions and the hardware that JAX runs on."""
    if jax.default_backend() != "cpu":
        return f"{versions()}\n{jax.devices()[0].device_kind}"
    name, native = cpu()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    bf16 = {True: "yes", False: "no", None: "unknown"}[native]
    return f"{versions()}\n{name}, {cores} cores, native bf16: {bf16}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A Markdown table that also reads well in a terminal."""
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def with_ratio(value: float, baseline: float, form: str = ".0f") -> str:
    """Such as `183 (0.64x)`."""
    return f"{value:{form}} ({value / baseline:.2f}x)" if baseline else f"{value:{form}}"


def at_most(claim: str, ratio: float, limit: float) -> str:
    return _verdict(ratio <= limit, f"{claim}: {ratio:.3f}x, target at most {limit}x")


def at_least(claim: str, ratio: float, limit: float) -> str:
    return _verdict(ratio >= limit, f"{claim}: {ratio:.3f}x, target at least {limit}x")


def _verdict(met: bool, text: str) -> str:
    return f"{verdict(met):8} {text}"


def verdict(met: bool) -> str:
    return "met" if met else MISSED


def show(*parts: str) -> int:
    """Prints each part on a line. Returns the exit status: 1 if any reports a missed target."""
    print(*parts, sep="\n", flush=True)
    return int(any(MISSED in part for part in parts))
