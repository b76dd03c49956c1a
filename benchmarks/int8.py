"""Time a wide MLP's AdamW step under "int8/f32", beside "bf16/f32" and f32, in turns."""

import argparse
import sys
from collections.abc import Sequence

from benchmarks import flags, report, steps
from benchmarks.models import MLP, Workload


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--width", type=flags.positive, default=2048, help="of every layer")
    parser.add_argument("--depth", type=flags.positive, default=2, help="hidden layers")
    parser.add_argument("--batch", type=flags.positive, default=2048, help="examples in a step")
    parser.add_argument("--rounds", type=flags.positive, default=10, help="timed steps of each")
    args = parser.parse_args(argv)

    workload = Workload(MLP(args.width, args.depth, args.width), (args.batch, args.width))
    results = steps.measure(workload, ["f32", "bf16/f32", "int8/f32"], args.rounds)
    print(report.machine(), "", steps.table("mlp", results), sep="\n")
    speed_up = results["bf16/f32"].best / results["int8/f32"].best
    return report.show(report.at_least("int8/f32 speed over bf16/f32", speed_up, 1))


if __name__ == "__main__":
    sys.exit(main())
