"""Time `mpjax convert` on an Orbax checkpoint, beside a plain restore and save."""

import argparse
import contextlib
import io
import itertools
import pathlib
import shutil
import statistics
import sys
import tempfile

import numpy as np
import orbax.checkpoint as ocp

from benchmarks import report
from benchmarks.timing import interleave
from mpjax._tools import cli

PLAIN = "restore and save"


def measure(folder: pathlib.Path, tensors: int, width: int, rounds: int) -> dict[str, float]:
    """The median seconds of each way to rewrite a checkpoint of square f32 matrices."""
    rng, source = np.random.default_rng(0), folder / "in"
    layers = (rng.standard_normal((width, width), np.float32) for _ in range(tensors))
    with ocp.StandardCheckpointer() as saver:
        saver.save(source, {"params": {f"l{i}": {"kernel": x} for i, x in enumerate(layers)}})
    outputs = (folder / "out" / str(i) for i in itertools.count())

    def new_output(suffix: str) -> pathlib.Path:
        shutil.rmtree(folder / "out", ignore_errors=True)
        (folder / "out").mkdir()
        return next(outputs).with_suffix(suffix)

    def plain() -> None:
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(new_output(""), checkpointer.restore(source))

    def convert(suffix: str) -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            if cli.main(["convert", str(source), str(new_output(suffix)), "--precision", "bf16"]):
                sys.exit("The conversion failed.")

    calls = {
        PLAIN: plain,
        "convert to Orbax": lambda: convert(""),
        "convert to safetensors": lambda: convert(".safetensors"),
    }
    return {name: statistics.median(s) for name, s in interleave(calls, rounds).items()}


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensors", type=int, default=500)
    parser.add_argument("--width", type=int, default=256, help="a tensor is width x width")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as folder:
        seconds = measure(pathlib.Path(folder), args.tensors, args.width, args.rounds)
    return report.show(
        report.machine(),
        f"\n{args.tensors} tensors of {args.width} x {args.width}, from f32 to bf16\n",
        report.table(["", "s"], [[name, f"{s:.2f}"] for name, s in seconds.items()]),
        "",
        *(
            report.at_most(f"{name}, over a plain {PLAIN}", s / seconds[PLAIN], 2)
            for name, s in seconds.items()
            if name != PLAIN
        ),
    )


if __name__ == "__main__":
    sys.exit(main())
