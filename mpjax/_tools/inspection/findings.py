"""The figures of a report, which its table and its plot both read."""

import dataclasses

from mpjax._policy.policy import PrecisionPolicy
from mpjax._tools.inspection.advice import Advice
from mpjax._tools.inspection.memory import Memory
from mpjax._tools.inspection.rows import ModuleReport


@dataclasses.dataclass(frozen=True, repr=False)
class Findings:
    policy: PrecisionPolicy
    modules: dict[str, ModuleReport]
    advice: Advice
    loss: float | None = None
    reference_loss: float | None = None
    gradient_error: float | None = None
    first_overflow: str | None = None
    loss_scale: float | None = None
    memory: Memory = dataclasses.field(kw_only=True)
