"""Time casting a tree of many small leaves, in mpjax and in jmp."""

import argparse
import functools
import statistics
import sys

import jax
import jmp
import numpy as np

import mpjax
from benchmarks import report
from benchmarks.timing import interleave


def make_tree(leaves: int, width: int) -> dict[str, jax.Array]:
    """Kernels and biases in turn, as a deep model's parameters are."""
    shapes = ((width, width), (width,))
    return {f"p{i}": jax.device_put(np.ones(shapes[i % 2], np.float32)) for i in range(leaves)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--leaves", type=int, default=500)
    parser.add_argument("--width", type=int, default=16, help="a kernel is width x width")
    parser.add_argument("--rounds", type=int, default=100)
    args = parser.parse_args()

    tree = make_tree(args.leaves, args.width)
    policies = {"jmp": jmp.get_policy("p=f32,c=bf16"), "mpjax": mpjax.get_policy("bf16/f32")}
    calls = {name: functools.partial(p.cast_to_compute, tree) for name, p in policies.items()}
    median = {name: statistics.median(s) for name, s in interleave(calls, args.rounds).items()}

    print(report.machine())
    print(f"\n{args.leaves} leaves from f32 to bf16, outside jit, median of {args.rounds} rounds\n")
    print(report.table(["library", "ms"], [[name, f"{s * 1e3:.2f}"] for name, s in median.items()]))
    speed_up = median["jmp"] / median["mpjax"]
    return report.show("", report.at_least("mpjax's speed over jmp's", speed_up, 4))


if __name__ == "__main__":
    sys.exit(main())
