"""Time the tracing and compiling of a train step, hand-tuned and under mpjax, as depth grows."""

import argparse
import dataclasses
import sys
from collections.abc import Iterator, Sequence

from benchmarks import flags, report, timing
from benchmarks.models import WORKLOADS, Workload
from benchmarks.variants import build
from mpjax import config

PEER = "hand-bf16"
TRACE_LIMITS = {40: 2.1}  # By depth: the most that tracing may take, over the peer's.


def measure(workload: Workload, variants: Sequence[str], rounds: int) -> list[tuple[float, float]]:
    """For each variant, its best seconds to trace, and to trace and compile."""
    runs: dict[str, list[tuple[float, float]]] = {variant: [] for variant in variants}
    for _ in range(rounds):
        for variant in variants:
            _, trace_seconds, seconds = timing.compile_step(build(workload, variant))
            runs[variant].append((trace_seconds, seconds))
    return [tuple(map(min, zip(*runs[variant], strict=True))) for variant in variants]


def targets(ours: dict[int, float], theirs: dict[int, float]) -> Iterator[str]:
    """Judge the seconds by depth."""
    worst = max(ours[depth] / theirs[depth] for depth in ours)
    yield report.at_most(f"time over {PEER}, at the worst depth", worst, 1.3)
    low, high = min(ours), max(ours)
    if low < high:
        growth, peer_growth = (run[high] / high / (run[low] / low) for run in (ours, theirs))
        claim = f"time a layer at depth {high} over depth {low} ({PEER}: {peer_growth:.3f}x)"
        yield report.at_most(claim, growth, 1.1)


def trace_targets(ratios: dict[int, float]) -> Iterator[str]:
    """Judge the time to trace, over the peer's, by depth."""
    for depth, limit in TRACE_LIMITS.items():
        if depth in ratios:
            yield report.at_most(f"tracing {depth} layers, over {PEER}", ratios[depth], limit)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=WORKLOADS, default="cpu")
    parser.add_argument("--model", choices=["transformer", "decoder", "mlp"], default="transformer")
    parser.add_argument("--precision", type=config.parse_policy, default="bf16/f32")
    parser.add_argument("--depths", type=config.parse_shape, default="4,16,40")
    parser.add_argument("--rounds", type=flags.positive, default=1, help="the best of these counts")
    args = parser.parse_args(argv)

    variants = [PEER, str(args.precision)]
    print(report.machine(), end="\n\n")
    measure(WORKLOADS["tiny"]["mlp"], variants, 1)  # The first compilation pays for start-up.
    workload = WORKLOADS[args.size][args.model]
    rows, ours, theirs, traces = [], {}, {}, {}
    for depth in args.depths:
        deep = dataclasses.replace(workload, model=workload.model.clone(depth=depth))
        (peer_trace, theirs[depth]), (trace, ours[depth]) = measure(deep, variants, args.rounds)
        traces[depth] = trace / peer_trace
        rows.append(
            [
                str(depth),
                f"{peer_trace:.2f}",
                report.with_ratio(trace, peer_trace, ".2f"),
                f"{theirs[depth]:.2f}",
                report.with_ratio(ours[depth], theirs[depth], ".2f"),
            ]
        )
    header = [f"{name} {what}, s" for what in ("trace", "in all") for name in variants]
    table = report.table(["depth", *header], rows)
    return report.show(table, *targets(ours, theirs), *trace_targets(traces))


if __name__ == "__main__":
    sys.exit(main())
