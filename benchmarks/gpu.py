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
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import jax

from benchmarks import at_scale, flags, report, timing
from benchmarks.models import WORKLOADS, Workload
from benchmarks.variants import build
from mpjax import config

ROOT = Path(__file__).parent.parent
LAYERS = "formats autocast attention training saving frozen optimizer architectures"
NUMERICAL_TESTS = [f"tests/{layer}" for layer in LAYERS.split()]
PART_SECONDS = 540
# These need a card of 80 GB, so they run only when named.
LARGE = {
    name: list(dict.fromkeys(step for study in studies for step in at_scale.STUDIES[study][:2]))
    for name, studies in {
        "large": ["bf16", "fp8", "lean"],
        "large-experts": ["experts"],
        "large-storage": ["f32", "storage"],
    }.items()
}

# Whether all is well so far, and the section's text so far.
Progress = Iterator[tuple[bool, str]]


class Measurement(NamedTuple):
    seconds: Sequence[float]
    temporary: int
    peak: int
    losses: tuple[float, float]  # The first and the last, to show that the variant really trained.


def new_process() -> concurrent.futures.Executor:
    """The main one must not hold the device, whose memory the tests need."""
    return concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def describe_device() -> tuple[str, str]:
    return jax.default_backend(), report.machine()


def measure(workload: Workload, variant: str, rounds: int) -> Measurement:
    training = build(workload, variant)
    lowered = training.step.lower(*training.abstract_arguments())
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        compiling = pool.submit(lowered.compile)
        # Compiled only: a kernel that ran now would upset the autotuner's timings.
        initialise = jax.jit(training.initialise).lower(jax.eval_shape(jax.random.key, 0)).compile()
    step = compiling.result()
    advance = timing.stepper(step, *initialise(jax.random.key(0)))
    first = float(advance())
    seconds = timing.interleave({variant: advance}, rounds)[variant]
    return Measurement(seconds, *at_scale.memory(step), (first, float(advance())))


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


def benchmark(model: str, cases: Mapping[str, tuple[Workload, str]], rounds: int) -> Progress:
    """All is well if every variant runs to a finite loss.

    They share a process, and so the autotuner's choice for a matmul that they share.
    """
    results, failures, start, longest = {}, [], time.monotonic(), 0.0
    with new_process() as process:
        for name, case in cases.items():
            print(f"Timing {model} as {name}.", file=sys.stderr)
            began = time.monotonic()
            try:
                if began + longest - start > PART_SECONDS:
                    raise TimeoutError("The part ran out of time. Name fewer --variants.")
                results[name] = process.submit(measure, *case, rounds).result()
            except Exception as error:  # Out of memory, say. The other figures are still wanted.
                failures.append(f"{name} failed: {error!r}")
            longest = max(longest, time.monotonic() - began)
            sound = not failures and all(math.isfinite(run.losses[1]) for run in results.values())
            yield sound, "\n\n".join([table(model, results), *failures])


def table(model: str, results: dict[str, Measurement]) -> str:
    rows = []
    for name, run in results.items():
        base = next(iter(results.values()))
        median, base_median = (1000 * statistics.median(each.seconds) for each in (run, base))
        rows.append(
            [
                name,
                report.with_ratio(median, base_median, ".2f"),
                f"{1000 * min(run.seconds):.2f} to {1000 * max(run.seconds):.2f}",
                report.with_ratio(run.temporary / 2**20, base.temporary / 2**20),
                report.with_ratio(run.peak / 2**20, base.peak / 2**20),
                "{:.3f} to {:.3f}".format(*run.losses),
            ]
        )
    header = [model, "median step, ms", "all steps, ms", "temporary, MiB", "peak, MiB", "loss"]
    return report.table(header, rows)


def large_cases(steps: Sequence[at_scale.Step]) -> dict[str, tuple[Workload, str]]:
    return {str(step): (at_scale.WORKLOADS[step.workload], step.variant) for step in steps}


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
    parser.add_argument("--parts", help=f"check, folders of tests, models, {', '.join(LARGE)}")
    parser.add_argument("--output", type=Path, default="gpu-results.md", help="the results file")
    parser.add_argument("--allow-cpu", type=config.parse_bool, default="no", help="run with no GPU")
    args = parser.parse_args(argv)
    if not args.output.parent.is_dir():
        parser.error(f"{args.output.parent} is not a directory")

    parts = {"check": functools.partial(run_module, "mpjax", "check")}
    parts |= {Path(path).stem: functools.partial(run_tests, path) for path in args.tests}
    for model in args.models:
        cases = {variant: (WORKLOADS[args.size][model], variant) for variant in args.variants}
        parts[model] = functools.partial(benchmark, model, cases, args.rounds)
    usual = list(parts)
    for name, steps in LARGE.items():
        parts[name] = functools.partial(benchmark, name, large_cases(steps), args.rounds)
    chosen = args.parts.split(",") if args.parts else usual
    if unknown := set(chosen) - parts.keys():
        parser.error(f"There is no part {unknown.pop()}. The parts are {', '.join(parts)}.")

    with new_process() as process:
        backend, machine = process.submit(describe_device).result()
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
