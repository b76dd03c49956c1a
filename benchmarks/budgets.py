"""What `budget=` trades, beside an expert's checkpoints.

`fitted` and `sweeps` compile for an H100 with no device, and their times are estimates. `timed`
runs on this machine.
"""

import argparse
import functools
import itertools
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import mpjax
from benchmarks import at_scale, compilers, flags, report, steps
from benchmarks.at_scale import LEAN as H
from benchmarks.at_scale import Step
from benchmarks.models import ScannedDecoder, Workload

BUDGETS = 0, 0.2, 0.4, 0.6, 0.8, 1
TIMED = Workload(ScannedDecoder(256, 4, 4, 2048), (16, 256))


class Goal(NamedTuple):
    """`limits` has the most that each figure may be, and `peak` what to fit, over the expert's."""

    ours: Step
    limits: Mapping[str, float]
    peak: float | None = None


GOALS = {
    "lean": Goal(Step("fp8/bf16,lean"), {"time": 0.67}, 0.53),
    "int8": Goal(Step(f"bf16/f32,saved=int8,{H}"), {"time": 0.93}, 1),
    "sharded": Goal(Step(f"fp8/f32,saved=int8,{H}", cards=4), {"time": 0.70}, 1),
    "fastest": Goal(Step("bf16/f32,budget=1"), {"time": 0.86, "peak": 1.4}),
    "long": Goal(Step(f"bf16/f32,{H}", "long"), {"time": 0.91}, 1),
    "least": Goal(
        Step(f"bf16/f32,budget=0,{H}", "long, no checkpoint"), {"time": 1.03, "temporary": 0.60}
    ),
}
SWEEPS = {
    "decoder": Step("bf16/f32"),
    "int8": Step(f"bf16/f32,saved=int8,{H}"),
    "lean": Step("fp8/bf16,lean"),
    "transformer": Step("bf16/f32", "transformer"),
    "resnet": Step("bf16/f32", "resnet"),
}
EXPERTS = [Step("expert", name) for name in ("checkpointed", "matmuls saved", "no checkpoint")]


def fitted(name: str) -> Iterator[str]:
    ours, limits, share = GOALS[name]
    peer = Step("expert", ours.workload.removesuffix(", no checkpoint"), ours.cards)
    if share:
        compile_step = functools.partial(at_scale.compile_step, at_scale.WORKLOADS[ours.workload])
        memory = int(share * at_scale.measure(peer).peak)
        policy = mpjax.fit_memory(lambda p: compile_step(str(p), ours.cards), ours.variant, memory)
        ours, limits = ours._replace(variant=str(policy)), {**limits, "peak": share}
    costs = {step: at_scale.measure(step) for step in (peer, ours)}
    yield at_scale.table(name, costs)
    yield from at_scale.targets(at_scale.Study(peer, ours, limits), *costs.values())


def sweep(name: str) -> Iterator[str]:
    each = (SWEEPS[name]._replace(variant=f"{SWEEPS[name].variant},budget={n}") for n in BUDGETS)
    costs = {step: at_scale.measure(step) for step in each}
    pairs = itertools.combinations([cost.peak for cost in costs.values()], 2)
    yield at_scale.table(name, costs)
    yield report.at_most("a peak over that of a larger budget", max(a / b for a, b in pairs), 1.02)


def timed(rounds: int) -> Iterator[str]:
    results = steps.measure(TIMED, ["bf16/f32", "bf16/f32,budget=1", "bf16/f32,budget=0"], rounds)
    gain = results["bf16/f32"].median / results["bf16/f32,budget=1"].median
    yield steps.table("checkpointed, 4096 tokens", results)
    yield report.at_least("budget=1 speed over no budget", gain, 1.1)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    for command, names in (("fitted", GOALS), ("sweeps", ["expert", *SWEEPS])):
        commands.add_parser(command).add_argument(
            "--only", type=flags.some_of(names), default=list(names), help=",".join(names)
        )
    commands.add_parser("timed").add_argument("--rounds", type=flags.positive, default=10)
    args = parser.parse_args(argv)
    if args.command == "timed":
        return report.show(report.machine(), "", *timed(args.rounds))
    if not compilers.is_installed("h100"):
        parser.error("it needs jax[cuda13], which `make compilers` installs")

    compilers.confine_to_cpu()
    print(report.versions(), "Estimates, with no device: not timings.", sep="\n")
    status = 0
    for name in args.only:
        if name == "expert":
            report.show("", at_scale.table(name, {s: at_scale.measure(s) for s in EXPERTS}))
        else:
            status |= report.show("", *(fitted if args.command == "fitted" else sweep)(name))
    return status


if __name__ == "__main__":
    sys.exit(main())
