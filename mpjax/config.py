"""Policies and formats from command lines and config files.

The `parse_*` functions are argparse `type=` converters, and raise `ValueError` elsewhere.

Example:
    >>> import argparse
    >>> parser = argparse.ArgumentParser()
    >>> _ = parser.add_argument("--precision", type=parse_policy, default="bf16/f32")
    >>> parser.parse_args(["--precision", "16-mixed"]).precision
    get_policy('f16/f32')
"""

import argparse
import itertools
import re
from collections.abc import Callable
from typing import Any, TypeVar

from absl import flags

from mpjax._config_file import load
from mpjax._formats import Format, get_format
from mpjax._formats.typos import quoted
from mpjax._policy import PolicyLike, PrecisionPolicy, get_policy
from mpjax._policy.spellings import clean, is_option, with_commas

__all__ = [
    "DEFINE_policy",
    "load",
    "parse_bool",
    "parse_format",
    "parse_formats",
    "parse_policies",
    "parse_policy",
    "parse_shape",
]

# A flag belongs to the script that defines it, and shows in that script's --help.
flags.disclaim_key_flags()

_Value = TypeVar("_Value")
_MAX_LENGTH = 10_000
_BOOLEANS = {
    **dict.fromkeys(("yes", "y", "true", "t", "on", "1"), True),
    **dict.fromkeys(("no", "n", "false", "f", "off", "0"), False),
}


class _BadArgumentError(argparse.ArgumentTypeError, ValueError):
    """argparse shows this kind's message, and hides a plain ValueError's."""


def parse_policy(text: PolicyLike) -> PrecisionPolicy:
    """Reads a policy in any spelling that `get_policy` takes."""
    return _convert(get_policy, text)


def parse_format(text: str | Format) -> Format:
    """Reads a format by any name that `get_format` takes."""
    return _convert(get_format, clean(text) if isinstance(text, str) else text)


def parse_policies(text: str) -> tuple[PrecisionPolicy | None, ...]:
    """Reads a comma-separated sweep of policies, in which `none` gives `None`.

    Brackets and a trailing comma are allowed. Neighbouring `key=value` items are one jmp
    spelling, so put a semicolon between two such policies. An option belongs to the policy
    before it.

    Example:
        >>> parse_policies("(bf16/f32, none,)")
        (get_policy('bf16/f32'), None)
    """
    spellings: list[str] = []
    for group in with_commas(_unwrap(text)).removesuffix(";").split(";"):
        parts = _split(group, text)
        # Options that are followed by a jmp spelling are that one's.
        rest = list(itertools.dropwhile(is_option, parts))
        follows_policy = bool(spellings) and not (rest and "=" in rest[0])
        for is_jmp, run in itertools.groupby(parts, lambda item: "=" in item or is_option(item)):
            items = list(run)
            while follows_policy and items and is_option(items[0]):
                spellings[-1] += f",{items.pop(0)}"
            spellings += [",".join(items)] if is_jmp and items else items
            follows_policy = True
    return _sweep(parse_policy, spellings)


def parse_formats(text: str) -> tuple[Format | None, ...]:
    """Reads a comma-separated sweep of formats, in the manner of `parse_policies`.

    Example:
        >>> [str(format) for format in parse_formats("(fp16,bf16)")]
        ['f16', 'bf16']
    """
    return _sweep(parse_format, _split(_unwrap(text), text))


def parse_shape(text: str) -> tuple[int, ...]:
    """Reads positive sizes, always as a tuple.

    Example:
        >>> parse_shape("512"), parse_shape("512,1024")
        ((512,), (512, 1024))
    """
    sizes = _split(re.sub(r"(?<=[1-9])(0*) *x *", r"\1,", _unwrap(text)), text)
    # No leading zeros: "1,024" is more likely one number than the sizes 1 and 24.
    if not all(re.fullmatch(r"[1-9][0-9]{0,18}", size) for size in sizes):
        raise _BadArgumentError(
            f"{quoted(text)} is not a shape. Write positive whole numbers, such as '512' or "
            "'512,1024'."
        )
    return tuple(map(int, sizes))


def parse_bool(text: str | bool) -> bool:
    """Reads yes, y, true, t, on or 1, and their opposites, in any letter case."""
    word = "" if isinstance(text, list | dict) else clean(str(text)).lower()
    if word not in _BOOLEANS:
        raise _BadArgumentError(f"{quoted(text)} is neither yes nor no. Write 'yes' or 'no'.")
    return _BOOLEANS[word]


def DEFINE_policy(
    name: str, default: PolicyLike | None, help: str, **options: Any
) -> flags.FlagHolder:
    """Defines an absl flag whose value is a `PrecisionPolicy`.

    Example:
        >>> from absl import flags
        >>> values = flags.FlagValues()
        >>> precision = DEFINE_policy("precision", "off", "Compute/storage.", flag_values=values)
        >>> _ = values(["train.py", "--precision=bf16/f32"])
        >>> precision.value
        get_policy('bf16/f32')

    Args:
        name: The flag's name.
        default: Any spelling of a policy, or `None`.
        help: The flag's help text.
        **options: As for `absl.flags.DEFINE`, such as `required` and `flag_values`.
    """
    serializer: flags.ArgumentSerializer = flags.ArgumentSerializer()
    return flags.DEFINE(_PolicyParser(), name, default, help, serializer=serializer, **options)


class _PolicyParser(flags.ArgumentParser):
    syntactic_help = "a precision policy, such as bf16/f32"

    def parse(self, argument: PolicyLike) -> PrecisionPolicy:
        return get_policy(argument)

    def flag_type(self) -> str:
        return "precision policy"


def _convert(read: Callable[[Any], _Value], text: Any) -> _Value:
    try:
        return read(text)
    except ValueError as error:
        raise _BadArgumentError(str(error)) from None


def _sweep(read: Callable[[str], _Value], items: list[str]) -> tuple[_Value | None, ...]:
    return tuple(None if item.lower() == "none" else read(item) for item in items)


def _unwrap(text: str) -> str:
    bare = clean(str(text))
    if len(bare) > _MAX_LENGTH:
        raise _BadArgumentError(
            f"{quoted(bare)} has {len(bare):,} characters, and the limit is {_MAX_LENGTH:,}."
        )
    return bare[1:-1].strip() if bare[:1] + bare[-1:] in ("()", "[]") else bare


def _split(bare: str, text: str) -> list[str]:
    items = [item.strip().strip("'\"") for item in bare.strip().removesuffix(",").split(",")]
    if not all(items):
        raise _BadArgumentError(
            f"{quoted(text)} has an empty item. Put one comma between two values."
        )
    return items
