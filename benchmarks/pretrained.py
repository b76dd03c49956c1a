"""Fine-tune SmolLM2-135M under each policy, and compare the held-out loss with f32's."""

import argparse
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax

import mpjax
from benchmarks import flags, report
from examples import smollm

F32 = "f32/f32"
LEANEST = "fp8/bf16,saved=int8,state=int8,rounding=stochastic,grads=bf16,stream=bf16"
POLICIES = f"{F32},bf16/f32,f16/f32,f32/f16,fp8/f32,{LEANEST},bf16/nf4"


def limit_of(name: str) -> float | None:
    """How far above f32's loss a policy may end. Adapters train other weights, so have no limit."""
    compute, storage = str(mpjax.get_policy(name)).split(",")[0].split("/")
    if name == F32 or storage in ("int8", "nf4"):
        return None
    return 0.003 if compute in ("f64", "f32", "bf16", "f16") else 0.01


def rows(outcomes: dict[str, smollm.Outcome]) -> Iterator[list[str]]:
    for name, outcome in outcomes.items():
        distance = verdict = ""
        if F32 in outcomes and name != F32:
            excess = outcome.after / outcomes[F32].after - 1
            distance = f"{excess:+.2%}"
            if limit := limit_of(name):
                verdict = f"{limit:.1%}: {report.verdict(abs(excess) <= limit)}"
        losses = (f"{loss:.4f}" for loss in (outcome.before, outcome.after))
        peak = f"{outcome.peak_bytes / 2**20:.0f}"
        yield [name, *losses, distance, str(outcome.skipped), peak, verdict]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    smollm.add_flags(parser)
    parser.add_argument("--policies", type=flags.variant_list, default=POLICIES, help=POLICIES)
    parser.add_argument(
        "--results",
        type=Path,
        help="a file that gets each run as it ends, and from which to resume",
    )
    args = parser.parse_args(argv)
    if peers := set(args.policies) & set(flags.PEERS):
        parser.error(f"--policies takes whole policies, such as {F32}, and not {peers.pop()}.")

    setup = {key: vars(args)[key] for key in ("model", "steps", "length", "held_out")}
    lines = args.results.read_text().splitlines() if args.results and args.results.exists() else []
    runs = [run for run in map(json.loads, lines) if run["setup"] == setup]
    outcomes = {run["policy"]: smollm.Outcome(**run["outcome"]) for run in runs}
    loaded = smollm.load(parser, args)
    for name in [name for name in args.policies if name not in outcomes]:
        with jax.enable_x64("f64" in name):
            outcomes[name] = smollm.train(*loaded, name)
        if args.results:
            run = {"setup": setup, "policy": name, "outcome": outcomes[name]._asdict()}
            with args.results.open("a") as file:
                print(json.dumps(run), file=file)
    header = ["policy", "loss before", "after", "from f32", "skipped", "peak, MiB", "target"]
    return report.show(report.machine(), report.table(header, rows(outcomes)))


if __name__ == "__main__":
    sys.exit(main())
