"""The optimizer's state, and how it is found inside whatever holds it.

It is a stored format: docs/stored-formats.md specifies it, and pickles name this file.
No field shares a name with one of optax's scalars (`count`, `scale`, `step`, `value`), because
`optax.tree.get` refuses a name that it finds twice.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from flax import nnx

from mpjax._policy.leaves import is_concrete, nodes_in

FORMAT_VERSION = 1

Tree = Any

ABSENT = optax.MaskedNode()
"""Stands where a tree shaped like the parameters keeps nothing for a leaf."""


class ScaleState(NamedTuple):
    """The loss scale: the whole state of `loss_scaling`, and a part of `optimizer`'s.

    Attributes:
        version: The format version.
        wide: Its dtype is the narrowest that gradients are returned in. It is 0, but 1 after a
            skipped step with scaling off.
        loss_scale: The factor for the next step's loss, in f32. With scaling off there is no
            factor, and this is 1 more than the steps skipped so far.
        skipped: Whether the last step was skipped. None with scaling off, as are all below.
        skipped_total: Steps skipped so far.
        stalled: Whether every step has been skipped since the scale reached its floor.
        calm_steps: Finite steps since the last overflow or growth, or -1 while a scale far below 1
            is tested anew. None unless dynamic.
        overflow_streak: Overflows in a row. None unless dynamic.
    """

    version: jax.Array
    wide: jax.Array
    loss_scale: jax.Array
    skipped: jax.Array | None = None
    skipped_total: jax.Array | None = None
    stalled: jax.Array | None = None
    calm_steps: jax.Array | None = None
    overflow_streak: jax.Array | None = None


class Blocks(NamedTuple):
    """One moment of the inner optimizer in 8 bits, as two trees shaped like the parameters.

    Attributes:
        codes: int8 or uint8 for each value of a large leaf; a small leaf itself.
        exponents: One uint8 for each block of a large leaf, with the leaf's rank.
    """

    codes: Tree
    exponents: Tree


class OptimizerState(NamedTuple):
    """The state of `optimizer`.

    Attributes:
        scaling: The loss scale and the format version.
        rounding_step: Steps taken, as uint32. With the seed it decides the random bits.
        saturated: Whether an f16 weight is held at the end of f16's range.
        residual: Each 16-bit weight's compensation, or None if none is kept.
        inner_state: The inner optimizer's state, its moments perhaps narrowed.
    """

    scaling: ScaleState
    rounding_step: jax.Array
    saturated: jax.Array
    residual: Tree
    inner_state: optax.OptState


def structure_of(tree: Tree) -> Any:
    """`jax.tree.structure`, whose own return annotation mypy cannot resolve."""
    return jax.tree.structure(tree)


def is_absent(node: object) -> bool:
    return isinstance(node, optax.MaskedNode)


def is_ours(node: object) -> bool:
    return isinstance(node, OptimizerState | ScaleState)


def scale_state(state: OptimizerState | ScaleState) -> ScaleState:
    return state.scaling if isinstance(state, OptimizerState) else state


def check_version(state: ScaleState) -> None:
    """Refuses another format's state, wherever its version is a value and not a tracer."""
    held: Any = state.version
    if is_concrete(held):
        held = held.addressable_data(0)
    elif not isinstance(held, np.ndarray | np.generic):
        return
    version = int(np.asarray(held).max())
    if version != FORMAT_VERSION:
        raise ValueError(
            f"This optimizer state has format version {version}, and this release of mpjax reads "
            f"version {FORMAT_VERSION}. Upgrade mpjax to the release that wrote the checkpoint."
        )


def our_state(opt_state: Tree) -> OptimizerState | ScaleState | None:
    """The one state of ours in `opt_state`, if there is one."""
    found = nodes_in(opt_state, is_ours)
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
