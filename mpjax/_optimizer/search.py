"""Finds our state inside whatever holds it, and notices the arrangements that defeat it."""

import warnings
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from mpjax._optimizer.averages import warn_of_narrow_averages
from mpjax._optimizer.grid import is_16_bit
from mpjax._optimizer.guard import is_inexact
from mpjax._optimizer.moments import is_optax_state
from mpjax._optimizer.state import (
    OptimizerState,
    ScaleState,
    Tree,
    check_version,
    is_ours,
    scale_state,
)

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


def our_state(opt_state: Tree) -> OptimizerState | ScaleState | None:
    """The one state of ours in `opt_state`, if there is one."""
    found = list(filter(is_ours, jax.tree.leaves(opt_state, is_leaf=is_ours)))
    if len(found) > 1:
        raise ValueError(
            f"This state holds {len(found)} loss scales, and one loss can have only one. Put a "
            "single mpjax.optimizer around optax.partition or optax.chain, not in the branches. "
            "With two losses and two optimizers, pass one optimizer's state at a time."
        )
    if not found:
        return None
    check_version(nnx.as_pure(scale_state(found[0])))
    return found[0]


def find_state(opt_state: Tree) -> OptimizerState | ScaleState:
    """`our_state`, which must be there, with NNX's variables unwrapped."""
    if (state := our_state(opt_state)) is None:
        raise ValueError(
            f"This {type(opt_state).__name__} holds no loss scale. Pass the state of "
            "mpjax.optimizer(...) or mpjax.loss_scaling(...), or the TrainState or nnx.Optimizer "
            "that holds it. A checkpoint must be restored with tx.init(params) as its template."
        )
    return nnx.as_pure(state)


def check_arrangement(opt_state: Tree, *, strict: bool) -> None:
    """Warns of neighbours that break our guarantees; if `strict`, the fatal ones raise."""
    ours = find_state(opt_state)
    warn_of_narrow_averages(opt_state)
    is_guarded = scale_state(ours).skipped is not None
    for holder, before, after in _holders(opt_state):
        if is_guarded and type(holder) in _AROUND:
            if strict:
                raise ValueError(_AROUND[type(holder)])
            warnings.warn(_AROUND[type(holder)], stacklevel=3)
        hyperparams = jax.tree.leaves(getattr(holder, "hyperparams", None))
        if is_optax_state(holder) and any(is_16_bit(jnp.result_type(x)) for x in hyperparams):
            warnings.warn(
                "optax.inject_hyperparams is around mpjax's transformation, and rounds its values "
                "to the weights' 16 bits: 0.999 is 1 in bf16, and 1e-8 is 0 in f16. Move it "
                "inside, or give it hyperparam_dtype=jnp.float32.",
                stacklevel=3,
            )
        if type(holder) is not tuple:
            continue
        for state in _optax_states(before):
            holds_floats = any(map(is_inexact, jax.tree.leaves(state)))
            if is_guarded and (holds_floats or isinstance(state, optax.ZeroNansState)):
                warnings.warn(
                    f"{type(state).__name__} comes before mpjax's transformation in the chain, "
                    "where it would keep or hide an overflow's NaN. Move it inside: "
                    "mpjax.optimizer(optax.chain(...), policy).",
                    stacklevel=3,
                )
        if isinstance(ours, OptimizerState) and _optax_states(after):
            warnings.warn(
                "Something follows mpjax.optimizer in the chain, and would change updates that are "
                "already rounded or skipped. Move it inside: "
                "mpjax.optimizer(optax.chain(...), policy).",
                stacklevel=3,
            )


def _optax_states(nodes: list[Any]) -> list[Any]:
    """The states in some links of a chain, but for those that only hold hyperparameters."""
    states = filter(is_optax_state, jax.tree.leaves(nodes, is_leaf=is_optax_state))
    return [
        inner
        for state in states
        for inner in (
            _optax_states([state.inner_state]) if hasattr(state, "hyperparams") else [state]
        )
    ]


def _holders(node: Any) -> Iterator[tuple[Any, list[Any], list[Any]]]:
    """Each node on the way down to our state, with its children before and after that way."""
    if is_ours(node):
        return
    children = jax.tree.leaves(node, is_leaf=lambda child: child is not node)
    for index, child in enumerate(children):
        if any(map(is_ours, jax.tree.leaves(child, is_leaf=is_ours))):
            yield node, children[:index], children[index + 1 :]
            yield from _holders(child)
