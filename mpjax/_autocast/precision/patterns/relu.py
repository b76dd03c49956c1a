"""JAX's ReLU."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from mpjax._autocast.precision.facts import Demand
from mpjax._autocast.precision.patterns.base import Pattern
from mpjax._autocast.precision.patterns.norm import Norm
from mpjax._jaxpr import kinds
from mpjax._jaxpr.graph import Atom, Graph, Node, Var, shape_of
from mpjax._jaxpr.matching import reached
from mpjax._ops.recomputed import FromResult
from mpjax._ops.xla_workarounds import wait

_ON_THE_WAY = (
    kinds.MOVES
    | kinds.CASTS
    | kinds.names("reduce_window_max max_pool with_gradient_of kept_narrow")
)


@dataclasses.dataclass(frozen=True)
class Relu(Pattern, FromResult):
    """A ReLU.

    Attributes:
        ends_block: Whether it follows the sum of a skip connection and a norm's result, as in a
            ResNet. Such a step is not small, so the cotangent can be written rounded. A wide one
            costs a TPU 4% of the ResNet's cycles.
    """

    steps: Graph = dataclasses.field(compare=False)  # All are alike, and so can share a trace.
    ends_block: bool
    name = "relu"

    @classmethod
    def match(cls, graph: Graph, last: Node) -> Node | None:
        """It is known by name, since only its rule says that its slope at zero is zero."""
        if kinds.jax_rule(last) != "relu":
            return None
        # An author's own rule around JAX's ReLU takes its name too.
        is_plain = [node.name for node in last.bodies[0].nodes] == ["max"]
        operand = last.inputs[0]
        if not (is_plain and len(last.inputs) == 1 and isinstance(operand, Var)):
            return None
        total = graph.producer(operand, "add")
        ends_block = total is not None and any(_is_normalized(graph, term) for term in total.inputs)
        return cls.collapse(operand, [last], ends_block)

    def __call__(self, *operands: Any) -> Sequence[Any]:
        return [jax.nn.relu(*operands)]

    def can_save_narrow(self, graph: Graph, node: Node, demand: Demand) -> bool:
        return Demand.MATMUL in demand and _is_multiplied(graph, node.result)

    def derivative(self, result: jax.Array, tangent: jax.Array) -> jax.Array:
        if self.ends_block:
            tangent = wait(tangent.astype(jnp.bfloat16)).astype(tangent.dtype)
        return jnp.where(result > 0, tangent, 0)


def _is_normalized(graph: Graph, atom: Atom) -> bool:
    """Whether `atom` is a norm's result, with or without a gain and a bias."""
    bias = graph.producer(atom, "add")
    if bias and graph.producer(bias.inputs[1], "reshape", "broadcast_in_dim"):
        atom = bias.inputs[0]
    gain = graph.producer(atom, "mul")
    has_gain = gain is not None and all(map(shape_of, gain.inputs))  # A scalar is a step size.
    for each in (atom, *(gain.inputs if gain and has_gain else ())):
        node = graph.producer(each)
        if node and (node.name == "norm" or Norm.match(graph, node)):
            return True
    return False


def _is_multiplied(graph: Graph, var: Var) -> bool:
    """Whether a matmul reads `var`, wherever it has moved."""

    def onward(node: Node) -> list[Node | None]:
        is_moved = node.name in _ON_THE_WAY
        return [user for result in node.outputs for user in graph.users[result]] if is_moved else []

    return any(node.name in kinds.MATMULS for node in reached(graph.users[var], onward))
