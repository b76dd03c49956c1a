"""What to write, given what a run showed."""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from mpjax._formats import Format
from mpjax._jaxpr.record import Reason
from mpjax._modules.globs import escape_path
from mpjax._modules.rules import Plan
from mpjax._optimizer.scale import LossScale
from mpjax._tools.inspection.matmul_index import OUTSIDE, STORED, MatmulIndex
from mpjax._tools.inspection.ranges import Histogram, combine
from mpjax._tools.inspection.reference import Outcome, Reference
from mpjax._tools.inspection.rows import ModuleReport, listed, percent, power
from mpjax._tools.inspection.rule_writing import line_to_paste, wide_policy, write_rules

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
    if stored := [t for t in histograms if t.probe.slot == STORED and t.headroom() < 0]:
        paths = {histogram.probe.path for histogram in stored}
        rules = _with_wide(plan, rows, index.paths, paths)
        text = (
            f"Overflow: weights of {listed(paths)} are infinite in f16 storage, which ends at "
            f"{Format.FP16.max:.5g}. Store them wide, and load them again:"
        )
        return Advice(rules, None, (text, line_to_paste(template, plan.policy, rules)))
    if not math.isfinite(reference.loss) or not math.isfinite(outcome.squares[:, 1].sum()):
        first = first_histogram(histograms, Histogram.non_finite_time)
        place = "" if first is None else f" It first shows in {_what(first)}."
        text = f"The loss or its gradient is not finite in f32 either, so no policy helps.{place}"
        return Advice(None, None, (text,))

    in_f16 = [t for t in histograms if t.probe.format is Format.FP16 and t.probe.slot != STORED]
    gradients = [histogram for histogram in in_f16 if histogram.probe.kind == "gradients"]
    lines: list[str] = []
    unfit: set[str] = set()
    flushed: list[Histogram] = []
    if error > LARGE_ERROR or not math.isfinite(outcome.loss):
        # No loss scale helps a gradient that overflows at the lowest.
        lowest = min(outcome.shift, math.floor(math.log2(LossScale().minimum / reference.scale(0))))
        too_large = [histogram for histogram in in_f16 if histogram.headroom(lowest) < 0]
        too_small = [t for t in in_f16 if t.probe.kind != "gradients" and t.is_subnormal()]
        unfit = {histogram.probe.path for histogram in (*too_large, *too_small)}
        lines += _on_range(too_large, too_small, outcome.shift)
        flushed = [t for t in histograms if t.is_flushed() and t.probe.path != OUTSIDE]
    if unfit:
        lines.append(f"No rule widens {listed(unfit)}. {_on_casts(plan, unfit)}")

    scaled = [histogram for histogram in gradients if histogram.probe.path not in unfit]
    scale, scale_lines = _on_scale(plan, scaled, reference, outcome.shift)
    lines += scale_lines
    if unfit or (scale is not None and math.isfinite(outcome.loss)):
        return Advice(None, scale, (*lines, *_on_wide_work(rows, index)))
    if flushed and math.isfinite(error):
        rules = _with_wide(plan, rows, index.paths, {t.probe.path for t in flushed})
        lines += [
            f"Underflow: most of {_what(flushed[0])} round to zero, beside far larger values that "
            "share their scale. Keep wide what does not fit:",
            line_to_paste(template, plan.policy, rules),
        ]
        return Advice(rules, None, (*lines, *_on_wide_work(rows, index)))
    lines += _on_error(plan, error, outcome.loss)
    return Advice(None, scale, (*lines, *_on_wide_work(rows, index)))


def first_histogram(
    histograms: Sequence[Histogram], time: Callable[[Histogram], tuple | None]
) -> Histogram | None:
    """The one that an event befell first."""
    times = {histogram: when for histogram in histograms if (when := time(histogram)) is not None}
    return min(times, key=times.__getitem__, default=None)


def _what(histogram: Histogram) -> str:
    return f"the {histogram.probe.kind} of {listed([histogram.probe.path])}"


def _on_range(too_large: list[Histogram], too_small: list[Histogram], shift: int) -> list[str]:
    lines = []
    if first := first_histogram(too_large, lambda histogram: histogram.overflow_time(shift)):
        fmt, others = first.probe.format, {t.probe.path for t in too_large} - {first.probe.path}
        lines.append(
            f"Overflow: {_what(first)} pass 2**{max(first.by_exponent(shift))}, and {fmt} ends at "
            f"{fmt.max:.5g}." + (f" Later it also strikes {listed(others)}." if others else "")
        )
    if too_small:
        fmt = too_small[0].probe.format
        lines.append(
            f"Underflow: a whole tensor in {listed({t.probe.path for t in too_small})} is under "
            f"{power(fmt.smallest_normal)}, where {fmt} runs out of digits."
        )
    return lines


def _with_wide(
    plan: Plan, rows: Mapping[str, ModuleReport], paths: Collection[str], wide: Collection[str]
) -> dict[Any, str]:
    present = {key: str(policy) for key, policy in plan.rules_by_key.items()}
    if present:  # Among those, only an exact path is sure to win.
        return present | {escape_path(path): wide_policy(plan.policy) for path in sorted(wide)}
    states = {p: p in wide for p, row in rows.items() if (row.work or p in wide) and p != OUTSIDE}
    return {**write_rules(states, paths, plan.policy)}


def _on_scale(
    plan: Plan, gradients: list[Histogram], reference: Reference, shift: int
) -> tuple[LossScale | None, list[str]]:
    gradients = [histogram for histogram in gradients if histogram.by_exponent()]
    now = combine(gradients, shift)
    if now is None:
        return None, []
    room = int(min(histogram.headroom(shift) for histogram in gradients))
    assumed = reference.scale(shift)
    largest = 2.0 ** math.floor(math.log2(assumed) + room)
    advised = min(max(largest / 2**_SCALE_MARGIN, LossScale().minimum), LossScale().maximum)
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


def _on_casts(plan: Plan, paths: Collection[str]) -> str:
    remedy = "Remove the cast to f16 or the `dtype=` that makes it f16."
    if plan.policy.output_dtype == np.float16 and OUTSIDE in paths:
        remedy += " If it is the model's result, make the policy's third part f32."
    return remedy


def _on_error(plan: Plan, error: float, loss: float) -> list[str]:
    if not math.isfinite(error + loss):
        return [
            f"The {'gradient' if math.isfinite(loss) else 'loss'} is not finite, though no matmul "
            "or cast overflows. Look for arithmetic on f16 arrays, in the model or the loss. "
            f"{_on_casts(plan, [OUTSIDE])} Rounding can also make a difference negative or a "
            "matrix singular, and mpjax.tune finds the module that does."
        ]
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
    if any(site.decision and site.decision.are_requests_unread for site in index.sites.values()):
        lines.append(
            "The model cannot be traced on 16-bit arrays, so any cast to f32 in it went unseen. "
            "To keep a module wide, give it a rule."
        )
    return lines
