"""The options that a policy may carry after a comma, as in `"bf16/bf16,state=int8"`."""

import difflib
import types
from collections.abc import Iterable
from typing import TypeAlias

# Those that differ from their defaults, in order of name.
Options: TypeAlias = tuple[tuple[str, str], ...]

# Each option's values, with its default first.
CHOICES = types.MappingProxyType(
    {
        "fuse": ("on", "off"),
        "grads": ("wide", "bf16"),
        "rounding": ("compensated", "stochastic", "nearest"),
        "saved": ("default", "int8"),
        "state": ("wide", "bf16", "int8"),
        "stream": ("wide", "bf16"),
    }
)
OF_THE_OPTIMIZER = frozenset({"rounding", "state"})
_SYNONYMS = {"bfloat16": "bf16"}


def read_options(items: Iterable[str]) -> Options:
    """Reads `name=value` items, which are in lower case."""
    given: dict[str, str] = {}
    for item in items:
        name, _, value = (word.strip() for word in item.partition("="))
        if name not in CHOICES:
            raise ValueError(f"{name!r} is not an option. {_suggest(name, value)}")
        if name in given:
            raise ValueError(f"it sets {name} twice. Keep one.")
        given[name] = _SYNONYMS.get(value, value)
        if given[name] not in CHOICES[name]:
            raise ValueError(
                f"{name} takes {' or '.join(CHOICES[name])}, not {value!r}. {_suggest(name, value)}"
            )
    return tuple(sorted(item for item in given.items() if item[1] != CHOICES[item[0]][0]))


def spell(options: Options) -> str:
    return "".join(f",{name}={value}" for name, value in options)


def _suggest(name: str, value: str) -> str:
    names = [name] if name in CHOICES else CHOICES
    known = [f"{each}={choice}" for each in names for choice in CHOICES[each][1:]]
    (nearest,) = difflib.get_close_matches(f"{name}={value}", known, n=1, cutoff=0)
    return f"Did you mean {nearest!r}?"
