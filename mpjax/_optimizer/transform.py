"""The two optax transformations: `optimizer` and `loss_scaling`."""

import numbers
from collections.abc import Hashable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax

from mpjax._optimizer import guard
from mpjax._optimizer.grid import is_16_bit
from mpjax._optimizer.moments import STATE_DTYPES
from mpjax._optimizer.scale import (
    LossScale,
    check_scale,
    init_scale,
    is_trusted,
    next_scale,
    resolve_scaling,
)
from mpjax._optimizer.state import ScaleState, Tree
from mpjax._optimizer.steps import Steps
from mpjax._optimizer.trainable import Trainable
from mpjax._optimizer.weights import widen
from mpjax._policy import PrecisionPolicy, get_policy
from mpjax._policy.options import CHOICES, value_meant


def optimizer(
    inner: optax.GradientTransformation | optax.MultiSteps,
    policy: Any,
    *,
    loss_scale: LossScale | float | bool | None = None,
    rounding: Literal["compensated", "stochastic", "nearest", "policy"] = "policy",
    state: Literal["bf16", "int8", "policy"] | None = "policy",
    trainable: Any = None,
    seed: int = 0,
    axis_name: Hashable = None,
) -> optax.GradientTransformationExtraArgs:
    """Makes an optax transformation safe for 16-bit weights and gradients.

    `inner` sees wide parameters and gradients, and updates too small for a 16-bit weight are not
    lost. A step whose gradient or update is not finite is skipped, which `stats` shows.
    Apply the result with `optax.apply_updates`. In a chain it goes last.

    `state` narrows only the first moment of AMSGrad, NovoGrad, SM3 and Sophia. It leaves wide
    centred RMSProp's moments, Adagrad's sums, Adafactor's factors, `MultiSteps`' buffer,
    `optax.ema`, averaged weights, and any state that is not optax's.

    Example:
        >>> import jax.numpy as jnp, mpjax, optax
        >>> params = {"w": jnp.ones(3, jnp.float16)}
        >>> tx = mpjax.optimizer(optax.sgd(0.25), "f32/f16")
        >>> updates, opt_state = tx.update({"w": jnp.ones(3)}, tx.init(params), params)
        >>> optax.apply_updates(params, updates)["w"]
        Array([0.75, 0.75, 0.75], dtype=float16)

    Args:
        inner: Any optax transformation, with the learning rate in it.
        policy: Anything that `get_policy` takes.
        loss_scale: None follows the policy, False is off, a number is a static scale, and True or
            a `LossScale` is dynamic.
        rounding: How a 16-bit weight takes its update. `"compensated"` keeps what rounding dropped,
            `"stochastic"` keeps nothing and is unbiased, and `"nearest"` loses small updates.
            The default is the policy's `rounding=`, or else `"compensated"`.
        state: `"bf16"` or `"int8"` stores `inner`'s large moments narrow between steps, and None
            keeps them wide. The default is the policy's `state=`, or else None.
        trainable: Booleans shaped like the parameters or a prefix of them, or a function from the
            parameters to those. For a leaf marked False nothing is kept or changed.
        seed: Seeds all stochastic rounding.
        axis_name: The mapped axis or axes whose devices skip together and share a loss scale. The
            default is every axis of a `pmap` or `shard_map`, and `()` is none, for separate runs.
            Gradients are not averaged.

    Returns:
        A transformation whose `update` needs `params`, and passes extra arguments to `inner`.
    """
    check_transformation(inner, "mpjax.optimizer's first argument")
    policy = get_policy(policy)
    how = _choice("rounding", rounding, policy, CHOICES["rounding"])
    moments = _choice("state", state, policy, (None, *STATE_DTYPES))
    if isinstance(seed, bool) or not isinstance(seed, numbers.Integral):
        raise TypeError(f"seed must be a Python integer, such as 0, not {seed!r}.")
    if isinstance(inner, optax.MultiSteps):
        inner = optax.GradientTransformationExtraArgs(inner.init, inner.update)  # type: ignore
    steps = Steps(
        inner=optax.with_extra_args_support(inner),
        policy=policy,
        scaling=resolve_scaling(loss_scale, policy),
        rounding=how,
        moment_kind=moments,
        trainable=Trainable(trainable),
        seed=int(seed),
        axis_name=axis_name,
    )
    return optax.GradientTransformationExtraArgs(steps.init, steps.update)  # type: ignore


def loss_scaling(
    policy: Any, loss_scale: LossScale | float | bool | None = None, *, axis_name: Hashable = None
) -> optax.GradientTransformationExtraArgs:
    """The loss scale alone, for the head of a flat chain over f32 or f64 parameters.

    It replaces a non-finite gradient with zeros. The rest of the chain still runs on such a step,
    so momentum, weight decay and schedules move. `optimizer` freezes those too.

    Example:
        >>> import mpjax, optax
        >>> tx = optax.chain(mpjax.loss_scaling("f16/f32"), optax.adam(1e-3))

    Args:
        policy: Anything that `get_policy` takes.
        loss_scale: As for `optimizer`.
        axis_name: As for `optimizer`.

    Returns:
        A transformation whose `init` raises on 16-bit parameters.
    """
    policy = get_policy(policy)
    scaling = resolve_scaling(loss_scale, policy)

    def init(params: Tree) -> ScaleState:
        policy.check_usable()
        for path, leaf in jax.tree.leaves_with_path(params):
            if is_16_bit(getattr(leaf, "dtype", None)):
                raise ValueError(
                    f"The parameter {jax.tree_util.keystr(path)} is {leaf.dtype}, and loss_scaling "
                    "cannot widen the rest of its chain, which would lose small updates. Write "
                    f'mpjax.optimizer(optax.adam(1e-3), "{policy}"), with your own optimizer.'
                )
        return init_scale(scaling, policy)

    def update(updates: Tree, state: Any, params: Tree = None, **_: Any) -> tuple[Tree, ScaleState]:
        if not isinstance(state, ScaleState):
            raise TypeError(
                f"mpjax.loss_scaling was given a {type(state).__name__} as its state. Pass what "
                "init returned, and restore a checkpoint with that as the template."
            )
        check_scale(state, scaling, policy)
        if state.wide.dtype == jnp.bfloat16:
            updates = widen(updates, jnp.float32)
        axes = guard.agreeing_axes(axis_name)
        # A square that overflows would leave an inf in Adam's state for good.
        finite = ~guard.any_anywhere(
            [~jnp.isfinite(guard.amax(updates) ** 2)], state.loss_scale, axes
        )
        taken = finite & is_trusted(state, axes)
        updates = jax.tree.map(
            lambda leaf: jnp.where(taken, leaf, 0) if guard.is_inexact(leaf) else leaf, updates
        )
        return updates, next_scale(state, scaling, finite, taken, axes)

    return optax.GradientTransformationExtraArgs(init, update)  # type: ignore


def check_transformation(value: Any, role: str) -> None:
    if all(callable(getattr(value, method, None)) for method in ("init", "update")):
        return
    hint = " Call it first, with its learning rate." if callable(value) else ""
    raise TypeError(
        f"{role} must be an optax transformation, such as optax.adam(1e-3), not {value!r}.{hint}"
    )


def _choice(option: str, value: Any, policy: PrecisionPolicy, choices: Sequence[str | None]) -> Any:
    """Checks a keyword. Its value "policy" is the policy's option, or else the first choice."""
    if isinstance(value, str) and value == "policy":
        return policy.options.get(option, choices[0])
    if isinstance(value, str | None) and value in choices:
        return value
    nearest = value_meant(option, str(value).lower())
    hint = f" Did you mean {nearest!r}?" if nearest in choices and nearest else ""
    raise ValueError(
        f"{option} must be one of {', '.join(map(repr, choices))}, not {value!r}.{hint}"
    )
