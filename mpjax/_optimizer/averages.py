"""Noticing what 16-bit weights spoil: averages of them, and optimizers that read their path."""

import itertools
import re
import warnings

import jax
from jax.tree_util import GetAttrKey, keystr

from mpjax._optimizer.grid import is_16_bit
from mpjax._optimizer.moments import MOMENT_NAMES, is_optax_state
from mpjax._optimizer.state import Tree
from mpjax._policy.leaves import names_on

# Schedule-free optimizers call theirs `z`.
_AVERAGE = re.compile(
    r"(.*_)?(ema|swa|polyak|averaged?|avg|slow|target)(_(params|weights|model|network))?|z"
)
# Beneath these fields, attributes are a model's own.
_NO_AVERAGE = {"params", "model", *MOMENT_NAMES}
# These take their step size from how far the weights have moved. Nearest rounding drops their tiny
# first steps, and Mechanic divides the noise of stochastic rounding by a tiny scale.
_MISLED_BY = {
    "MechanicState": ("nearest", "stochastic"),
    "DoGState": ("nearest",),
    "DoWGState": ("nearest",),
    "ProdigyState": ("nearest",),
}


def warn_of_narrow_averages(holder: Tree) -> None:
    """`holder` is an optimizer's state, or what holds one, such as a `TrainState`."""
    for path, leaf in jax.tree.leaves_with_path(holder):
        if not is_16_bit(getattr(leaf, "dtype", None)):
            continue
        # Dictionary keys further down are a model's own names.
        fields = [key for key in path[:1] if not isinstance(key, GetAttrKey)]
        fields += [key for key in path if isinstance(key, GetAttrKey)]
        names = itertools.takewhile(lambda name: name not in _NO_AVERAGE, names_on(fields))
        if any(map(_AVERAGE.fullmatch, names)):
            warnings.warn(
                f"{keystr(path).lstrip('.')} is {leaf.dtype}. If it is a running average, it "
                "stalls, since each step is less than its last place. Start it from "
                "mpjax.master_weights(params), and move it towards "
                "mpjax.master_weights(params, opt_state). Put an optax transformation that "
                "averages inside mpjax.optimizer, with no 16-bit dtype of its own.",
                stacklevel=4,
            )
            return


def warn_if_misled_by_rounding(inner_state: Tree, rounding: str) -> None:
    def is_misled(node: object) -> bool:
        return is_optax_state(node) and rounding in _MISLED_BY.get(type(node).__name__, ())

    for state in filter(is_misled, jax.tree.leaves(inner_state, is_leaf=is_misled)):
        warnings.warn(
            f"{type(state).__name__.removesuffix('State')} takes its step size from how far the "
            f"weights have moved, which rounding={rounding} falsifies, so training may stall or "
            "diverge. Leave rounding at its default, compensated.",
            stacklevel=2,
        )
