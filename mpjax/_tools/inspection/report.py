"""What `inspect` returns."""

import dataclasses
import io
import math
import shutil
from typing import Any

from rich.console import Console, Group

from mpjax._tools.inspection import plot, table
from mpjax._tools.inspection.findings import Findings
from mpjax._tools.inspection.rows import KINDS
from mpjax._tools.inspection.words import label

_HTML = '<pre style="line-height:1.25;overflow-x:auto;font-family:monospace">{code}</pre>'


@dataclasses.dataclass(frozen=True, repr=False)
class Report(Findings):
    """What precision does to a model. Print it, or leave it last in a notebook's cell.

    All that needs a run is None in the report of abstract arguments.

    Attributes:
        policy: The model's policy.
        modules: Each module with parameters, matmuls or casts to f16 of its own, by path. The model
            itself is `""`, and what the loss function multiplies is `"(loss)"`.
        loss: The loss under the policy.
        reference_loss: The loss in f32.
        gradient_error: The whole gradient's relative L2 error against f32's. It is infinite if
            either is not finite.
        first_overflow: The path of the first module to overflow, or None.
        loss_scale: The scale that the gradients' ranges and errors are under.
        advice: What to change, as `.rules` for `wrap`, `.loss_scale` for `optimizer` and `.text`.
        memory: The bytes of `.weights`, Adam's `.state`, `.gradients` and `.saved` activations,
            their `.total`, `.saved_by_module`, and the `.savings` that each option would make.
    """

    def to_dict(self) -> dict[str, Any]:
        """A flat dictionary of plain numbers and strings, as loggers and JSON take.

        A module's keys read `modules/head/gradients/underflow`. What is not finite is None.
        """
        flat: dict[str, Any] = {"policy": str(self.policy), "first_overflow": self.first_overflow}
        for name in ("loss", "reference_loss", "gradient_error", "loss_scale"):
            flat[name] = getattr(self, name)
        flat["advice"] = "\n".join(self.advice.text)
        for name in ("weights", "state", "gradients", "saved", "total"):
            flat[f"memory/{name}"] = getattr(self.memory, name)
        for name in ("saved_by_module", "savings"):
            flat |= {f"memory/{name}/{label(k)}": n for k, n in getattr(self.memory, name).items()}
        for path, module in self.modules.items():
            own: dict[str, Any] = {f"bytes/{key}": n for key, n in module.storage.items()}
            own |= {f"flops/{key}": n for key, n in module.work.items()}
            for name in (
                "wide_reasons",
                "narrow_reasons",
                "honoured",
                "overridden",
                "kernels",
                "attention",
                "head",
            ):
                if words := getattr(module, name):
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
        return plot.draw(self)

    def __rich__(self) -> Group:
        return table.render(self)

    def __repr__(self) -> str:
        lines = self._printed(shutil.get_terminal_size().columns).export_text().splitlines()
        return "\n".join(line.rstrip() for line in lines)

    def _repr_html_(self) -> str:
        return self._printed(110).export_html(inline_styles=True, code_format=_HTML)

    def _printed(self, width: int) -> Console:
        console = Console(file=io.StringIO(), width=width, record=True, force_jupyter=False)
        console.print(self)
        return console
