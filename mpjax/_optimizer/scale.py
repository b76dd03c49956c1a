"""The loss scale's settings, and how it moves from step to step.

A large gradient needs a scale below 1 to pass through f16. But batches of NaN sink the scale too,
and small gradients then underflow with no sign. So a scale that overflows have taken far below 1
is *in doubt*: its first finite step is skipped, and it must come down from 1 a second time.
"""

import dataclasses
import math
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from mpjax._optimizer.state import FORMAT_VERSION, ScaleState, check_version
from mpjax._policy import PrecisionPolicy

MOVE_IT = "Move it over with mpjax.convert(params, policy, tx, opt_state)."

# Both the scale and its reciprocal must be normal f32 numbers.
_LOWEST, _HIGHEST = 2.0**-126, 2.0**126
_LARGEST_COUNT = 2**31 - 1
_FLOOR = 2.0**-32
_DOUBTFUL_BELOW = 2.0**-3
_RETESTING = -1  # In `calm_steps`, on the second way down.
_TRIES_THE_FLOOR_EVERY = 17


@dataclasses.dataclass(frozen=True)
class LossScale:
    """Settings of a dynamic loss scale, for the `loss_scale` option of `optimizer`.

    Example:
        >>> import mpjax, optax
        >>> scale = mpjax.LossScale(initial=2**10, hysteresis=2)
        >>> tx = mpjax.optimizer(optax.adam(1e-3), "f16/f32", loss_scale=scale)

    Attributes:
        initial: The first step's scale.
        growth_interval: The scale grows after this many finite steps in a row.
        growth: The factor that it grows by, at least 1.
        backoff: The factor that it shrinks by on an overflow, between 0 and 1.
        minimum: Its floor.
        maximum: Its ceiling.
        hysteresis: It shrinks only from this many overflows in a row. Each is still skipped.
    """

    initial: float = 2**15
    growth_interval: int = 2000
    growth: float = 2
    backoff: float = 0.5
    minimum: float = _FLOOR
    maximum: float = 2**32
    hysteresis: int = 1

    def __post_init__(self) -> None:
        for name in ("initial", "minimum", "maximum"):
            object.__setattr__(self, name, _scale(getattr(self, name), f"LossScale's {name}"))
        for name in ("growth", "backoff"):
            object.__setattr__(self, name, _number(getattr(self, name), f"LossScale's {name}"))
        for name in ("growth_interval", "hysteresis"):
            object.__setattr__(self, name, _count(getattr(self, name), f"LossScale's {name}"))
        if not 1 <= self.growth <= _HIGHEST:
            raise ValueError(
                f"LossScale's growth must be finite and at least 1, not {self.growth}."
            )
        if not 0 < self.backoff < 1:
            raise ValueError(
                f"LossScale's backoff multiplies the scale on an overflow, so it must lie between "
                f"0 and 1, not at {self.backoff}. For a scale that never moves, pass a number."
            )
        if not self.minimum <= self.initial <= self.maximum:
            raise ValueError(
                f"LossScale needs minimum <= initial <= maximum, but has minimum={self.minimum:g}, "
                f"initial={self.initial:g} and maximum={self.maximum:g}."
            )


Scaling = LossScale | float | None
"""A dynamic scale, a static one, or none."""


def _number(value: Any, name: str) -> float:
    is_real = isinstance(value, int | float) or (
        isinstance(value, np.generic | np.ndarray | jax.Array)
        and value.shape == ()
        and any(jnp.issubdtype(value.dtype, kind) for kind in (jnp.floating, jnp.integer))
    )
    if isinstance(value, bool | jax.core.Tracer) or not is_real:
        raise TypeError(f"{name} must be a number known before tracing, not {value!r}.")
    return float(value)


def _scale(value: Any, name: str) -> float:
    scale = _number(value, name)
    if not _LOWEST <= scale <= _HIGHEST:
        raise ValueError(
            f"{name} must be positive, from 2**-126 to 2**126, not {value!r}. "
            "For a dynamic scale, which DeepSpeed writes as 0, write loss_scale=True, and for none "
            "loss_scale=False."
        )
    return scale


def _count(value: Any, name: str) -> int:
    count = _number(value, name)
    if not 1 <= count <= _LARGEST_COUNT or count != math.floor(count):
        raise ValueError(f"{name} must be a whole number from 1 to 2**31 - 1, not {value!r}.")
    return int(count)


def resolve_scaling(loss_scale: Any, policy: PrecisionPolicy) -> Scaling:
    """Reads the `loss_scale` option."""
    if loss_scale is None:
        loss_scale = policy.needs_loss_scaling
    if isinstance(loss_scale, bool | np.bool_):
        return LossScale() if loss_scale else None
    if isinstance(loss_scale, LossScale):
        return loss_scale
    try:
        return _scale(loss_scale, "loss_scale")
    except TypeError:
        raise TypeError(
            "loss_scale must be None (follow the policy), False (off), a number (static), or True "
            f"or a mpjax.LossScale(...) (dynamic), not {loss_scale!r}."
        ) from None


def _gradient_dtype(policy: PrecisionPolicy) -> np.dtype:
    wide = policy.wide_dtype(jnp.float32)
    return jnp.dtype(jnp.bfloat16) if "grads" in policy.options and wide == jnp.float32 else wide


def first_scale(scaling: Scaling) -> float:
    return scaling.initial if isinstance(scaling, LossScale) else scaling or 1.0


def init_scale(scaling: Scaling, policy: PrecisionPolicy) -> ScaleState:
    state = ScaleState(
        version=jnp.full((), FORMAT_VERSION, jnp.int32),
        wide=jnp.zeros((), _gradient_dtype(policy)),
        loss_scale=jnp.full((), first_scale(scaling), jnp.float32),
    )
    # Each leaf is an array of its own, since a buffer cannot be donated twice.
    if scaling is not None:
        state = state._replace(
            skipped=jnp.zeros((), bool),
            skipped_total=jnp.zeros((), jnp.int32),
            stalled=jnp.zeros((), bool),
        )
    if isinstance(scaling, LossScale):
        state = state._replace(
            calm_steps=jnp.zeros((), jnp.int32), overflow_streak=jnp.zeros((), jnp.int32)
        )
    return state


def check_scale(state: ScaleState, scaling: Scaling, policy: PrecisionPolicy) -> None:
    """Refuses a state that was made with another kind of scaling, or another `grads=`."""
    check_version(state)
    has_narrow_gradients = state.wide.dtype == jnp.bfloat16
    if has_narrow_gradients != (_gradient_dtype(policy) == jnp.bfloat16):
        raise ValueError(
            f"This state was made {'with' if has_narrow_gradients else 'without'} grads=bf16, and "
            f"the optimizer's policy is '{policy}'. {MOVE_IT}"
        )
    wanted = "off" if scaling is None else "dynamic" if isinstance(scaling, LossScale) else "static"
    held = "off" if state.skipped is None else "static" if state.calm_steps is None else "dynamic"
    if held != wanted:
        raise ValueError(
            f"This state was made with loss scaling {held}, and the optimizer has it {wanted}. "
            + MOVE_IT
        )


def _is_in_doubt(state: ScaleState) -> jax.Array:
    """Whether NaN batches may have sunk the scale, so that even a finite gradient is not taken."""
    if state.calm_steps is None or state.overflow_streak is None:
        return jnp.zeros_like(state.loss_scale, bool)
    is_low = jnp.less(state.loss_scale, _DOUBTFUL_BELOW)
    return is_low & (state.overflow_streak > 0) & (state.calm_steps != _RETESTING)


def is_trusted(state: ScaleState, axes: Hashable) -> jax.Array:
    """False in doubt, or if restored scales differ along `axes`, which falsifies gradients."""
    if state.calm_steps is None or axes == ():
        return ~_is_in_doubt(state)
    scale = jax.lax.stop_gradient(state.loss_scale)
    return ~_is_in_doubt(state) & (jax.lax.pmin(scale, axes) == jax.lax.pmax(scale, axes))


def next_scale(
    state: ScaleState, scaling: Scaling, finite: jax.Array, taken: jax.Array, axes: Hashable
) -> ScaleState:
    """The state after a step that was finite or not, and taken or not."""
    if scaling is None:
        return state._replace(
            wide=(~taken).astype(state.wide.dtype),
            loss_scale=jnp.maximum(state.loss_scale, 1) + (~taken).astype(jnp.float32),
        )
    total: Any = state.skipped_total
    state = state._replace(
        skipped=~taken, skipped_total=jnp.where(taken, total, optax.safe_increment(total))
    )
    if not isinstance(scaling, LossScale):
        return state._replace(loss_scale=jnp.full_like(state.loss_scale, scaling), stalled=~finite)
    state = _moved(state, scaling, finite)
    if axes == ():
        return state
    return state._replace(
        **{
            name: jnp.zeros_like(value) + jax.lax.pmin(jax.lax.stop_gradient(value), axes)
            for name, value in state._asdict().items()
            if name in ("loss_scale", "calm_steps", "overflow_streak")
        }
    )


def _moved(state: ScaleState, scaling: LossScale, finite: jax.Array) -> ScaleState:
    scale = jnp.asarray(state.loss_scale)
    stalled = ~finite & ((scale <= scaling.minimum) | jnp.asarray(state.stalled))
    starts_retest = finite & _is_in_doubt(state)
    is_retesting = starts_retest | (~finite & ~stalled & (state.calm_steps == _RETESTING))
    calm = jnp.where(finite, optax.safe_increment(jnp.maximum(state.calm_steps, 0)), 0)  # type: ignore
    streak = jnp.where(finite, 0, optax.safe_increment(state.overflow_streak))
    grows = calm >= scaling.growth_interval

    moved = jnp.where(streak >= scaling.hysteresis, scale * scaling.backoff, scale)
    moved = jnp.where(grows, scale * scaling.growth, moved)
    moved = jnp.where(starts_retest, 1, moved)
    if scaling.minimum <= _FLOOR:
        # No scale helps, so it waits at 1, where the next good step is right. It tries the floor
        # now and then, in case the good steps are too large for 1.
        waiting = jnp.where(streak % _TRIES_THE_FLOOR_EVERY == 0, scaling.minimum, 1)
        moved = jnp.where(stalled, waiting, moved)
    return state._replace(
        loss_scale=jnp.clip(moved, scaling.minimum, scaling.maximum),
        stalled=stalled,
        calm_steps=jnp.where(is_retesting, _RETESTING, jnp.where(grows, 0, calm)),
        overflow_streak=streak,
    )


def with_counts(state: ScaleState) -> ScaleState:
    """`state` with its record of skipped steps in the fields that are named for that.

    With scaling off the stored format has no such fields, and two idle ones keep the record.
    """
    if state.skipped is not None:
        return state
    return state._replace(
        loss_scale=jnp.ones_like(state.loss_scale),
        skipped=jnp.not_equal(state.wide, 0),
        skipped_total=(jnp.maximum(state.loss_scale, 1) - 1).astype(jnp.int32),
        stalled=jnp.not_equal(state.wide, 0),
    )
