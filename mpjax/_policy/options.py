"""The options that a policy may carry after a comma, as in `"bf16/bf16,state=int8"`."""

import re
import types
from collections.abc import Iterable
from typing import TypeAlias

from mpjax._formats.typos import corrected

# Those that differ from their defaults, in order of name.
Options: TypeAlias = tuple[tuple[str, str], ...]

# Each option's values, with its default first. A budget is a number, and has no default.
CHOICES = types.MappingProxyType(
    {
        "budget": ("0 to 1",),
        "fuse": ("on", "off"),
        "grads": ("wide", "bf16"),
        "rounding": ("compensated", "stochastic", "nearest"),
        "saved": ("default", "wide", "int8"),
        "state": ("wide", "bf16", "int8"),
        "stream": ("wide", "bf16"),
    }
)
LEAN = "lean"
OF_LEAN = {
    **{"saved": "int8", "grads": "bf16", "stream": "bf16"},
    **{"state": "int8", "rounding": "stochastic"},
}
OF_THE_WHOLE_MODEL = frozenset({"budget", "rounding", "state"})
OF_AN_OPTIMIZER = re.compile(r"optim|adam|lion|moment|mu_dtype")
_SYNONYMS = {"bfloat16": "bf16"}
# What other tools write for a value, and those of ours that may mean the same.
_MEANT = {
    "true|yes|1": ("on",),
    "false|no|0": ("off",),
    "(fp?|float)?32|full|none|default|wide": ("wide",),
    r"(.*\D)?8.?bits?(_.*)?|i?8": ("int8",),
    "kahan": ("compensated",),
    "sr": ("stochastic",),
    "rtn|rne|nearest.even": ("nearest",),
}


def read_options(items: Iterable[str]) -> Options:
    """Reads `name=value` items and the word `lean`, which are in lower case."""
    implied: dict[str, str] = {}
    given: dict[str, str] = {}
    for item in items:
        if item == LEAN:
            implied = OF_LEAN
            continue
        name, _, value = (word.strip() for word in item.partition("="))
        if name not in CHOICES:
            raise ValueError(f"{name!r} is not an option. {_advice(name, value)}")
        if name in given:
            raise ValueError(f"it sets {name} twice. Keep one.")
        given[name] = _read_budget(value) if name == "budget" else _read_choice(name, value)
    options = (implied | given).items()
    return tuple(sorted(item for item in options if item[1] != CHOICES[item[0]][0]))


def _read_choice(name: str, value: str) -> str:
    if (choice := _SYNONYMS.get(value, value)) not in CHOICES[name]:
        meant = value_meant(name, value)
        hint = f" Did you mean '{name}={meant}'?" if meant else ""
        raise ValueError(f"{name} takes {' or '.join(CHOICES[name])}, not {value!r}.{hint}")
    return choice


def _read_budget(value: str) -> str:
    """Returns the shortest spelling of a share, so that equal budgets make equal policies."""
    if re.fullmatch(r"(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", value) and float(value) <= 1:
        return repr(float(value)).removesuffix(".0")
    is_size = re.fullmatch(r"[\d.]+\s*[kmgt]i?b?", value)
    hint = " For a number of bytes, call mpjax.fit_memory." if is_size else ""
    raise ValueError(f"budget takes a number from 0 to 1, as in 'budget=0.5', not {value!r}.{hint}")


def spell(options: Options) -> str:
    return "".join(f",{name}={value}" for name, value in options)


def value_meant(name: str, value: str) -> str | None:
    """The option's value that means the same as a mistyped one, or as another tool's."""
    if value in ("f16", "fp16", "float16"):  # Another format, one letter from bf16.
        return None
    same = (each for theirs, ours in _MEANT.items() if re.fullmatch(theirs, value) for each in ours)
    nearest = corrected(_SYNONYMS.get(value, value), CHOICES[name], cutoff=0.7)
    return next((each for each in same if each in CHOICES[name]), nearest)


def _advice(name: str, value: str) -> str:
    if "loss_scal" in name:
        return "The loss scale is a keyword of mpjax.optimizer, and is dynamic under f16 by itself."
    if name == LEAN or (not value and corrected(name, [LEAN], cutoff=0.75)):
        return f"Did you mean the word '{LEAN}', by itself?"
    if re.search("remat|checkpoint|memory", name) or corrected(name, ["budget"], cutoff=0.75):
        return "Memory is traded for time by 'budget=0' to 'budget=1', or by mpjax.fit_memory."
    if "stochastic" in name and value in ("", "true", "yes", "on", "1"):
        return "Did you mean 'rounding=stochastic'?"
    words = re.sub(r"_?dtype$|(?<=grad)ients?", "", name)
    ours = "state" if OF_AN_OPTIMIZER.search(name) else corrected(words, CHOICES, cutoff=0.75)
    if ours and (meant := value_meant(ours, value or name)):
        return f"Did you mean '{ours}={meant}'?"
    listed = (f"{each}={'|'.join(CHOICES[each])}" for each in ([ours] if ours else CHOICES))
    return f"There is {', '.join(listed)}."
