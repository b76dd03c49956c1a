"""Telling weights from what is saved beside them, which stalls or underflows in 16 bits."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from mpjax._formats.tiles import words_of
from mpjax._policy.frozen import is_part

Name = tuple[str, ...]

_STATISTICS = r"batch_stats|running_(mean|var)|moving_(mean|var|variance)"
_OPTIMIZER = (
    r"(inner_)?opt_?states?|inner_states?|optim(izer)?(_states?|_state_dict)?"
    r"|exp_avg(_sq)?|momentum_buffer|adam_[mv]|loss_scale"
)
# The angles of rotary positions: an error of one part in 256 is radians at a late position.
_TABLES = r"(.*_)?inv_freqs?|freqs?(_cis|_cos|_sin)?|(cos|sin)_cached|cached_(cos|sin)|timescales?"
_OF_QUANTIZED = (
    r"(weight|input|kernel|output_grad|[kv])_scale(_inv|_2)?|(.*_)?amax(_history)?"
    r"|_overwrite_with_gradient"
)
_NO_WEIGHT = re.compile(f"{_STATISTICS}|{_OPTIMIZER}|{_TABLES}|{_OF_QUANTIZED}")
# Tables and counters, which only a tensor's own name tells: a layer may be called `step` too.
_NOT_LEARNT = re.compile(
    r"(.*_)?(ids|indices|steps?|count|epoch|timesteps|sigmas|alphas_(cumprod|bar)(_.*)?)"
    r"|alphas|betas|posterior_(variance|log_variance_clipped|mean_coef\d)"
    r"|num_(updates|batches_tracked)|iteration|lr|learning_rate"
)
_SCALE = re.compile(r"(.*_)?(scales?|scb|absmax|zeros?|zero_point)(_.*)?")
# The fields of optax's states, which follow a link's number in a chain.
_IN_A_CHAIN = re.compile(r"mu|nu|nu_max|trace|sum_of_squares|e_[gx]|v_(row|col)|ema")
_MOMENTS = {"mu": "nu", "nu": "mu", "m": "v", "v": "m"}
_STATISTIC = {"mean": "var", "var": "mean"}  # NNX saves them beside a BatchNorm's parameters.


def is_table(path: Name) -> bool:
    """Whether a model's parameter has the usual name of a table, a statistic or a scale."""
    return _NO_WEIGHT.fullmatch(path_of(path)[-1].lower()) is not None


def path_of(name: Name) -> Name:
    """The same whether it was saved flat or nested, and with or without Flax's box."""
    words = words_of(name)
    return words[:-1] if words[-1:] == ("value",) else words


def optimizers_among(paths: Collection[Name]) -> list[Name]:
    """Where the states of `mpjax.optimizer` stand, whatever they were saved as."""
    roots = (path[:-1] for path in paths if path[-1:] == ("rounding_step",))
    return [root for root in roots if (*root, "scaling", "version") in paths]


def find_non_weights(dtypes: Mapping[Name, Any], declared: Collection[Name] = ()) -> set[Name]:
    """Those of the tensors that are no weights. `declared` ones are known to be parameters."""
    paths = {name: path_of(name) for name in dtypes}
    known = set(paths.values())
    with_collections = {path[:i] for path in known for i, key in enumerate(path) if key == "params"}
    ours = optimizers_among(known)
    codes = {paths[name] for name, dtype in dtypes.items() if _holds_codes(paths[name], dtype)}
    quantized = {path[:-1] for path in codes}
    scales = {p for p in known if p and p[:-1] in quantized and _SCALE.fullmatch(p[-1].lower())}
    scaled = {path[:-1] for path in scales}

    def is_no_weight(name: Name) -> bool:
        path = paths[name]
        if any(is_part(key) or _NO_WEIGHT.fullmatch(key.lower()) for key in path):
            return True
        if path in scales or (path in codes and path[:-1] in scaled):
            return True
        if name in declared:
            return False
        if path and _NOT_LEARNT.fullmatch(path[-1].lower()):
            return True
        for depth, key in enumerate(path):
            above, below = path[:depth], path[depth + 1 :]
            if above in ours or above in codes:
                return True
            if above in with_collections:
                return key != "params"
            if above[-1:] and above[-1].isdecimal() and _IN_A_CHAIN.fullmatch(key):
                return True
            twin = _MOMENTS.get(key) or (None if below else _STATISTIC.get(key))
            if (*above, twin, *below) in known:
                return True
        return False

    return set(filter(is_no_weight, dtypes))


def _holds_codes(path: Name, dtype: Any) -> bool:
    """GPTQ and AWQ pack theirs into 32-bit words."""
    return (dtype.itemsize == 1 and dtype.kind != "b") or path[-1:] == ("qweight",)
