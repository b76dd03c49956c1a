"""Figures and paths as a report spells them."""

import math
from collections.abc import Collection


def label(path: str) -> str:
    return path or "(model)"


def listed(paths: Collection[str]) -> str:
    names = [repr(path) if path else "the model itself" for path in sorted(paths)]
    if len(names) > 3:
        names[2:] = [f"{len(names) - 2} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def percent(share: float) -> str:
    """In at most five characters. It says 0% and 100% only of none and all."""
    if not math.isfinite(share):
        return "inf"
    if share >= 10:
        return ">999%"
    if 0.995 <= share < 1:
        return ">99%"
    if 0 < share < 0.0095:
        return "<.01%" if share < 0.0001 else f"{100 * share:.2f}%"
    return f"{100 * share:.1f}%" if 0 < share < 0.0995 else f"{100 * share:.0f}%"


def power(value: float) -> str:
    """As Python would take it, with a power of two as one."""
    fraction, exponent = math.frexp(value)
    return f"2**{exponent - 1}" if fraction == 0.5 and value != 1 else f"{value:g}"


def amount(count: float, unit: str) -> str:
    """Such as `1.2MB`, in powers of 1000."""
    prefixes = ["", *"kMGTPE"]
    while count >= 999.5 and len(prefixes) > 1:
        count, prefixes = count / 1000, prefixes[1:]
    digits = 1 if prefixes[0] and count < 9.95 else 0
    return f"{count:.{digits}f}{prefixes[0]}{unit}"
