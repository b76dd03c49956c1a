"""What earlier releases' pickles of wrapped and frozen models name, under their old paths."""

import importlib
import sys
from typing import Any

_MOVED = {
    "FrozenParam": ("nnx.frozen", "FrozenParam"),
    "_Seat": ("placement", "ModuleTag"),
    "_routed_class": ("nnx.module", "_routed_class"),
    "_placed_class": ("linen.module", "_placed_class"),
    "_tagged_class": ("equinox.module", "_tagged_class"),
}


def __getattr__(name: str) -> Any:
    if name not in _MOVED:
        raise AttributeError(name)
    module, new_name = _MOVED[name]
    return getattr(importlib.import_module(f"mpjax._modules.{module}"), new_name)


for _old in ("nnx_frozen", "nnx_module", "linen_module", "equinox_module"):
    sys.modules[f"mpjax._modules.{_old}"] = sys.modules[__name__]
