"""On a machine with a GPU: run the numerical tests there, then time each variant's train step and
read its peak memory, into a results file.
"""

import concurrent.futures
import math
import multiprocessing
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

from benchmarks import flags, report, timing
from benchmarks.models import WORKLOADS
from benchmarks.variants import build
from mpjax import config

ROOT = Path(__file__).parent.parent
NUMERICAL_TESTS = [
    f"tests/{layer}" for layer in ("formats", "autocast", "attention", "optimizer", "architectures")
]


class Measurement(NamedTuple):
    seconds: float  # The median step.
    peak_memory: int  # Zero where the device does not say.
    compiled_memory: int
    loss: float  # After the last step, to show that the variant really trained.


def isolated(fn: Callable, *args: Any) -> Any:
    """Call `fn` in a new process: a device's peak memory cannot be reset within one."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(fn, *args).result()


def describe_device() -> tuple[str, str]:
    return jax.default_backend(), report.machine()


def measure(size: str, model: str, variant: str, rounds: int) -> Measurement:
    training = build(WORKLOADS[size][model], variant)
    step = timing.compile_step(training).step
    advance = timing.stepper(step, *training.arguments())
    seconds = statistics.median(timing.interleave({variant: advance}, rounds)[variant])
    peak = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0)
    return Measurement(seconds, peak, step.memory_analysis().temp_size_in_bytes, float(advance()))


def run_tests(paths: Sequence[str]) -> tuple[bool, str]:
    """Whether the tests passed on JAX's default device, and pytest's summary."""
    command = [sys.executable, "-m", "pytest", "-q", "--tb=line", "-m", "not slow", *paths]
    command += ["-k", "not (shard or mesh or constraint)"]  # Those need several devices.
    # Some tests start processes of their own, which need room on the device too.
    environment = {**os.environ, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    return run.returncode == 0, f"```\n{(run.stdout + run.stderr).strip()}\n```"


def benchmark(size: str, model: str, variants: Sequence[str], rounds: int) -> tuple[bool, str]:
    """Whether every variant ran to a finite loss, and their table."""
    results, failures = {}, []
    for variant in variants:
        print(f"Timing {model} as {variant}.", file=sys.stderr)
        try:
            results[variant] = isolated(measure, size, model, variant, rounds)
        except Exception as error:  # Out of memory, say. The other figures are still wanted.
            failures.append(f"{variant} failed: {error!r}")
    rows = []
    for variant, run in results.items():
        base = next(iter(results.values()))
        peak = report.with_ratio(run.peak_memory / 2**20, base.peak_memory / 2**20)
        rows.append(
            [
                variant,
                report.with_ratio(1000 * run.seconds, 1000 * base.seconds, ".2f"),
                peak if run.peak_memory else "not reported",
                report.with_ratio(run.compiled_memory / 2**20, base.compiled_memory / 2**20),
                f"{run.loss:.3f}",
            ]
        )
    header = [model, "median step, ms", "peak memory, MiB", "temporary memory, MiB", "last loss"]
    sound = not failures and all(math.isfinite(run.loss) for run in results.values())
    return sound, "\n\n".join([report.table(header, rows), *failures])


def main(argv: Sequence[str] | None = None) -> int:
    parser = flags.parser(
        __doc__,
        size="accelerator",
        models=["transformer", "long", "decoder", "mlp", "resnet"],
        variants=[
            "f32",
            "hand-bf16",
            "expert",
            "bf16/f32",
            "hand-f16",
            "f16/f32",
            "flax-fp8",
            "fp8/f32",
        ],
    )
    parser.add_argument("--rounds", type=flags.positive, default=50, help="timed steps of each")
    parser.add_argument("--tests", nargs="*", default=NUMERICAL_TESTS, help="paths for pytest")
    parser.add_argument("--output", type=Path, default="gpu-results.md", help="the results file")
    parser.add_argument("--allow-cpu", type=config.parse_bool, default="no", help="run with no GPU")
    args = parser.parse_args(argv)
    if not args.output.parent.is_dir():
        parser.error(f"{args.output.parent} is not a directory")

    backend, machine = isolated(describe_device)  # This process must not hold the device.
    if backend == "cpu" and not args.allow_cpu:
        parser.error("JAX finds no GPU. `make compilers` gives the compilers' figures without one.")

    sections, passed = [f"# mpjax on {backend}", machine], True

    def record(title: str, sound: bool, text: str) -> None:
        nonlocal passed
        passed &= sound
        sections.extend([f"## {title}{'' if sound else ': FAILED'}", text])
        print(*sections[-2:], sep="\n\n", end="\n\n")
        args.output.write_text("\n\n".join(sections) + "\n")  # An interrupted run keeps its part.

    if args.tests:
        print("Running the numerical tests.", file=sys.stderr)
        record("Numerical tests", *run_tests(args.tests))
    for model in args.models:
        record(model, *benchmark(args.size, model, args.variants, args.rounds))
    print(f"Wrote {args.output}.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
