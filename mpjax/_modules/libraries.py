"""Telling whose model something is. An optional library that is not imported has made none."""

import sys
from typing import Any

from flax import linen, nnx

HAIKU_KINDS = (
    "Transformed",
    "TransformedWithState",
    "MultiTransformed",
    "MultiTransformedWithState",
)


def is_equinox(value: Any) -> bool:
    return isinstance(value, _classes("equinox", "Module"))


def is_equinox_state(value: Any) -> bool:
    return isinstance(value, _classes("equinox.nn", "State"))


def is_haiku(value: Any) -> bool:
    """Whether `value` is a pair of `init` and `apply` from one of Haiku's transforms."""
    return isinstance(value, _classes("haiku", *HAIKU_KINDS))


def is_haiku_module(value: Any) -> bool:
    return isinstance(value, _classes("haiku", "Module"))


def is_in_use(library: str) -> bool:
    return sys.modules.get(library) is not None


def module_classes() -> tuple[type, ...]:
    """The base classes of the modules that `wrap` takes."""
    return (linen.Module, nnx.Module, *_classes("equinox", "Module"))


def _classes(library: str, *names: str) -> tuple[type, ...]:
    return tuple(getattr(sys.modules[library], name) for name in names if is_in_use(library))
