"""What the passes are told about the program that they rewrite."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from mpjax._autocast.facts import Demand, Origin
from mpjax._jaxpr import marks
from mpjax._jaxpr.graph import Graph, Node
from mpjax._policy import PrecisionPolicy, get_policy

_policy_named = functools.cache(get_policy)


@dataclasses.dataclass(frozen=True)
class Context:
    """The settings of one program.

    Attributes:
        origins: Those of its inputs.
        demands: Those on its outputs.
        passes: What puts it under the policy, for a rule that JAX traces only later.
        knows_parameters: True under `wrap`. A plain function's weights could be anywhere.
        is_traced: Whether a transformation may yet differentiate or batch it.
        ambient_precision: What JAX would give a matmul here, which `off` restores.
        wide_reason: Set where all matmuls stay wide.
        spared: For a function with a rule, why a quantized format spares its layers, as seen from
            the program around it. None stands for those that it does not spare.
        trace_narrow: Traces it in 16 bits, or gives None if that fails.
    """

    policy: PrecisionPolicy
    origins: tuple[Origin, ...]
    demands: tuple[Demand, ...]
    passes: Callable[[Graph, "Context"], Graph]
    knows_parameters: bool = False
    is_traced: bool = True
    ambient_precision: Any = None
    wide_reason: str | None = None
    spared: frozenset[str | None] | None = None
    trace_narrow: Callable[[], Graph | None] | None = None

    def replace(self, **changes: Any) -> "Context":
        return dataclasses.replace(self, **changes)

    def policy_at(self, node: Node, around: tuple[Node, ...]) -> PrecisionPolicy:
        """A rule may have put `node` under another policy."""
        name = marks.read(marks.POLICY, node, around)
        return self.policy if name is None else _policy_named(name)

    def wide_reason_at(self, node: Node, around: tuple[Node, ...]) -> str | None:
        return marks.read(marks.WIDE, node, around) or self.wide_reason

    def narrow_nodes(self, graph: Graph) -> dict[Node, PrecisionPolicy]:
        """The nodes whose policy computes in 16 bits or fewer, each with that policy."""
        policies = ((node, self.policy_at(node, around)) for node, around in graph.walk())
        return {node: policy for node, policy in policies if policy.compute_dtype.itemsize < 4}

    def is_weight(self, origin: Origin) -> bool:
        """Whether an operand is, or in a plain function may be, the same for every batch."""
        if self.knows_parameters:
            return Origin.PARAMETER in origin and Origin.INPUT not in origin
        return Origin.MATMUL not in origin
