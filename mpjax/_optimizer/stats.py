"""What the optimizer has been doing, for logs and alarms."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from mpjax._optimizer.arrangements import check_arrangement, check_not_stuck
from mpjax._optimizer.scale import with_counts
from mpjax._optimizer.state import Tree, find_state, scale_state


class Stats(NamedTuple):
    """The result of `stats`, as scalar arrays.

    Attributes:
        scale: The loss scale that the next step will use.
        skipped: Whether the last step was skipped.
        skipped_total: How many steps have been skipped.
        stalled: Whether every step has been skipped since the scale reached its floor, so that
            backing off cannot help. Without a dynamic scale it equals `skipped`.
        saturated: Whether an f16 weight is held at 65504 or -65504, the end of its range.
    """

    scale: jax.Array
    skipped: jax.Array
    skipped_total: jax.Array
    stalled: jax.Array
    saturated: jax.Array


def stats(opt_state: Tree) -> Stats:
    """Reads the loss scale and the record of skipped steps, inside `jit` or outside it.

    Example:
        >>> import jax.numpy as jnp, mpjax, optax
        >>> opt_state = mpjax.optimizer(optax.adam(1e-3), "f16/f32").init(jnp.ones(3))
        >>> float(mpjax.stats(opt_state).scale)
        32768.0

    Args:
        opt_state: Anything that holds the state of one `optimizer` or `loss_scaling`: a chain's
            state, a `TrainState` or an `nnx.Optimizer`.

    Returns:
        A named tuple of `scale`, `skipped`, `skipped_total`, `stalled` and `saturated`.
    """
    check_arrangement(opt_state)
    check_not_stuck(opt_state)
    state = find_state(opt_state)
    scaling = with_counts(scale_state(state))
    saturated = getattr(state, "saturated", jnp.zeros_like(scaling.loss_scale, bool))
    values = scaling.loss_scale, scaling.skipped, scaling.skipped_total, scaling.stalled, saturated
    return Stats(*map(jnp.array, values))  # Copies, so that they outlive a state that is donated.
