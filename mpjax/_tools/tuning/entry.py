"""`tune`."""

import contextlib
import dataclasses
import functools
import math
import numbers
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from rich.console import Console

from mpjax._formats.matrix_codes import FROZEN
from mpjax._optimizer.scale import LossScale, resolve_scaling
from mpjax._policy.policy import PolicyLike, PrecisionPolicy, get_policy
from mpjax._tools.inspection import models
from mpjax._tools.inspection.rows import percent
from mpjax._tools.inspection.subject import read_subject
from mpjax._tools.tuning.search import choose_wide
from mpjax._tools.tuning.trials import Trial, Trials

_ROUNDS = 5  # Searches, each with a stricter aim than the last, whose result was just over.


@dataclasses.dataclass(frozen=True)
class Tuning:
    """What `tune` found. Its figures come from a run of the model under its rules.

    Attributes:
        policy: The policy that the rules go with.
        rules: For `wrap` or `autocast`, as plain strings.
        error: The gradient's relative L2 error against f32's.
        tolerance: The error that was asked for.
        narrow_share: The share of the matmul work that runs in the policy's narrow precision.
        loss_scale: The loss scale of that run.
    """

    policy: PrecisionPolicy
    rules: dict[str, str]
    error: float
    tolerance: float
    narrow_share: float
    loss_scale: float
    _template: str = dataclasses.field(default="mpjax.wrap(model, {})", repr=False, compare=False)

    @property
    def met(self) -> bool:
        """Whether the error is within the tolerance."""
        return self.error <= self.tolerance

    def __str__(self) -> str:
        return (
            f"The gradient's error is {self.error:.2g}, {'within' if self.met else 'NOT within'} "
            f"{self.tolerance:g}, with {percent(self.narrow_share)} of the work narrow:\n"
            f"{models.line_to_paste(self._template, self.policy, self.rules)}"
        )


def tune(
    loss_fn: Callable[..., Any],
    model: Any,
    *args: Any,
    policy: PolicyLike,
    tolerance: float = 0.02,
    loss_scale: LossScale | float | bool | None = None,
    progress: bool = True,
) -> Tuning:
    """Finds few modules to keep in f32, so that a policy's gradient is close to f32's.

    The search runs the batch many times, but compiles only a few programs, however many modules
    there are. It warns if the tolerance cannot be met, or only with every module wide, and raises
    if no rules make the gradient finite.

    Example:
        >>> import flax.linen as nn, jax, jax.numpy as jnp, mpjax
        >>> model = nn.Sequential([nn.Dense(32), nn.LayerNorm(), nn.Dense(2)])
        >>> x = jax.random.normal(jax.random.key(1), (4, 32))
        >>> variables = model.init(jax.random.key(0), x)
        >>> variables["params"]["layers_0"]["kernel"] *= 1e6  # Too large to store in f16.
        >>> def loss_fn(model, variables, x):
        ...     return model.apply(variables, x).var()
        >>> mpjax.tune(loss_fn, model, variables, x, policy="f16/f16", progress=False).rules
        {'layers_0': 'f32/f32'}

    Args:
        loss_fn: `loss_fn(model, *args)` returns a scalar.
        model: What `wrap` takes, or a plain function, not yet under a policy. It is left as it was.
        *args: As for `inspect`.
        policy: The policy to run under. The rounding of stored parameters counts too, except in
            a plain function, whose parameters stay as they are given.
        tolerance: The largest relative L2 error of the whole gradient to accept.
        loss_scale: As for `inspect`.
        progress: Whether to report each stage on standard error.

    Returns:
        The `.rules`, the `.error` reached, whether it `.met` the tolerance, and the
        `.narrow_share` of the work.
    """
    models.check_order("tune", loss_fn, model)
    if models.read_plan(model) is not None:
        raise TypeError("tune wraps the model itself. Pass it as it was before wrap or autocast.")
    is_number = isinstance(tolerance, numbers.Real) and not isinstance(tolerance, bool)
    if not is_number or not 0 < tolerance < math.inf:
        raise ValueError(f"tolerance must be a positive number, such as 0.02, not {tolerance!r}.")
    resolved = get_policy(policy)
    resolved.check_usable()
    if resolved.store_precision in FROZEN:
        raise ValueError(
            f"'{resolved}' freezes the matrices, so they have no gradient to judge by. Tune "
            f"'{resolved.compute_precision}/bf16', and inspect the frozen model under those rules."
        )
    scaling = resolve_scaling(loss_scale, resolved)
    subject = read_subject(loss_fn, model, args)
    if subject.is_abstract:
        raise TypeError("tune measures errors, so it needs real arrays and not their shapes.")

    with _reporter(progress) as say:
        say("running in f32", True)
        trials = Trials(subject, resolved, scaling, stores=not models.is_function(model))
        if not all(np.isfinite(np.asarray(each)).all() for each in trials.reference.gradients):
            raise ValueError(
                "The gradient is not finite in f32 either, so no rule can help. mpjax.inspect "
                "shows where that starts."
            )
        wide, trial = _search(trials, tolerance, say)
    figures = trial.error, tolerance, trial.narrow_share, trial.loss_scale
    result = Tuning(resolved, trial.rules, *figures, models.line_template(model))
    if not math.isfinite(trial.error):
        raise ValueError(
            f"Under '{resolved}' the gradient is not finite even with every module in f32, so no "
            "rule can help. The cause is a 16-bit cast in the model, in the loss, or by the "
            "policy's third part. mpjax.inspect shows where."
        )
    if not result.met:
        warnings.warn(
            f"The tolerance {tolerance:g} cannot be met: the error is {trial.error:.2g} with every "
            "module in f32. What is left is f32's own rounding, or 16-bit casts that no rule "
            "reaches: in the model, in the loss, or by the policy's third part.",
            stacklevel=2,
        )
    elif wide and wide == trials.costs.keys():
        warnings.warn(
            f"The tolerance {tolerance:g} cannot be met with any module under '{resolved}', so the "
            "rules put them all in f32. Allow a larger error, or try a wider policy.",
            stacklevel=2,
        )
    return result


def _search(
    trials: Trials, tolerance: float, say: Callable[[str, bool], None]
) -> tuple[frozenset[str], Trial]:
    @functools.cache
    def estimate(wide: frozenset[str]) -> float:
        error = trials.estimate(wide)
        say(f"run {estimate.cache_info().misses}: {len(wide)} wide, error {error:.2g}", False)
        return error

    @functools.cache
    def verify(wide: frozenset[str]) -> Trial:
        trial = trials.verify(wide)
        say(
            f"{len(wide)} of {len(trials.costs)} modules wide: error {trial.error:.2g}, "
            f"{percent(trial.narrow_share)} of the work narrow",
            True,
        )
        return trial

    wide: frozenset[str] = frozenset()
    everything, aim = frozenset(trials.costs), tolerance
    for _ in range(_ROUNDS):
        if (error := verify(wide).error) <= tolerance or wide == everything:
            break
        say("searching", True)
        if estimate(wide) <= aim:  # The estimate was too kind, so aim lower by as much.
            aim = estimate(wide) * max(0.9 * tolerance / error, 0.25)
        wide = choose_wide(trials.costs, estimate, aim)
    wide = wide if verify(wide).error <= tolerance else everything
    return wide, verify(wide)


@contextlib.contextmanager
def _reporter(is_shown: bool) -> Iterator[Callable[[str, bool], None]]:
    """Yields a function of a message and whether it stays. One that does not needs a terminal."""
    console = Console(stderr=True, quiet=not is_shown, highlight=False, markup=False)
    with console.status("tune") if is_shown else contextlib.nullcontext() as status:

        def say(message: str, stays: bool) -> None:
            if stays:
                console.print(f"tune: {message}")
            elif status is not None:
                status.update(f"tune: {message}")

        yield say
