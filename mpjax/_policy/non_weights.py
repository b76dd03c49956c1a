"""Telling weights from what is saved beside them, which stalls or underflows in 16 bits."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from mpjax._policy.frozen import is_part

Name = tuple[str, ...]

_STATISTICS = r"batch_stats|running_(mean|var)|moving_(mean|var|variance)"
_OPTIMIZER = (
    r"opt_?states?|optim(izer)?(_states?|_state_dict)?|exp_avg(_sq)?|momentum_buffer|adam_[mv]"
)
# The angles of rotary positions: an error of one part in 256 is radians at a late position.
_TABLES = r"(.*_)?inv_freqs?|freqs?(_cis|_cos|_sin)?|(cos|sin)_cached|cached_(cos|sin)|timescales?"
_OF_QUANTIZED = (
    r"(weight|input|kernel|output_grad)_scale(_inv|_2)?|.*amax(_history)?|_overwrite_with_gradient"
)
_NO_WEIGHT = re.compile(f"{_STATISTICS}|{_OPTIMIZER}|{_TABLES}|{_OF_QUANTIZED}")
_SCALE = re.compile(r"(.*_)?(scales?|scb|absmax|zeros?|zero_point)(_.*)?")
# NNX saves a BatchNorm's statistics beside its parameters. The others are Adam's moments.
_TWINS = {
    a: b for pair in [("mean", "var"), ("mu", "nu"), ("m", "v")] for a, b in (pair, pair[::-1])
}


def find_non_weights(dtypes: Mapping[Name, Any], declared: Collection[Name] = ()) -> set[Name]:
    """Those of the tensors that are no weights. `declared` ones are known to be parameters."""
    with_collections = {
        name[:i] for name in dtypes for i, key in enumerate(name[:-1]) if key == "params"
    }
    quantized = {
        name[:-1] for name, dtype in dtypes.items() if dtype.itemsize == 1 and dtype.kind != "b"
    }
    scales = {name for name in dtypes if name and _SCALE.fullmatch(name[-1].lower())}
    scales = {name for name in scales if name[:-1] in quantized}
    scaled = {name[:-1] for name in scales}

    def is_no_weight(name: Name) -> bool:
        if name in scales or any(is_part(key) or _NO_WEIGHT.fullmatch(key.lower()) for key in name):
            return True
        if name[:-1] in scaled and dtypes[name].itemsize == 1:
            return True
        if name in declared:
            return False
        for depth, key in enumerate(name):
            if name[:depth] in with_collections:
                return key != "params"
            if key in _TWINS and (*name[:depth], _TWINS[key], *name[depth + 1 :]) in dtypes:
                return True
        return False

    return set(filter(is_no_weight, dtypes))
