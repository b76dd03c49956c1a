"""Finds our state inside whatever holds it."""

import jax
from flax import nnx

from mpjax._optimizer.state import (
    OptimizerState,
    ScaleState,
    Tree,
    check_version,
    is_ours,
    scale_state,
)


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
