"""Compile a `lax.ragged_dot` for an H100 with and without a policy, over a sweep of sizes.

The figures are the compiler's memory and a roofline estimate. They are not timings.
"""

import argparse
import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

import mpjax
from benchmarks import compilers, flags, report, roofline

LIMIT = 1.25
SPARE_BYTES = 64 * 2**20
MOST_BYTES = 2**37  # Of the masked rows of the unwrapped program. No card holds more.


class Case(NamedTuple):
    rows: int
    experts: int
    inputs: int
    outputs: int
    has_gradients: bool


class Cost(NamedTuple):
    seconds: float
    memory: int


def measure(dot: Callable[..., Any], case: Case, dtype: Any) -> Cost:
    def run(x: Any, w: Any, cotangent: Any, sizes: Any) -> Any:
        if not case.has_gradients:
            return dot(x, w, sizes)
        y, pull_back = jax.vjp(lambda x, w: dot(x, w, sizes), x, w)
        return y, pull_back(cotangent)

    rows, experts, inputs, outputs, _ = case
    shapes = (rows, inputs), (experts, inputs, outputs), (rows, outputs)
    arrays = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
    step = compilers.compile_for("h100", run, *arrays, jax.ShapeDtypeStruct((experts,), np.int32))
    seconds = sum(roofline.seconds(step.as_text()).values())
    return Cost(seconds, step.memory_analysis().temp_size_in_bytes)


def compare(case: Case, policy: str) -> tuple[Cost, Cost]:
    """The wrapped cost and the unwrapped, both on arrays of the policy's storage dtype."""
    dtype = mpjax.get_policy(policy).param_dtype
    return (
        measure(mpjax.autocast(lax.ragged_dot, policy), case, dtype),
        measure(lax.ragged_dot, case, dtype),
    )


def is_met(ours: Cost, plain: Cost) -> bool:
    is_fast = ours.seconds <= LIMIT * plain.seconds
    return is_fast and ours.memory <= LIMIT * plain.memory + SPARE_BYTES


def _numbers(text: str) -> list[int]:
    return list(map(flags.positive, text.split(",")))


def _widths(text: str) -> list[tuple[int, int]]:
    pairs = (pair.partition("x") for pair in text.split(","))
    return [(flags.positive(inputs), flags.positive(outputs)) for inputs, _, outputs in pairs]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--policy", default="bf16/bf16", help="an mpjax policy")
    parser.add_argument("--rows", type=_numbers, default="16,256,1024,4096,65536", help="in all")
    parser.add_argument("--experts", type=_numbers, default="2,8,128", help="how many")
    parser.add_argument(
        "--widths",
        type=_widths,
        default="256x256,2048x768,4096x14336,14336x4096",
        help="each expert's inputs and outputs",
    )
    args = parser.parse_args(argv)
    if not compilers.is_installed("h100"):
        parser.error("it needs jax[cuda13]: `make h100-env` installs it")

    compilers.confine_to_cpu()
    print(report.versions(), "The compiler's estimates, with no device: not timings.", sep="\n")
    lines = []
    for widths, experts, rows in itertools.product(args.widths, args.experts, args.rows):
        if 2 * rows * experts * sum(widths) > MOST_BYTES:
            continue
        for has_gradients in (False, True):
            ours, plain = compare(Case(rows, experts, *widths, has_gradients), args.policy)
            lines.append(
                [
                    f"{experts} of {widths[0]} x {widths[1]}",
                    str(rows),
                    "with gradients" if has_gradients else "forward",
                    report.with_ratio(1e3 * ours.seconds, 1e3 * plain.seconds, ".3f"),
                    f"{ours.memory >> 20} for {plain.memory >> 20}",
                    report.verdict(is_met(ours, plain)),
                ]
            )
    header = ["experts", "rows", "pass", "ms", "temporary MiB", f"at most {LIMIT}x"]
    return report.show(report.table(header, lines))


if __name__ == "__main__":
    sys.exit(main())
