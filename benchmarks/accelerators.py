"""Compile train steps for an H100 and a TPU v5e with no device, and print the compilers' figures.

They are estimates, not timings. Each v5e step takes about a minute to compile.
"""

import dataclasses
import sys
from collections.abc import Iterator, Sequence

from benchmarks import compilers, flags, report
from benchmarks.compilers import Figures
from benchmarks.models import WORKLOADS
from benchmarks.variants import build

COSTS = {"h100": ("traffic", "GiB", 2**30), "v5e": ("cycles", "millions", 10**6)}
LEAN = "bf16/f32,saved=int8"
HAND_TUNED = {"bf16/f32": "hand-bf16", LEAN: "hand-bf16", "f16/f32": "hand-f16"}
# The most memory and cost, over hand-tuned. Elsewhere it is 1.05, and `saved=int8` has no target.
LIMITS = {
    ("h100", "transformer", "bf16/f32"): (0.67, 0.52),
    ("h100", "long", "bf16/f32"): (0.36, 0.48),
    ("h100", "long", LEAN): (0.25, 0.5),
    ("h100", "resnet", LEAN): (0.7, None),
    ("h100", "scanned", "bf16/f32"): (1.0, 1.0),
    ("v5e", "long", "bf16/f32"): (0.3, 0.8),
    ("v5e", "scanned", "bf16/f32"): (1.0, 1.0),
}


def table(target: str, model: str, results: dict[str, Figures]) -> str:
    cost, unit, size = COSTS[target]
    base = next(iter(results.values()))
    rows = [
        [
            variant,
            report.with_ratio(figures.memory / 2**20, base.memory / 2**20),
            report.with_ratio(figures.cost / size, base.cost / size, ".1f"),
            ", ".join(f"{count} {dtype}" for dtype, count in figures.matmuls.items()),
        ]
        for variant, figures in results.items()
    ]
    return report.table([f"{model}, {target}", "memory, MiB", f"{cost}, {unit}", "matmuls"], rows)


def targets(target: str, results: dict[str, Figures], model: str = "") -> Iterator[str]:
    """Each policy against the hand-tuned model of its dtype, where both were compiled."""
    for ours, peer in HAND_TUNED.items():
        if ours in results and peer in results:
            limits = LIMITS.get(
                (target, model, ours), (None, None) if ours == LEAN else (1.05, 1.05)
            )
            for field, name, limit in zip(
                ("memory", "cost"), ("memory", COSTS[target][0]), limits, strict=True
            ):
                mine, theirs = getattr(results[ours], field), getattr(results[peer], field)
                if theirs and limit:  # A tiny model may need no temporary memory at all.
                    yield report.at_most(f"{ours} {name} over {peer}", mine / theirs, limit)


def main(argv: Sequence[str] | None = None) -> int:
    parser = flags.parser(
        __doc__,
        size="accelerator",
        models=[model for model in WORKLOADS["accelerator"] if model != "experts"],
        variants=["f32", "hand-bf16", "expert", "bf16/f32", LEAN, "hand-f16", "f16/f32", "fp8/f32"],
    )
    installed = [target for target in compilers.TARGETS if compilers.is_installed(target)]
    parser.add_argument(
        "--targets",
        type=flags.some_of(compilers.TARGETS),
        default=installed,
        help="h100, v5e or both",
    )
    args = parser.parse_args(argv)
    if not args.targets or not set(args.targets) <= set(installed):
        parser.error(
            "h100 needs jax[cuda13] and v5e needs jax[tpu]: `make compilers` installs both"
        )

    compilers.confine_to_cpu()
    print(report.versions(), "The compilers' estimates, with no device: not timings.", sep="\n")
    status = 0
    for target in args.targets:
        for model in args.models:
            workload, results = WORKLOADS[args.size][model], {}
            if (target, model) == ("v5e", "long"):  # Each layer takes it minutes to compile.
                workload = dataclasses.replace(workload, model=workload.model.clone(depth=2))
            for variant in args.variants:
                training = build(workload, variant, has_cudnn=target == "h100")
                step = compilers.compile_for(target, training.step, *training.abstract_arguments())
                results[variant] = compilers.figures(target, step)
            verdicts = targets(target, results, model)
            status |= report.show("", table(target, model, results), *verdicts)
    return status


if __name__ == "__main__":
    sys.exit(main())
