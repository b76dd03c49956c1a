"""The flags by which the benchmarks choose what to run."""

import argparse
import re
from collections.abc import Callable, Collection, Sequence

import mpjax
from benchmarks.models import WORKLOADS
from benchmarks.variants import PEERS


def parser(
    description: str | None, *, size: str, models: Sequence[str], variants: Sequence[str]
) -> argparse.ArgumentParser:
    """A parser of `--size`, `--models` and `--variants`, with these defaults."""
    flags = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    flags.add_argument("--size", choices=WORKLOADS, default=size, help="the models' size")
    flags.add_argument(
        "--models",
        type=some_of(WORKLOADS[size]),
        default=",".join(models),
        help=f"some of {', '.join(WORKLOADS[size])}",
    )
    flags.add_argument(
        "--variants",
        type=variant_list,
        default=",".join(variants),
        help=f"mpjax policies, and some of {', '.join(PEERS)}; ratios are to the first",
    )
    return flags


def some_of(choices: Collection[str]) -> Callable[[str], list[str]]:
    """A converter for a comma-separated list of these names."""

    def convert(text: str) -> list[str]:
        names = [name.strip() for name in text.split(",")]
        for name in names:
            if name not in choices:
                raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(choices)}")
        return names

    return convert


def variant_list(text: str) -> list[str]:
    """An option belongs to the policy before it."""
    names = [name.strip() for name in re.split(r",(?![^,]*=)", text)]
    try:
        return [name if name in PEERS else str(mpjax.get_policy(name)) for name in names]
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{error} The peers are {', '.join(PEERS)}.") from None


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)
