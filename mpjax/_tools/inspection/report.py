"""What `inspect` returns."""

import dataclasses
import io
import math
import re
import shutil
from collections.abc import Iterable, Iterator
from typing import Any

from rich.console import Console, ConsoleOptions, Group, RenderResult
from rich.segment import Segment
from rich.text import Text

from mpjax._policy.policy import PrecisionPolicy
from mpjax._tools.inspection import plot, table
from mpjax._tools.inspection.advice import Advice
from mpjax._tools.inspection.memory import Memory
from mpjax._tools.inspection.rows import KINDS, ModuleReport, amount, label, percent, power
from mpjax._tools.inspection.rule_writing import any_number

_WORTH_A_LINE = 0.001  # Of the step's memory.
_MOST_SAVERS = 5
_COSTS = {
    "fuse=on": "at no cost",
    "saved=int8": "for a little of the gradients' accuracy",
    "grads=bf16": "for the gradients' last 16 bits",
    "state=int8": "for some noise in each update",
    "rounding=stochastic": "for some noise in each update",
}
_HTML = '<pre style="line-height:1.25;overflow-x:auto;font-family:monospace">{code}</pre>'


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What precision does to a model. Print it, or leave it last in a notebook's cell.

    All that needs a run is None in the report of abstract arguments.

    Attributes:
        policy: The model's policy.
        modules: Each module with parameters, matmuls or casts to f16 of its own, by path. The model
            itself is `""`, and what the loss function multiplies is `"(loss)"`. Each has `.storage`
            and `.work` by dtype, `.gradient_error`, and the notes `.narrow_reasons`,
            `.wide_reasons`, `.honoured`, `.overridden`, `.attention`, `.head` and `.kernels`. Its
            `.activations`, `.weights` and `.gradients` each have `.format`, `.exponents`,
            `.histogram`, `.overflow` and `.underflow`.
        loss: The loss under the policy.
        reference_loss: The loss in f32.
        gradient_error: The whole gradient's relative L2 error against f32's. It is infinite if
            either is not finite.
        first_overflow: The path of the first module to overflow, or None.
        loss_scale: The scale that the gradients' ranges and errors are under.
        advice: What to change, as `.rules` for `wrap`, `.loss_scale` for `optimizer` and `.text`.
        memory: The bytes of `.weights`, Adam's `.state`, `.gradients` and `.saved` activations,
            their `.total`, `.saved_by_module`, and the `.savings` that each option would make.
            The plan is in `.saved_by_bits` and `.recomputed`, and what a few would change in
            `.budgets`.
    """

    policy: PrecisionPolicy
    modules: dict[str, ModuleReport]
    advice: Advice
    loss: float | None = None
    reference_loss: float | None = None
    gradient_error: float | None = None
    first_overflow: str | None = None
    loss_scale: float | None = None
    memory: Memory = dataclasses.field(kw_only=True)

    def to_dict(self) -> dict[str, Any]:
        """A flat dictionary of plain numbers and strings, as loggers and JSON take.

        A module's keys read `modules/head/gradients/underflow`. What is not finite is None.
        """
        flat: dict[str, Any] = {"policy": str(self.policy)}
        for name in ("first_overflow", "loss", "reference_loss", "gradient_error", "loss_scale"):
            flat[name] = getattr(self, name)
        flat["advice"] = "\n".join(self.advice.text)
        for name in ("weights", "state", "gradients", "saved", "total"):
            flat[f"memory/{name}"] = getattr(self.memory, name)
        for name in ("saved_by_module", "recomputed", "savings"):
            flat |= {f"memory/{name}/{label(k)}": n for k, n in getattr(self.memory, name).items()}
        for option, (saving, work) in self.memory.budgets.items():
            flat |= {f"memory/{option}/saving": saving, f"memory/{option}/work": work}
        for path, module in self.modules.items():
            own: dict[str, Any] = {f"bytes/{key}": n for key, n in module.storage.items()}
            own |= {f"flops/{key}": n for key, n in module.work.items()}
            for name, words in vars(module).items():
                if words and isinstance(words, dict | list) and name not in ("storage", "work"):
                    own[name] = "; ".join(words)
            if module.gradient_error is not None:
                own["gradient_error"] = module.gradient_error
            for kind in KINDS:
                if (found := getattr(module, kind)) is not None:
                    low, high = found.exponents or (None, None)
                    shares = {"overflow": found.overflow, "underflow": found.underflow}
                    figures = {"min_exponent": low, "max_exponent": high, **shares}
                    own |= {f"{kind}/{key}": value for key, value in figures.items()}
            flat |= {f"modules/{label(path)}/{key}": value for key, value in own.items()}
        return {
            key: None if isinstance(value, float) and not math.isfinite(value) else value
            for key, value in flat.items()
        }

    def plot(self) -> Any:
        """Draws each module's exponent histograms against its format's limits.

        Returns:
            A matplotlib figure. It needs the `plot` extra.
        """
        return plot.draw(self.policy, self.modules, self.loss_scale)

    def __rich__(self) -> Group:
        modules, blank = table.render(self.modules, has_run=self.loss is not None), Text()
        advice = (_Code(line) if line.startswith(" ") else Text(line) for line in self.advice.text)
        return Group(*_summary(self), blank, modules, blank, *_memory(self), blank, *advice)

    def __repr__(self) -> str:
        lines = self._printed(shutil.get_terminal_size().columns).export_text().splitlines()
        return "\n".join(line.rstrip() for line in lines)

    def _repr_html_(self) -> str:
        return self._printed(110).export_html(inline_styles=True, code_format=_HTML)

    def _printed(self, width: int) -> Console:
        console = Console(file=io.StringIO(), width=width, record=True, force_jupyter=False)
        console.print(self)
        return console


def _summary(report: Report) -> Iterator[Text]:
    work = table.summed(row.work for row in report.modules.values())
    storage = table.summed(row.storage for row in report.modules.values())
    stored = ", ".join(f"{amount(n, 'B')} in {dtype}" for dtype, n in storage.items())
    total = sum(work.values())
    shares = "".join(f", {percent(n / (total or 1))} in {dtype}" for dtype, n in work.items())
    if any(row.kernels for row in report.modules.values()):
        shares += ", besides opaque kernels"
    yield Text.assemble(
        (str(report.policy), "bold"), f": stores {stored}; does {amount(total, 'FLOP')}{shares}"
    )
    if report.loss_scale is not None and report.gradient_error is not None:
        yield Text(
            f"loss {report.loss:.5g} (f32: {report.reference_loss:.5g}), gradient error "
            f"{percent(report.gradient_error)}, at a loss scale of {power(report.loss_scale)}"
        )
    if report.first_overflow is not None:
        yield Text(f"first overflow: {label(report.first_overflow)}", table.BAD)


def _memory(report: Report) -> Iterator[Text]:
    memory = report.memory
    parts = {
        "weights": memory.weights,
        "Adam's state": memory.state,
        "gradients": memory.gradients,
        "saved activations": memory.saved,
    }
    yield Text(f"A step holds {amount(memory.total, 'B')}: {_in_bytes(parts.items())}.")
    savers = table.summed({any_number(path): n} for path, n in memory.saved_by_module.items())
    if savers:
        most = [(label(pattern), n) for pattern, n in savers.items()][:_MOST_SAVERS]
        yield Text(f"Saved activations, the largest by module: {_in_bytes(most)}.", table.QUIET)
    widths = [f"{amount(n, 'B')} in {bits} bits" for bits, n in memory.saved_by_bits.items()]
    again = list(dict.fromkeys(label(any_number(path)) for path in memory.recomputed))
    names = ", ".join(again[:_MOST_SAVERS]) + " and others" * (len(again) > _MOST_SAVERS)
    share = percent(sum(memory.recomputed.values()))
    matmuls = f"matmuls that are {share} of the work, in {names}" if again else "no matmul"
    yield Text(f"The plan keeps {', '.join(widths) or 'nothing'}, and recomputes {matmuls}.")
    least = _WORTH_A_LINE * memory.total
    for option, saving in memory.savings.items():
        if saving >= least:
            yield Text(f"{option} would save {amount(saving, 'B')}, {_COSTS[option]}.")
    for option, (saving, work) in memory.budgets.items():
        size = f"{'save' if saving >= 0 else 'add'} {amount(abs(saving), 'B')}"
        change = f"{percent(abs(work))} {'more' if work > 0 else 'less'}" if work else "the same"
        if work or abs(saving) >= least:
            yield Text(f"{option} would {size}, for {change} work.")


def _in_bytes(amounts: Iterable[tuple[str, int]]) -> str:
    return ", ".join(f"{name} {amount(count, 'B')}" for name, count in amounts)


class _Code:
    """A line to paste, broken only between arguments."""

    def __init__(self, line: str) -> None:
        self._line = line

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        line, *rest = re.split(r'(?<=,) (?=["\w])(?=(?:[^"]*"[^"]*")*[^"]*$)', self._line)
        for piece in rest:
            if len(line) + 1 + len(piece) > options.max_width:
                yield from (Segment(line, console.get_style("cyan")), Segment.line())
                line = " " * 7
            line += f" {piece}"
        yield from (Segment(line, console.get_style("cyan")), Segment.line())
