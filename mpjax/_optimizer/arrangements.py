"""Refuses what cannot train: the neighbours of our transformation that defeat it."""

import collections
import itertools
import re
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.tree_util import GetAttrKey, keystr

from mpjax._optimizer.grid import is_16_bit
from mpjax._optimizer.guard import is_inexact
from mpjax._optimizer.moments import MOMENT_NAMES, is_optax_state
from mpjax._optimizer.search import find_state
from mpjax._optimizer.state import OptimizerState, ScaleState, Tree, is_ours, scale_state
from mpjax._policy.leaves import names_on

_MOVE_IT_INSIDE = "Move it inside: mpjax.optimizer(optax.chain(...), policy)."
_AROUND = {
    optax.MultiStepsState: (
        "optax.MultiSteps is around mpjax's transformation. Its buffer keeps an overflow's NaN for "
        "good, so training would stop at the first one. Put it inside: "
        "mpjax.optimizer(optax.MultiSteps(inner, k), policy)."
    ),
    optax.ApplyIfFiniteState: (
        "optax.apply_if_finite is around mpjax's transformation. It hides each overflow, so the "
        "loss scale could not back off. Remove it: mpjax.optimizer skips such steps itself."
    ),
}
# Plain factors, which bf16 changes by 0.4% at most. A decay rate's distance from 1 may vanish.
_BEARS_BF16 = re.compile(
    r"(.*_)?(lr|learning_rate|step_size|weight_decay|wd|norm|eps)|rate|(.*_)?clip.*"
)
# Schedule-free optimizers call theirs `z`.
_AVERAGE = re.compile(
    r"(.*_)?(ema|swa|polyak|averaged?|avg|slow|target)(_(params|weights|model|network))?|z"
)
# Beneath these fields, attributes are a model's own.
_NO_AVERAGE = {"params", "model", *MOMENT_NAMES}


def check_arrangement(opt_state: Tree, differentiated: Tree = ()) -> None:
    """Raises if `opt_state` shows an arrangement that cannot train.

    A state with no compensation does not show that its weights have 16 bits. `differentiated` may.
    """
    ours = find_state(opt_state)
    is_scaled = scale_state(ours).skipped is not None
    rounds = isinstance(ours, OptimizerState) and (
        ours.residual is not None
        or any(_may_be_a_narrow_weight(x, ours) for x in jax.tree.leaves(differentiated))
    )
    _refuse_narrow_averages(opt_state, ours)
    for holder, before, after in _holders(opt_state):
        if is_scaled and type(holder) in _AROUND:
            raise ValueError(_AROUND[type(holder)])
        if is_optax_state(holder):
            _refuse_narrow_hyperparameters(getattr(holder, "hyperparams", {}))
        if type(holder) not in (tuple, collections.OrderedDict):  # `chain` and `named_chain`.
            continue
        if is_scaled and (spoilt := list(filter(_keeps_or_hides_nan, _links(before)))):
            raise ValueError(
                f"{type(spoilt[0]).__name__} comes before mpjax's transformation in the chain, "
                f"where it would keep or hide an overflow's NaN. {_MOVE_IT_INSIDE}"
            )
        if rounds and any(not isinstance(link, optax.ZeroNansState) for link in _links(after)):
            raise ValueError(
                "Something follows mpjax.optimizer in the chain, and would change updates that are "
                f"already rounded to 16-bit weights, which then lose them. {_MOVE_IT_INSIDE}"
            )


def _may_be_a_narrow_weight(leaf: Any, ours: OptimizerState | ScaleState) -> bool:
    """Whether it has 16 bits, unless the state's shapes show that nothing like it trains."""
    if not is_16_bit(getattr(leaf, "dtype", None)):
        return False
    shapes = {x.shape for x in jax.tree.leaves(ours) if getattr(x, "ndim", 0)}
    return not shapes or leaf.shape in shapes


def _refuse_narrow_averages(holder: Tree, ours: OptimizerState | ScaleState) -> None:
    """What is inside our state has 16 bits only if its author asked for them."""
    for path, leaf in jax.tree.leaves_with_path(holder, is_ours):
        # Dictionary keys further down are a model's own names.
        fields = [key for key in path[:1] if not isinstance(key, GetAttrKey)]
        fields += [key for key in path if isinstance(key, GetAttrKey)]
        names = itertools.takewhile(lambda name: name not in _NO_AVERAGE, names_on(fields))
        if any(map(_AVERAGE.fullmatch, names)) and _may_be_a_narrow_weight(leaf, ours):
            raise ValueError(
                f"{keystr(path).lstrip('.')} is {leaf.dtype}, in which a running average stalls, "
                "since each step is less than its last place. Start it from "
                "mpjax.master_weights(params), and move it towards "
                "mpjax.master_weights(params, opt_state). Put an optax transformation that "
                "averages inside mpjax.optimizer. If it is no average, pass the optimizer's own "
                "state here, and not what holds both."
            )


def _refuse_narrow_hyperparameters(hyperparams: dict[str, Any]) -> None:
    for name, value in nnx.as_pure(hyperparams).items():
        dtype = jnp.result_type(value)
        if is_16_bit(dtype) and not (dtype == jnp.bfloat16 and _BEARS_BF16.fullmatch(name)):
            raise ValueError(
                f"optax.inject_hyperparams is around mpjax's transformation, and rounds {name} to "
                f"the weights' {dtype}: 0.999 is 1 in bf16, and 1e-8 is 0 in f16. Move it inside, "
                "or give it hyperparam_dtype=jnp.float32."
            )


def _keeps_or_hides_nan(link: Any) -> bool:
    if isinstance(link, optax.contrib.ReduceLROnPlateauState):  # It reads only the loss.
        return False
    hides = isinstance(link, optax.ZeroNansState | optax.ApplyIfFiniteState)
    return hides or any(map(is_inexact, jax.tree.leaves(link)))


def _links(nodes: Any) -> list[Any]:
    """The states in some links of a chain, without the wrappers that keep no gradient."""
    links = []
    for state in filter(is_optax_state, jax.tree.leaves(nodes, is_leaf=is_optax_state)):
        if hasattr(state, "hyperparams") or isinstance(state, optax.MaskedState):
            links += _links(state.inner_state)
        elif isinstance(state, optax.PartitionState):
            links += _links(state.inner_states)
        else:
            links.append(state)
    return links


def _holders(node: Any) -> Iterator[tuple[Any, list[Any], list[Any]]]:
    """Each node on the way down to our state, with its children before and after that way."""
    if is_ours(node):
        return
    children = jax.tree.leaves(node, is_leaf=lambda child: child is not node)
    for index, child in enumerate(children):
        if any(map(is_ours, jax.tree.leaves(child, is_leaf=is_ours))):
            yield node, children[:index], children[index + 1 :]
            yield from _holders(child)
