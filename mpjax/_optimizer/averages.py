"""Noticing what 16-bit weights spoil: averages of them, and optimizers that read their path."""

import re
import warnings

import jax
from jax.tree_util import GetAttrKey, keystr

from mpjax._optimizer.grid import is_16_bit
from mpjax._optimizer.moments import is_optax_state
from mpjax._optimizer.state import Tree
from mpjax._policy.leaves import names_on

_AVERAGE = re.compile(
    r"(.*_)?(ema|swa|polyak|averaged?|avg|slow|target)(_(params|weights|model|network))?"
)
# These take their step size from how far the weights have moved, which rounding falsifies.
_READING_THE_WEIGHTS = {
    "MechanicState": "mechanize",
    "DoGState": "dog",
    "DoWGState": "dowg",
    "ProdigyState": "prodigy",
    "ScheduleFreeState": "schedule_free",
    "COCOBState": "cocob",
}


def warn_of_narrow_averages(holder: Tree) -> None:
    """`holder` is an optimizer's state, or what holds one, such as a `TrainState`."""
    for path, leaf in jax.tree.leaves_with_path(holder):
        if not is_16_bit(getattr(leaf, "dtype", None)):
            continue
        # Below these the names are a model's own, and `exp_avg` is a moment.
        fields = [key for key in path[:1] if not isinstance(key, GetAttrKey)]
        fields += [key for key in path if isinstance(key, GetAttrKey)]
        names = list(names_on(fields))
        if "exp_avg" not in names and (any(map(_AVERAGE.fullmatch, names)) or names[-1:] == ["z"]):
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
    """For 16-bit weights that keep no compensation."""
    for node in jax.tree.leaves(inner_state, is_leaf=_reads_the_weights):
        if _reads_the_weights(node):
            warnings.warn(
                f"optax.contrib.{_READING_THE_WEIGHTS[type(node).__name__]} reads its progress "
                f"from the weights, and rounding={rounding} hides or swamps it, so training may "
                "stall or diverge. Leave rounding at its default, compensated.",
                stacklevel=2,
            )


def _reads_the_weights(node: object) -> bool:
    return is_optax_state(node) and type(node).__name__ in _READING_THE_WEIGHTS
