"""Refuses what cannot train: the neighbours of our transformation that defeat it."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.tree_util import GetAttrKey, keystr

from mpjax._optimizer import guard
from mpjax._optimizer.grid import is_16_bit
from mpjax._optimizer.moments import MOMENT_NAMES, is_optax_state
from mpjax._optimizer.state import (
    OptimizerState,
    ScaleState,
    Tree,
    find_state,
    is_absent,
    is_ours,
    scale_state,
)
from mpjax._policy.leaves import names_on, nodes_in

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
# Classes that users keep beside an optimizer's state, in a tuple of their own.
_NO_LINK = re.compile(r".*(Params|Parameters|Weights|Model|Batch|Metrics|TrainState)")
_OF_A_MODEL = {"params", "model", "w", "weight", "weights", "kernel", "bias", "layers"}
_CHAINS = (tuple, collections.OrderedDict)  # The states of `chain` and `named_chain`.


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
        before, after = (
            [x for x in links if not _may_be_the_weights(x, (ours, differentiated))]
            for links in (before, after)
        )
        for link in before if is_scaled else ():
            _refuse_before_a_scale(link)
        if rounds and not all(isinstance(x, optax.ZeroNansState) or _looks_on(x) for x in after):
            raise ValueError(
                "Something follows mpjax.optimizer in the chain, and would change updates that are "
                f"already rounded to 16-bit weights, which then lose them. {_MOVE_IT_INSIDE}"
            )


def check_not_stuck(opt_state: Tree) -> jax.Array | None:
    """Raises if a NaN that is kept outside our transformation makes it skip every step.

    Under a trace it returns whether that is so. None means that it cannot be.
    """
    scaling = scale_state(find_state(opt_state))
    if scaling.skipped is not None:  # With a scale, such an arrangement is refused.
        return None
    keepers: list[Any] = []
    for holder, before, _ in _holders(opt_state):
        keepers += filter(_keeps_nan, before)
        keepers += [holder.acc_grads] if isinstance(holder, optax.MultiStepsState) else []
    if not keepers:
        return None
    kept = ~jnp.isfinite(guard.amax(keepers)) & (scaling.wide != 0).any()
    is_stuck = guard.any_anywhere([kept], kept, guard.agreeing_axes(None))
    if isinstance(is_stuck, jax.core.Tracer):
        return is_stuck
    if is_stuck:
        raise ValueError(
            "A link before mpjax's transformation, or optax.MultiSteps around it, has kept a bad "
            "batch's NaN, so every step is skipped. Go on from these weights, which are sound, "
            f"with a new optimizer state. {_MOVE_IT_INSIDE}"
        )
    return None


def _refuse_before_a_scale(link: Any) -> None:
    place = f"{type(link).__name__} comes before mpjax's transformation in the chain"
    if isinstance(link, optax.ZeroNansState | optax.ApplyIfFiniteState):
        raise ValueError(
            f"{place}, where it would hide an overflow from the loss scale. Remove it: "
            "mpjax.optimizer skips such steps itself. Mend a gradient that is NaN on every step, "
            "or freeze its leaf with trainable=."
        )
    if _keeps_nan(link):
        raise ValueError(f"{place}, where it would keep an overflow's NaN. {_MOVE_IT_INSIDE}")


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


def _looks_on(link: Any) -> bool:
    return is_optax_state(link) and type(link).__name__ in ("SnapshotState", "MonitorState")


def _keeps_nan(link: Any) -> bool:
    if _looks_on(link) or isinstance(link, optax.contrib.ReduceLROnPlateauState):
        return False
    return any(map(guard.is_inexact, jax.tree.leaves(link)))


def _links(nodes: Iterable[Any], is_chain: bool) -> Iterator[Any]:
    """The states in some links of a chain, without the wrappers that keep no gradient.

    Unless `is_chain`, the nodes may be a user's own, as in `(params, opt_state)`.
    """
    for node in nodes:
        if type(node) in _CHAINS:
            yield from _links(node.values() if isinstance(node, dict) else node, is_chain)
        elif not is_optax_state(node):
            if not is_absent(node) and (is_chain or _looks_like_a_state(node)):
                yield node
        elif hasattr(node, "hyperparams") or isinstance(node, optax.MaskedState):
            yield from _links([node.inner_state], True)
        elif isinstance(node, optax.PartitionState):
            yield from _links(jax.tree.leaves(node.inner_states, is_optax_state), True)
        else:
            yield node


def _looks_like_a_state(node: Any) -> bool:
    """Whether it is a record, and by its class and fields no model nor parameters."""
    if dataclasses.is_dataclass(node):
        fields = [field.name for field in dataclasses.fields(node)]
    elif isinstance(node, tuple):
        fields = getattr(node, "_fields", [])
    else:
        return False
    is_model = callable(node) or _NO_LINK.fullmatch(type(node).__name__)
    return not is_model and _OF_A_MODEL.isdisjoint(fields)


def _may_be_the_weights(link: Any, like_weights: Tree) -> bool:
    """Whether it is a user's record, unless `like_weights` shows weights of another class."""
    if is_optax_state(link) or not _looks_like_a_state(link):
        return False
    nodes = jax.tree.leaves(like_weights, is_leaf=lambda node: type(node) is type(link))
    return type(link) in map(type, nodes) or not any(getattr(x, "ndim", 0) for x in nodes)


def _holders(node: Any, is_inside: bool = False) -> Iterator[tuple[Any, list[Any], list[Any]]]:
    """Each node on the way down to our state, with its links before and after that way.

    `is_inside` is whether `node` is known to be part of an optimizer's state.
    """
    if is_ours(node):
        return
    children = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    links = [child for _, child in children] if type(node) in _CHAINS else []
    for index, (path, child) in enumerate(children):
        if nodes_in(child, is_ours):
            before, after = links[:index], links[index + 1 :]
            yield node, list(_links(before, is_inside)), list(_links(after, is_inside))
            is_state = is_optax_state(node) or "opt_state" in names_on(path)
            yield from _holders(child, is_inside or is_state)
