"""On a machine with a GPU: check the numbers, run the numerical tests, and time each train step.

Each part stops within ten minutes, and replaces its own section of the results file as it goes. So
they can be run one at a time: `--parts check`, `--parts autocast,attention`, `--parts long`.
"""

import concurrent.futures
import functools
import importlib.util
import math
import multiprocessing
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

from benchmarks import flags, report, timing
from benchmarks.models import WORKLOADS
from benchmarks.variants import build
from mpjax import config

ROOT = Path(__file__).parent.parent
LAYERS = "formats autocast attention training saving frozen optimizer architectures"
NUMERICAL_TESTS = [f"tests/{layer}" for layer in LAYERS.split()]
PART_SECONDS = 540

# Whether all is well so far, and the section's text so far.
Progress = Iterator[tuple[bool, str]]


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


def run_module(*arguments: str) -> Progress:
    # Several processes share the device.
    environment = {**os.environ, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    try:
        run = subprocess.run(
            [sys.executable, "-m", *arguments],
            cwd=ROOT,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=PART_SECONDS,
        )
        sound, output = run.returncode == 0, run.stdout
    except subprocess.TimeoutExpired as stopped:
        sound, output = False, (stopped.stdout or b"") + b"\nStopped: it ran out of time."
    yield sound, f"```\n{output.decode().strip()}\n```"


def run_tests(path: str) -> Progress:
    workers = min(8, (os.cpu_count() or 1) // 2) if importlib.util.find_spec("xdist") else 0
    options = ["-q", "--tb=line", "--continue-on-collection-errors", "-m", "not slow"]
    return run_module("pytest", *options, *(["-n", str(workers)] if workers > 1 else []), path)


def benchmark(size: str, model: str, variants: Sequence[str], rounds: int) -> Progress:
    """All is well if every variant runs to a finite loss."""
    results, failures, start, longest = {}, [], time.monotonic(), 0.0
    for variant in variants:
        print(f"Timing {model} as {variant}.", file=sys.stderr)
        began = time.monotonic()
        try:
            if began + longest - start > PART_SECONDS:
                raise TimeoutError("The part ran out of time. Name fewer --variants.")
            results[variant] = isolated(measure, size, model, variant, rounds)
        except Exception as error:  # Out of memory, say. The other figures are still wanted.
            failures.append(f"{variant} failed: {error!r}")
        longest = max(longest, time.monotonic() - began)
        sound = not failures and all(math.isfinite(run.loss) for run in results.values())
        yield sound, "\n\n".join([table(model, results), *failures])


def table(model: str, results: dict[str, Measurement]) -> str:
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
    return report.table(header, rows)


def record(output: Path, machine: str, part: str, sound: bool, text: str) -> None:
    """Replaces the part's section. Each names its machine, since the next run may have another."""
    sections = re.split(r"(?m)^(?=## )", output.read_text()) if output.exists() else []
    others = [each for each in sections if not re.match(f"## {re.escape(part)}[:\n]", each)]
    section = f"## {part}{'' if sound else ': FAILED'}\n\n{machine}\n\n{text}\n\n"
    output.write_text("".join([*others, section]))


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
    parser.add_argument("--parts", help="some of: check, a folder of tests, a model")
    parser.add_argument("--output", type=Path, default="gpu-results.md", help="the results file")
    parser.add_argument("--allow-cpu", type=config.parse_bool, default="no", help="run with no GPU")
    args = parser.parse_args(argv)
    if not args.output.parent.is_dir():
        parser.error(f"{args.output.parent} is not a directory")

    parts = {"check": functools.partial(run_module, "mpjax", "check")}
    parts |= {Path(path).stem: functools.partial(run_tests, path) for path in args.tests}
    for model in args.models:
        parts[model] = functools.partial(benchmark, args.size, model, args.variants, args.rounds)
    chosen = args.parts.split(",") if args.parts else list(parts)
    if unknown := set(chosen) - parts.keys():
        parser.error(f"There is no part {unknown.pop()}. The parts are {', '.join(parts)}.")

    backend, machine = isolated(describe_device)  # This process must not hold the device.
    if backend == "cpu" and not args.allow_cpu:
        parser.error("JAX finds no GPU. `make compilers` gives the compilers' figures without one.")

    passed = True
    for part in chosen:
        print(f"## {part}", end="\n\n", flush=True)
        for sound, text in parts[part]():
            record(args.output, machine, part, sound, text)
        print(text, end="\n\n")
        passed &= sound
    print(f"Wrote {args.output}.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
