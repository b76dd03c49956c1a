"""The `mpjax` command."""

import argparse
import pathlib
import sys
from collections.abc import Sequence

from mpjax import config
from mpjax._formats import Precision
from mpjax._formats.matrix_codes import FROZEN
from mpjax._policy.spellings import storage_named
from mpjax._tools import explain
from mpjax._tools.check import command as check
from mpjax._tools.weights import command
from mpjax._tools.weights.conversion import Conversion
from mpjax._tools.weights.tensors import WeightFileError


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command line, and returns its exit status."""
    args = _build_parser().parse_args(argv)
    try:
        return args.run(args) or 0
    except WeightFileError as error:
        print("mpjax:", *str(error).splitlines(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("mpjax: interrupted.", file=sys.stderr)
        return 130


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="mpjax", description="Mixed precision for JAX.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary)

    sub = add("explain", "Say what a policy stores and computes in what, and how it runs here.")
    sub.add_argument("policy", type=config.parse_policy, metavar="POLICY", help="such as bf16/f32")
    sub.set_defaults(run=lambda args: explain.print_policy(args.policy))

    sub = add("check", "Compare each precision and back end with f32 here, and time a step.")
    sub.add_argument("--no-timing", action="store_true", help="only compare the numbers")
    sub.set_defaults(run=lambda args: check.run(is_timed=not args.no_timing))

    sub = add("formats", "Print the table of number formats.")
    sub.set_defaults(run=lambda args: explain.print_formats())

    sub = add(
        "convert", "Rewrite a safetensors, Flax msgpack or Orbax checkpoint in other storage."
    )
    sub.add_argument(
        "source", type=pathlib.Path, metavar="IN", help="a file, an index or a model's folder"
    )
    sub.add_argument(
        "target",
        type=pathlib.Path,
        metavar="OUT",
        help="a .safetensors or .msgpack file, or else a checkpoint of IN's kind",
    )
    sub.add_argument(
        "--precision",
        required=True,
        type=_parse_storage,
        help="f64, f32, bf16, f16, fp8, int8 or nf4; or a policy, whose second part is its storage",
    )
    sub.add_argument(
        "--keep",
        action="append",
        default=[],
        metavar="GLOB",
        help="leave the tensors whose names match as they are; may be repeated",
    )
    sub.add_argument(
        "--all",
        action="store_true",
        help="convert what is no weight too, such as statistics, and freeze heads and routers too",
    )
    sub.add_argument("--force", action="store_true", help="replace what is at OUT")
    sub.set_defaults(run=_convert)
    return parser


def _parse_storage(text: str) -> Precision:
    # A bare "bf16" is no policy, but a file has only storage, so here it has one meaning.
    quantized = {each.value: each for each in (*FROZEN, Precision.FP8)}
    storage = storage_named(text) or quantized.get(text.strip().lower())
    return storage or config.parse_policy(text).store_precision


def _convert(args: argparse.Namespace) -> None:
    conversion = Conversion(args.precision, args.keep, args.all)
    command.run(args.source, args.target, conversion, args.force)
