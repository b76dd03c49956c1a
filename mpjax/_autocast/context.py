"""What the passes are told about the program that they rewrite."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from mpjax._autocast.precision.facts import CONTENTS, VECTORS, Demand, Origin
from mpjax._autocast.precision.precedents import Precedent
from mpjax._jaxpr.graph import Graph, Node
from mpjax._jaxpr.record import Reason
from mpjax._policy import PrecisionPolicy


@dataclasses.dataclass(frozen=True)
class Context:
    """The settings of one program.

    Attributes:
        origins: What each input derives from.
        demands: What is asked of each output.
        passes: What puts it under the policy, for a rule that JAX traces only later.
        knows_parameters: True under `wrap`. A plain function's weights could be anywhere.
        is_traced: Whether a transformation may yet differentiate or batch it.
        is_planned: Whether to plan what it saves. A rule's author has, and `jet` saves nothing.
        ambient_precision: What JAX would give a matmul here, which `off` restores.
        wide_reason: Set where all matmuls stay wide.
        precedents: For a derivative rule, the matmuls of its function.
        spared: For a function with a rule, why a quantized format spares its layers, as seen from
            the program around it. None stands for those that it does not spare.
        trace_narrow: Traces it in 16 bits, or gives None if that fails.
        warn: Is given each warning for the user.
    """

    policy: PrecisionPolicy
    origins: tuple[Origin, ...]
    demands: tuple[Demand, ...]
    passes: Callable[[Graph, "Context"], Graph]
    knows_parameters: bool = False
    is_traced: bool = True
    is_planned: bool = True
    ambient_precision: Any = None
    wide_reason: Reason | None = None
    precedents: tuple[Precedent, ...] = ()
    spared: frozenset[Reason | None] | None = None
    trace_narrow: Callable[[], Graph | None] | None = None
    warn: Callable[[Warning], None] = dataclasses.field(default=lambda _: None, compare=False)

    def replace(self, **changes: Any) -> "Context":
        return dataclasses.replace(self, **changes)

    def policy_at(self, node: Node) -> PrecisionPolicy:
        """A rule may have put `node` under another policy."""
        return node.record.rule or self.policy

    def narrow_nodes(self, graph: Graph) -> dict[Node, PrecisionPolicy]:
        """The nodes whose policy computes in 16 bits or fewer, each with that policy."""
        policies = ((node, self.policy_at(node)) for node, _ in graph.walk())
        return {node: policy for node, policy in policies if policy.compute_dtype.itemsize < 4}

    def rewritten_nodes(self, graph: Graph) -> dict[Node, PrecisionPolicy]:
        """The nodes whose policy does not promise the very bits, each with that policy."""
        policies = ((node, self.policy_at(node)) for node, _ in graph.walk())
        return {node: policy for node, policy in policies if not changes_no_bit(policy)}

    def is_weight(self, origin: Origin) -> bool:
        """Whether an operand is, or in a plain function may be, the same for every batch."""
        if not self.knows_parameters:
            return origin & (CONTENTS & ~Origin.EXPONENTIAL) == Origin.DATA
        # The exponentials of a parameter, such as a chain's transitions, are no layer's weight.
        is_learned = Origin.PARAMETER in origin and bool(origin & VECTORS)
        return is_learned and Origin.INPUT not in origin

    def is_parameter(self, origin: Origin) -> bool:
        """Whether it is known to be a weight, and is not a layer's result for learned tokens."""
        return self.knows_parameters and self.is_weight(origin) and Origin.MATMUL not in origin


def changes_no_bit(policy: PrecisionPolicy) -> bool:
    """Whether `policy` promises the very bits of the unwrapped program."""
    is_wide = 4 <= policy.compute_dtype.itemsize <= policy.param_dtype.itemsize
    return policy.is_off or (is_wide and not policy.options)


def saved_dtype(policy: PrecisionPolicy) -> np.dtype:
    """Returns the dtype of saved activations: the narrower of the compute and the storage dtype."""
    if policy.options.get("saved") == "wide":
        return policy.compute_dtype
    return min(policy.compute_dtype, policy.param_dtype, key=lambda dtype: dtype.itemsize)
