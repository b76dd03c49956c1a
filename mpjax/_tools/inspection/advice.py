"""What to write, given what a run showed."""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from mpjax._formats import Format
from mpjax._jaxpr.record import Reason
from mpjax._modules.globs import escape_path
from mpjax._modules.rules import Plan
from mpjax._optimizer.scale import LossScale
from mpjax._tools.inspection.matmul_index import OUTSIDE, MatmulIndex
from mpjax._tools.inspection.models import line_to_paste
from mpjax._tools.inspection.ranges import Histogram, combine
from mpjax._tools.inspection.reference import Outcome, Reference
from mpjax._tools.inspection.rows import ModuleReport
from mpjax._tools.inspection.rule_writing import wide_policy, write_rules
from mpjax._tools.inspection.words import listed, percent, power

LARGE_ERROR = 0.05
MUCH_UNDERFLOW = 0.01
MUCH_WORK = 0.1
_SCALE_MARGIN = 2  # Doublings that are left free, for batches with larger gradients.


@dataclasses.dataclass(frozen=True)
class Advice:
    """What to change.

    Attributes:
        rules: The rules for `wrap` or `autocast`, the present ones too. None if they are fine.
        loss_scale: The `loss_scale` to give `optimizer`. None if the present one is fine.
        text: The findings in words. A line that is indented is code to paste.
    """

    rules: dict[Any, str] | None
    loss_scale: LossScale | None
    text: tuple[str, ...]


def advise_statically(rows: Mapping[str, ModuleReport], index: MatmulIndex) -> Advice:
    rest = "Nothing was run. Pass real arrays for ranges, overflows and errors."
    return Advice(None, None, (*_on_wide_work(rows, index), rest))


def advise(
    plan: Plan,
    rows: Mapping[str, ModuleReport],
    index: MatmulIndex,
    reference: Reference,
    outcome: Outcome,
    template: str,
) -> Advice:
    histograms, error = reference.histograms, outcome.error()
    if not math.isfinite(reference.loss) or not math.isfinite(outcome.squares[:, 1].sum()):
        first = first_histogram(histograms, Histogram.non_finite_time)
        place = "" if first is None else f" It first shows in {_what(first)}."
        text = f"The loss or its gradient is not finite in f32 either, so no policy helps.{place}"
        return Advice(None, None, (text,))

    # No loss scale helps a gradient that overflows unscaled.
    unscaled = min(outcome.shift, -math.ceil(math.log2(reference.scale(0))))
    narrow = [histogram for histogram in histograms if histogram.probe.format.bits == 16]
    too_large = [histogram for histogram in narrow if histogram.headroom(unscaled) < 0]
    forward = [histogram for histogram in narrow if histogram.probe.kind != "gradients"]
    too_small = [
        histogram for histogram in forward if error > LARGE_ERROR and histogram.is_subnormal()
    ]
    lines = [*_on_range(too_large, too_small, outcome.shift)]

    unfit = {histogram.site.path for histogram in (*too_large, *too_small)}
    cast = {t.site.path for t in (*too_large, *too_small) if not t.site.is_narrow} | unfit & {
        OUTSIDE
    }
    if cast:
        lines.append(f"No rule widens {listed(cast)}: remove the 16-bit cast or `dtype=` there.")
    rules = _with_wide(plan, rows, index.paths, unfit - cast) if unfit - cast else None
    if rules is not None:
        lines += ["Keep wide what does not fit:", line_to_paste(template, plan.policy, rules)]

    scaled = [t for t in narrow if t.probe.kind == "gradients" and t.site.path not in unfit]
    scale, scale_lines = _on_scale(plan, scaled, reference, outcome.shift)
    lines += scale_lines
    if not math.isfinite(outcome.loss) and all(histogram.headroom() >= 0 for histogram in forward):
        lines.append(_on_stray_overflow(plan, "loss"))
    elif rules is None and scale is None and not cast:
        lines += _on_error(plan, error)
    return Advice(rules, scale, (*lines, *_on_wide_work(rows, index)))


def first_histogram(
    histograms: Sequence[Histogram], time: Callable[[Histogram], tuple | None]
) -> Histogram | None:
    """The one that an event befell first."""
    times = {histogram: when for histogram in histograms if (when := time(histogram)) is not None}
    return min(times, key=times.__getitem__, default=None)


def _what(histogram: Histogram) -> str:
    return f"the {histogram.probe.kind} of {listed([histogram.site.path])}"


def _on_range(too_large: list[Histogram], too_small: list[Histogram], shift: int) -> list[str]:
    lines = []
    if first := first_histogram(too_large, lambda histogram: histogram.overflow_time(shift)):
        fmt, others = first.probe.format, {t.site.path for t in too_large} - {first.site.path}
        lines.append(
            f"Overflow: {_what(first)} pass 2**{max(first.by_exponent(shift))}, and {fmt} ends at "
            f"{fmt.max:.5g}." + (f" Later it also strikes {listed(others)}." if others else "")
        )
    if too_small:
        fmt = too_small[0].probe.format
        lines.append(
            f"Underflow: a whole tensor in {listed({t.site.path for t in too_small})} is under "
            f"{power(fmt.smallest_normal)}, where {fmt} runs out of digits."
        )
    return lines


def _with_wide(
    plan: Plan, rows: Mapping[str, ModuleReport], paths: Collection[str], wide: Collection[str]
) -> dict[Any, str]:
    present = {key: str(policy) for key, policy in plan.rules_by_key.items()}
    if present:  # Among those, only an exact path is sure to win.
        return present | {escape_path(path): wide_policy(plan.policy) for path in sorted(wide)}
    states = {path: path in wide for path, row in rows.items() if row.work and path != OUTSIDE}
    return {**write_rules(states, paths, plan.policy)}


def _on_scale(
    plan: Plan, gradients: list[Histogram], reference: Reference, shift: int
) -> tuple[LossScale | None, list[str]]:
    gradients = [t for t in gradients if t.probe.format is Format.FP16 and t.by_exponent()]
    now = combine(gradients, shift)
    if now is None:
        return None, []
    room = int(min(histogram.headroom(shift) for histogram in gradients))
    assumed = reference.scale(shift)
    largest = 2.0 ** math.floor(math.log2(assumed) + room)
    advised = min(max(largest / 2**_SCALE_MARGIN, 1), LossScale().maximum)
    then = combine(gradients, shift + round(math.log2(advised / assumed))) or now
    fit = f"Gradients fit f16 up to a loss scale of {power(largest)}."
    if now.overflow:
        finding = f"At {power(assumed)} they overflow. Lower it:"
    elif now.underflow > MUCH_UNDERFLOW and then.underflow < now.underflow / 2:
        finding = (
            f"At {power(assumed)}, {percent(now.underflow)} of them underflow, and at "
            f"{power(advised)}, {percent(then.underflow)}. Raise it:"
        )
    elif shift < 0 and assumed <= largest < reference.scale(0):
        advised = assumed
        finding = f"Backing off from {power(reference.scale(0))} skips steps. Start lower:"
    else:
        return None, [f"{fit} The present one will do."]
    option = f"loss_scale=mpjax.LossScale({power(advised)})"
    code = f'    tx = mpjax.optimizer(inner, "{plan.policy}", {option})'
    return LossScale(advised), [f"{fit} {finding}", code]


def _on_stray_overflow(plan: Plan, what: str) -> str:
    remedy = "Look for a 16-bit cast in the model or the loss."
    if plan.policy.has_output_part:
        remedy = "Drop the policy's third part, or cast the model's result to f32 before the loss."
    return (
        f"The {what} is not finite, though no matmul overflows. {remedy} Rounding can also make a "
        "difference negative or a matrix singular, and mpjax.tune finds the module that does."
    )


def _on_error(plan: Plan, error: float) -> list[str]:
    if not math.isfinite(error):
        return [_on_stray_overflow(plan, "gradient")]
    if error == 0:
        return ["No rule is needed: the gradient equals f32's."]
    if error <= LARGE_ERROR:
        return [f"No rule is needed: the gradient is within {percent(error)} of f32's."]
    return [
        f"The gradient is {percent(error)} off f32's. To find the modules that cause it:",
        f'    mpjax.tune(loss_fn, unwrapped, *args, policy="{plan.policy}", tolerance=0.02)',
    ]


def _on_wide_work(rows: Mapping[str, ModuleReport], index: MatmulIndex) -> list[str]:
    total = sum(sum(row.work.values()) for row in rows.values())
    lines = []
    for reason in (reason for reason in Reason if reason.cure):
        works = {path: row.wide_reasons.get(reason.value) for path, row in rows.items()}
        found, remedy = {path: work for path, work in works.items() if work}, reason.cure
        if sum(found.values()) > MUCH_WORK * total:
            share = percent(sum(found.values()) / total)
            lines.append(f"{share} of the work, in {listed(found)}, ignores the policy. {remedy}")
    if index.has_unread_requests:
        lines.append(
            "The model cannot be traced on 16-bit arrays, so any cast to f32 in it went unseen. "
            "To keep a module wide, give it a rule."
        )
    return lines
