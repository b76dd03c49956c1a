"""`tune`, and its search for the cheapest modules to keep wide."""

import bisect
import functools
import io
import math
import numbers
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from rich.console import Console
from rich.status import Status

from mpjax._formats.matrix_codes import FROZEN
from mpjax._optimizer.scale import LossScale, resolve_scaling
from mpjax._policy.policy import PolicyLike, get_policy
from mpjax._tools.inspection.rows import percent
from mpjax._tools.inspection.subject import Subject, check_order, read_plan
from mpjax._tools.tuning.trials import Trials, Tuning

Error = Callable[[frozenset[str]], float]  # Of the gradient, with these modules wide.

_ROUNDS = 5  # Searches, each with a stricter aim than the last, whose result was just over.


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
    if no rules make the gradient finite. On arrays that span several processes, call it in all of
    them: they get the same rules.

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
    check_order("tune", loss_fn, model)
    if read_plan(model) is not None:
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
    subject = Subject(loss_fn, model, args)
    if subject.is_abstract:
        raise TypeError("tune measures errors, so it needs real arrays and not their shapes.")

    silent = Console(file=io.StringIO(), force_terminal=False, force_jupyter=False)
    console = Console(stderr=True, highlight=False, markup=False) if progress else silent
    with console.status("tune") as status:
        console.print("tune: running in f32")
        trials = Trials(subject, resolved, scaling)
        if not _are_finite(trials.reference.gradients):
            raise ValueError(
                "The gradient is not finite in f32 either, so no rule can help. mpjax.inspect "
                "shows where that starts."
            )
        wide, result = _search(trials, tolerance, status)
    if not math.isfinite(result.error):
        raise ValueError(
            f"Under '{resolved}' the gradient is not finite even with every module in f32, so no "
            "rule can help. The cause is a 16-bit cast in the model, in the loss, or by the "
            "policy's third part. mpjax.inspect shows where."
        )
    if not result.met:
        warnings.warn(
            f"The tolerance {tolerance:g} cannot be met: the error is {result.error:.2g} with "
            "every module in f32. What is left is f32's own rounding, or 16-bit casts that no "
            "rule reaches: in the model, in the loss, or by the policy's third part.",
            stacklevel=2,
        )
    elif wide and wide == trials.costs.keys():
        warnings.warn(
            f"The tolerance {tolerance:g} cannot be met with any module under '{resolved}', so the "
            "rules put them all in f32. Allow a larger error, or try a wider policy.",
            stacklevel=2,
        )
    return result


@jax.jit
def _are_finite(arrays: list[jax.Array]) -> jax.Array:
    """Checks them on their devices, since no process may hold all of one."""
    return jnp.stack([jnp.isfinite(each).all() for each in arrays]).all()


def _search(trials: Trials, tolerance: float, status: Status) -> tuple[frozenset[str], Tuning]:
    @functools.cache
    def estimate(wide: frozenset[str]) -> float:
        error = trials.estimate(wide)
        count = estimate.cache_info().misses
        status.update(f"tune: run {count}: {len(wide)} wide, error {error:.2g}")
        return error

    @functools.cache
    def verify(wide: frozenset[str]) -> Tuning:
        trial = trials.verify(wide, tolerance)
        status.console.print(
            f"tune: {len(wide)} of {len(trials.costs)} modules wide: error {trial.error:.2g}, "
            f"{percent(trial.narrow_share)} of the work narrow"
        )
        return trial

    wide: frozenset[str] = frozenset()
    everything, aim = frozenset(trials.costs), tolerance
    for _ in range(_ROUNDS):
        if (error := verify(wide).error) <= tolerance or wide == everything:
            break
        status.console.print("tune: searching")
        if estimate(wide) <= aim:  # The estimate was too kind, so aim lower by as much.
            aim = estimate(wide) * max(0.9 * tolerance / error, 0.25)
        wide = choose_wide(trials.costs, estimate, aim)
    wide = wide if verify(wide).met else everything
    return wide, verify(wide)


def choose_wide(costs: Mapping[str, float], error: Error, tolerance: float) -> frozenset[str]:
    """Modules whose widening meets `tolerance`, none of them needlessly. All, if none can.

    Args:
        costs: What is lost by widening each module. All are positive.
        error: Measures a choice. It is asked the same thing more than once.
        tolerance: The largest error to accept.
    """
    everything = frozenset(costs)
    if error(everything) > tolerance:
        return everything
    blame = _blame(costs, error, tolerance)
    order = sorted(costs, key=lambda path: -blame[path] / costs[path])
    # The shortest head of that order that is enough, less those of it that can be spared.
    count = bisect.bisect_left(
        range(len(order)), True, key=lambda n: error(frozenset(order[:n])) <= tolerance
    )
    wide = frozenset(order[:count])
    for path in sorted(order[:count], key=lambda path: -costs[path]):
        if error(wide - {path}) <= tolerance:
            wide -= {path}
    return wide


def _blame(costs: Mapping[str, float], error: Error, tolerance: float) -> dict[str, float]:
    """The squared error that each module causes when it alone is narrow. Those roughly add up.

    A group is halved only while it causes more than its part of the tolerance, so one bad module
    among n takes about 2 log n runs to find.
    """
    everything, total = frozenset(costs), sum(costs.values())
    floor = error(everything) ** 2
    blame, groups = {}, [list(costs)]
    while groups:
        group = groups.pop()
        caused = max(error(everything.difference(group)) ** 2 - floor, 0)
        cost = sum(costs[path] for path in group)
        if len(group) > 1 and caused > (tolerance**2 - floor) * cost / total:
            groups += [group[: len(group) // 2], group[len(group) // 2 :]]
        else:
            blame.update({path: caused * costs[path] / cost for path in group})
    return blame
