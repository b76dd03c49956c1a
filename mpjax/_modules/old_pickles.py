"""The names in earlier releases' pickles that have moved since.

A pickle names each class and function by its module. So one that the fixtures in `tests/pickles/`
name either stays where it is, or gets a row here.
"""

import functools
import importlib
import sys
import types
from typing import Any

# For each module that `mpjax._modules` no longer has, where its names are now.
MOVED = {
    "equinox_module": {"_tagged_class": "equinox.module._tagged_class"},
    "linen_module": {"_placed_class": "linen.module._placed_class"},
    "nnx_frozen": {"FrozenParam": "nnx.frozen.FrozenParam"},
    "nnx_module": {"_routed_class": "nnx.module._routed_class", "_Seat": "placement.ModuleTag"},
}


def _find(moved: dict[str, str], name: str) -> Any:
    if name not in moved:
        raise AttributeError(name)
    module, _, new_name = moved[name].rpartition(".")
    return getattr(importlib.import_module(f"{__package__}.{module}"), new_name)


# `pickle.load` looks for a module nowhere else, and has no hook that a library could set.
for _old, _moved in MOVED.items():
    _module = types.ModuleType(f"{__package__}.{_old}")
    vars(_module)["__getattr__"] = functools.partial(_find, _moved)
    sys.modules[_module.__name__] = _module
