"""Running the checks, and printing them as Markdown for a bug report."""

import functools
import importlib.metadata
import platform
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from mpjax._formats import Precision
from mpjax._tools.check import fused, numerics, speed
from mpjax._tools.check.numerics import Outcome

_HALVES = (Precision.BF16, Precision.FP16)
_CHECKS = (("check", 30), ("back end", 22), ("values", 7), ("grads", 7), ("limit", 7), ("", 11))
_STEPS = (("train step", 28), ("ms", 8), ("of f32", 6), ("temporary MiB", 13))


def run(is_timed: bool) -> int:
    """Prints each row as it is known, so that a crash keeps them. Returns the exit status."""
    print(_machine(), end="\n\n")
    _print_header(_CHECKS)
    faults = []
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* matmuls are emulated")  # The table says so.
        for name, check in checks():
            if fault := _run_one(name, check):
                faults.append(f"- {name}: {fault}")
    if is_timed:
        _print_timings()
    print("", *(["These checks failed:", *faults] if faults else ["All checks passed."]), sep="\n")
    return int(bool(faults))


def checks() -> Iterator[tuple[str, Callable[[], Outcome]]]:
    bound = functools.partial
    for precision in numerics.BUDGETS:
        yield f"{precision} matmul", bound(numerics.matmul, precision)
        yield f"{precision} long sum", bound(numerics.long_sum, precision)
    yield "f16 matmul, beyond its range", bound(numerics.matmul, Precision.FP16, far=1)
    for half in _HALVES:
        yield f"f32/{half} layer", bound(numerics.split_layer, half)
        yield f"{half} convolution", bound(numerics.convolution, half)
        for name, form in fused.forms():
            yield f"{half} attention, {name}", bound(fused.attention, form, half)
        yield f"{half} head and loss", bound(fused.chunked_loss, half)
        for rounding in ("compensated", "stochastic"):
            yield f"{half} weights, {rounding}", bound(numerics.small_updates, half, rounding)
    yield "saved=int8", numerics.saved_activations
    yield "f16 overflow", numerics.overflow


def _run_one(name: str, check: Callable[[], Outcome]) -> str | None:
    try:
        outcome = check()
    except Exception as error:  # One back end that does not compile must not hide the others.
        _print_row(_CHECKS, [name, "", "", "", "", "ERROR"])
        first_line, *_ = str(error).split("\n")
        return f"{type(error).__name__}: {first_line}"
    figures = (outcome.values, outcome.gradients, outcome.most)
    cells = ["" if figure is None else f"{figure:.1e}" for figure in figures]
    _print_row(_CHECKS, [name, outcome.back_end, *cells, outcome.fault or "ok"])
    return outcome.fault


def _print_timings() -> None:
    print("\nOne transformer block of width {}, at batch {} x {}:\n".format(*speed.sizes()))
    _print_header(_STEPS)
    timings = speed.time_steps()
    for name, (seconds, memory) in timings.items():
        share = seconds / timings["f32"][0]
        _print_row(_STEPS, [name, f"{1000 * seconds:.2f}", f"{share:.2f}", f"{memory / 2**20:.0f}"])


def _machine() -> str:
    names, device = ("mpjax", "jax", "jaxlib", "flax", "optax"), jax.local_devices()[0]
    versions = ", ".join(f"{name} {_version(name)}" for name in names)
    runtime = " ".join(device.client.platform_version.split())
    return (
        f"{versions}, Python {platform.python_version()} on {platform.machine()}\n"
        f"Device: {device.device_kind} ({runtime}), the first of {jax.device_count()}"
    )


def _version(name: str) -> str:
    installed = importlib.metadata.distributions(name=name)
    return next((each.version for each in installed), "from source")


def _print_header(columns: Sequence[tuple[str, int]]) -> None:
    _print_row(columns, [name for name, _ in columns])
    _print_row(columns, ["-" * width for _, width in columns])


def _print_row(columns: Sequence[tuple[str, int]], cells: Sequence[Any]) -> None:
    padded = (f"{cell:<{width}}" for cell, (_, width) in zip(cells, columns, strict=True))
    print("|", " | ".join(padded), "|", flush=True)
