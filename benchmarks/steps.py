"""Time one AdamW step as f32, hand-tuned Flax, jmp and mpjax, in turns in one process."""

import statistics
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax

from benchmarks import flags, report, timing
from benchmarks.models import WORKLOADS, Workload
from benchmarks.variants import build

# By JAX release: how many times as fast the transformer is to be, on a CPU with native bf16.
SPEED_UPS = {"0.10": {"f32": 1.5, "hand-bf16": 1.5}, "0.12": {"f32": 1.3, "hand-bf16": 1.15}}


class Measurement(NamedTuple):
    best: float
    median: float
    memory: int
    compile_seconds: float


def measure(workload: Workload, variants: Sequence[str], rounds: int) -> dict[str, Measurement]:
    compilations, steppers = {}, {}
    for variant in variants:
        training = build(workload, variant)
        arguments = training.arguments()  # First, since it also starts the compiler up.
        compilations[variant] = timing.compile_step(training)
        steppers[variant] = timing.stepper(compilations[variant].step, *arguments)
    return {
        variant: Measurement(
            min(seconds),
            statistics.median(seconds),
            compilations[variant].step.memory_analysis().temp_size_in_bytes,
            compilations[variant].seconds,
        )
        for variant, seconds in timing.interleave(steppers, rounds).items()
    }


def table(model: str, results: dict[str, Measurement]) -> str:
    base = next(iter(results.values()))
    rows = [
        [
            variant,
            report.with_ratio(1000 * run.best, 1000 * base.best, ".1f"),
            report.with_ratio(1000 * run.median, 1000 * base.median, ".1f"),
            report.with_ratio(run.memory / 2**20, base.memory / 2**20, ".1f"),
            report.with_ratio(run.compile_seconds, base.compile_seconds, ".2f"),
        ]
        for variant, run in results.items()
    ]
    return report.table([model, "best step, ms", "median, ms", "memory, MiB", "compile, s"], rows)


def targets(model: str, best: dict[str, float], version: str) -> Iterator[str]:
    """Each target for which both of its variants ran, judged by their best steps."""
    for ours, peer, limit in [("bf16/f32", "hand-bf16", 1.05), ("f32/f32", "f32", 1.02)]:
        if ours in best and peer in best:
            yield report.at_most(f"{ours} time over {peer}", best[ours] / best[peer], limit)
    if model == "long" and {"bf16/f32", "hand-bf16"} <= best.keys() and version >= "0.12":
        yield report.at_least(
            "bf16/f32 speed over hand-bf16", best["hand-bf16"] / best["bf16/f32"], 1.7
        )
    if model == "experts" and {"bf16/f32", "f32"} <= best.keys():
        yield report.at_least("bf16/f32 speed over f32", best["f32"] / best["bf16/f32"], 4)
    if model == "transformer" and "bf16/f32" in best:
        for peer, limit in SPEED_UPS.get(".".join(version.split(".")[:2]), {}).items():
            if peer in best:
                claim = f"bf16/f32 speed over {peer} (set for a CPU with native bf16)"
                yield report.at_least(claim, best[peer] / best["bf16/f32"], limit)


def main(argv: Sequence[str] | None = None) -> int:
    parser = flags.parser(
        __doc__,
        size="cpu",
        models=["transformer", "long", "mlp", "cnn"],
        variants=["f32", "hand-bf16", "jmp", "bf16/f32", "f32/f32"],
    )
    parser.add_argument("--rounds", type=flags.positive, default=20, help="timed steps of each")
    args = parser.parse_args(argv)

    print(report.machine())
    status = 0
    for model in args.models:
        results = measure(WORKLOADS[args.size][model], args.variants, args.rounds)
        best = {variant: run.best for variant, run in results.items()}
        status |= report.show("", table(model, results), *targets(model, best, jax.__version__))
        has_target = model == "long" and jax.__version_info__ >= (0, 12)
        if has_target and {"bf16/f32", "hand-bf16"} <= results.keys():
            share = results["bf16/f32"].memory / results["hand-bf16"].memory
            status |= report.show(report.at_most("bf16/f32 memory over hand-bf16", share, 0.45))
    return status


if __name__ == "__main__":
    sys.exit(main())
