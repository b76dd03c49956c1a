"""The name that a mistyped one stands for, and never one that only looks like it."""

import difflib
import re
import reprlib
from collections.abc import Collection

_WIDTHS = frozenset(("2", "4", "6", "8", "16", "32", "64", "128"))
_SHOWN = 200


def quoted(value: object) -> str:
    """`repr(value)` for a message: short and quick, however large the value is."""
    short = reprlib.Repr()
    short.maxlevel, short.maxstring, short.maxother = 2, _SHOWN, _SHOWN
    try:
        text = short.repr(value)
    except ValueError:  # Python prints no integer of thousands of digits.
        text = f"<{type(value).__name__}>"
    return text if len(text) <= _SHOWN else f"{text[:_SHOWN]}..."


def corrected(word: str, known: Collection[str], cutoff: float = 0.6) -> str | None:
    """The nearest by letters, of the names that say all that `word` does."""
    # Further letters are meant.
    names = [name for name in known if len(word) <= len(name) + 1]
    names = [name for name in names if _may_mean(word.lower(), name.lower())]
    if not names:
        return None
    # Two swapped letters, as in "fb16", are as near to another format by edit distance.
    swapped = [name for name in names if sorted(name) == sorted(word)]
    return next(iter(swapped or difflib.get_close_matches(word, names, 1, cutoff)), None)


def _may_mean(word: str, name: str) -> bool:
    """A number of bits, a layout and a kind of number are meant, not slips."""
    bits, layout, kind = (
        [re.findall(part, text)[:1] for text in (word, name)] for part in (r"\d+", r"e\dm\d", "int")
    )
    # A slip keeps a digit, as 61 does of 16, or drops the last. The 3 of "int3" is meant.
    own, other = ("".join(each) for each in bits)
    is_near = not set(own).isdisjoint(other) if own[1:] else name.startswith(word)
    is_slip = is_near or not (own and other)
    keeps_bits = bits[0] == bits[1] or (is_slip and _WIDTHS.isdisjoint(bits[0]))
    keeps_kind = kind[0] == kind[1] or not (kind[0] or re.match(r"b?f(p|loat)?\d", word))
    return keeps_bits and keeps_kind and layout[0] == layout[1]
