"""Telling weights from what is saved beside them, which stalls or underflows in 16 bits."""

import collections
import itertools
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

from mpjax._formats.tiles import words_of
from mpjax._policy.frozen_trees import by_name, is_frozen, is_parameter, is_part, name_of
from mpjax._policy.leaves import Name

MAX_NAME_LENGTH = 1024
MAX_NAME_PARTS = 128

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
    r"|(running|moving)_.*|average|summed_variance|(.*_)?cluster_size|embed_avg|weight_u"
    r"|cached_(key|value)|(max_)?exp_(avg_sq|inf)|(square|grad)_avg|acc_delta"
)
_PROGRESS = re.compile(r"(.*_)?(steps?|epoch|rngs?)|(p?rng_)?key|iteration")
_HOLDS_STATE = re.compile(r"hyper_?param(eter)?s|param_groups|(mean|var)_ema|acc_grads")
_STATE = re.compile(r"((model|net|network|bn)_)?states?|buffers|stats")
_SCALE = re.compile(r"(.*_)?(scales?|scb|absmax|zeros?|zero_point)(_.*)?")
# The fields of optax's states, which follow a link's number in a chain.
_IN_A_CHAIN = re.compile(r"mu|nu|nu_max|trace|sum_of_squares|e_[gx]|v_(row|col)|ema")
_BITSANDBYTES = {"absmax", "quant_map", "quant_state"}
_MOMENTS = {"mu": "nu", "nu": "mu", "m": "v", "v": "m"}
# NNX saves them beside a BatchNorm's parameters.
_STATISTICS_OF_A_LAYER = (("mean", "var"), ("mean", "variance"), ("mean", "std"), ("u0", "sigma"))
_OPTAX_STATES = {
    kind._fields
    for module in (optax, optax.contrib, optax.schedules, optax.transforms)
    for name, kind in vars(module).items()
    if name.endswith("State") and hasattr(kind, "_fields")
}
_OTHER_STATES = (
    "count nu",  # optax does not export the classes of these six.
    "max_dist grad_sum_of_squares init_params",
    "is_initial_step previous_gradient",
    "micro_step ready avg_grad",
    "micro_step ready mean_grads sum_sq_diff_grads",
    "count ema_decay mean_grads_ema variance_grads_ema",
    "count grad_acc",  # optax.ApplyEvery
    "counter hidden average",  # hk.ExponentialMovingAverage
    "fin_steps scale",  # Flax's DynamicScale
    "count total",  # nnx.metrics.Average
)
_FIELDS = frozenset(map(frozenset, (*_OPTAX_STATES, *map(str.split, _OTHER_STATES)))) - {
    frozenset({"key"})  # Attention has one too.
}


def check_names(names: Iterable[Name]) -> None:
    """Raises `ValueError` for a name far beyond any model's, which would be slow to judge."""
    for name in names:
        text = "/".join(name)
        if len(text) > MAX_NAME_LENGTH or len(words_of(name)) > MAX_NAME_PARTS:
            raise ValueError(
                f"The tensor name that starts {text[:40]!r} is too long: the limit is "
                f"{MAX_NAME_LENGTH:,} characters, in {MAX_NAME_PARTS} parts."
            )


def is_table(path: Name) -> bool:
    """Whether a model's parameter has the usual name of a table, a statistic or a scale."""
    return _NO_WEIGHT.fullmatch(path_of(path)[-1].lower()) is not None


def path_of(name: Name) -> Name:
    """The same whether it was saved flat or nested, and with or without Flax's box."""
    words = words_of(name)
    return words[:-1] if words[-1:] in (("value",), ("raw_value",)) else words


def optimizers_among(paths: Collection[Name]) -> list[Name]:
    """Where the states of `mpjax.optimizer` stand, whatever they were saved as."""
    roots = (path[:-1] for path in paths if path[-1:] == ("rounding_step",))
    return [root for root in roots if (*root, "scaling", "version") in paths]


def non_weights_in(tree: Any) -> set[Name]:
    """`find_non_weights` for a tree, by the names of `by_name`. NNX variables go by type too."""
    dtypes = {
        name: np.dtype(np.float32) if is_frozen(node) else leaf.dtype
        for name, node in by_name(tree).items()
        for leaf in jax.tree.leaves(node)
        if isinstance(getattr(leaf, "dtype", None), np.dtype)
    }
    declared, state = set[Name](), set[Name]()
    for path, node in jax.tree.leaves_with_path(tree, lambda x: isinstance(x, nnx.Variable)):
        if isinstance(node, nnx.Variable):
            names = declared if isinstance(node, nnx.Param) else state
            held = jax.tree.leaves_with_path(node, is_parameter)
            names.update(name_of(path + inner) for inner, _ in held)
    return find_non_weights(dtypes, declared) | state


def find_non_weights(dtypes: Mapping[Name, Any], declared: Collection[Name] = ()) -> set[Name]:
    """Those of the tensors that are no weights. `declared` ones are known to be parameters."""
    paths = {name: path_of(name) for name in dtypes}
    known = set(paths.values())
    children = _children(known)
    states = {node for node, keys in children.items() if _is_state(keys)}
    states.update(optimizers_among(known))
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
        # A state's own path is that of its field `value`.
        if path in states or (path and _NOT_LEARNT.fullmatch(path[-1].lower())):
            return True
        for depth, key in enumerate(path):
            above, below = path[:depth], path[depth + 1 :]
            beside = children[above]
            if above in states or above in codes:
                return True
            if "params" in beside:
                return key != "params"
            if _HOLDS_STATE.fullmatch(key) or (key == "wide" and "loss_scale" in beside):
                return True
            if above[-1:] and above[-1].isdecimal() and _IN_A_CHAIN.fullmatch(key):
                return True
            if above and beside == {"init"} and _is_nameless(below):  # An eqx.nn.StateIndex.
                return True
            if _STATE.fullmatch(key) and not beside.isdisjoint(("model", "weights")):
                return "params" not in below
            if (*above, _MOMENTS.get(key), *below) in known:
                return True
        return any(
            path[-1:] == (one,) and (*path[:-1], other) in known
            for pair in _STATISTICS_OF_A_LAYER
            for one, other in (pair, pair[::-1])
        )

    found = set(filter(is_no_weight, dtypes))
    return found | _equinox_state({name: paths[name] for name in paths.keys() - found})


def find_training_state(dtypes: Mapping[Name, Any]) -> set[Name]:
    """Those that only training reads: optimizers' states, counts of steps, and random keys."""
    paths = {name: path_of(name) for name in dtypes}
    children = _children(paths.values())
    # Haiku's statistics are moving averages, which the model needs.
    roots = {node for node, keys in children.items() if _is_state(keys) and "hidden" not in keys}
    roots.update(optimizers_among(set(paths.values())))

    def is_for_training(name: Name) -> bool:
        path = paths[name]
        outer = list(itertools.takewhile(lambda word: word != "params", path))
        if any(word == "rngs" or re.fullmatch(_OPTIMIZER, word.lower()) for word in outer):
            return True
        if any(path[:depth] in roots for depth in range(len(outer))):
            return True
        # A float may be learned, as the `log_step` of a state space is.
        is_count = dtypes[name].kind in "iu" and len(outer) == len(path)
        return is_count and any(map(_PROGRESS.fullmatch, outer[-1:]))

    return set(filter(is_for_training, find_non_weights(dtypes)))


def _children(paths: Iterable[Name]) -> dict[Name, set[str]]:
    children = collections.defaultdict(set)
    for path in paths:
        for depth, key in enumerate(path):
            children[path[:depth]].add(key)
    return children


def _is_state(keys: set[str]) -> bool:
    """Whether these are a known state's fields, some of which may have held no array.

    One or two plain words, such as `params` and `count`, say too little unless they are all.
    """
    is_telling = len(keys) > 2 or any("_" in key for key in keys)
    return keys in _FIELDS or (is_telling and any(keys <= fields for fields in _FIELDS))


def _equinox_state(paths: Mapping[Name, Name]) -> set[Name]:
    """An `eqx.nn.State` numbers its arrays. It is known by standing beside a model with names."""

    def is_numbered(path: Name) -> bool:
        return len(path) > 1 and _is_nameless(path[1:])

    named = {path[0] for path in paths.values() if not _is_nameless(path[1:])}
    return {
        name
        for name, path in paths.items()
        if named and is_numbered(path) and path[0] not in named
        if _STATE.fullmatch(path[0]) or (path[0].isdecimal() and "0" in named)
    }


def _is_nameless(path: Name) -> bool:
    return all(map(str.isdecimal, path))


def _holds_codes(path: Name, dtype: Any) -> bool:
    """GPTQ and AWQ pack theirs into 32-bit words."""
    return (dtype.itemsize == 1 and dtype.kind != "b") or path[-1:] == ("qweight",)


def find_quantized(dtypes: Mapping[Name, Any]) -> dict[Name, str]:
    """The tensors that another tool has quantized, each with the name of its format."""
    paths = {name: path_of(name) for name in dtypes}
    known = set(paths.values())
    # bitsandbytes may pack its 4-bit codes into a tensor of any dtype.
    packed = {path[:i] for path in known for i, word in enumerate(path) if word in _BITSANDBYTES}
    packed &= known

    def format_of(path: Name, dtype: Any) -> str | None:
        is_packed = any(path[:end] in packed for end in range(len(path) + 1))
        if is_packed or (path[-1] == "weight" and (*path[:-1], "SCB") in known):
            return "bitsandbytes"
        if path[-1] == "qweight":
            return "GPTQ or AWQ"
        if dtype.name.startswith("float8"):
            return "fp8"
        is_weight = path[-1] in ("weight", "kernel") or path[-1].endswith(("_packed", "_blocks"))
        is_codes = dtype.kind in "iu" or dtype.itemsize == 1
        return "8-bit or 4-bit codes" if is_weight and is_codes else None

    state = find_training_state(dtypes)  # Our own compensation and moments may be integers.
    formats = {
        name: format_of(path, dtypes[name])
        for name, path in paths.items()
        if path and not is_part(path[-1]) and name not in state
    }
    return {name: each for name, each in formats.items() if each}
