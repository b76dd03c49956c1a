"""JAX's ReLU."""

import dataclasses

import jax
import jax.numpy as jnp

from mpjax._autocast.facts import Demand
from mpjax._autocast.patterns.base import FromResult
from mpjax._jaxpr import kinds
from mpjax._jaxpr.graph import Atom, Graph, Node, Var


@dataclasses.dataclass(frozen=True)
class Relu(FromResult):
    name = "relu"

    @classmethod
    def match(cls, graph: Graph, last: Node) -> Node | None:
        """It is known by name, since only its rule says that its slope at zero is zero."""
        if last.name != "custom_jvp_call" or kinds.jax_function(last)[1] != "relu":
            return None
        # An author's own rule around JAX's ReLU takes its name too.
        is_plain = [node.name for node in last.bodies[0].nodes] == ["max"]
        operand = last.inputs[0]
        if not (is_plain and len(last.inputs) == 1 and isinstance(operand, Var)):
            return None
        return cls.collapse(operand, [last])

    def can_save_narrow(self, graph: Graph, node: Node, demand: Demand) -> bool:
        users = graph.users[node.result]
        if _is_scaled(graph, node.inputs[0]) and all(u and u.name in kinds.MATMULS for u in users):
            return False  # The norm saves its operand anyway, and the sign follows from that.
        return Demand.MATMUL in demand and _is_multiplied(graph, node.result)

    def derivative(self, result: jax.Array, tangent: jax.Array) -> jax.Array:
        return jnp.where(result > 0, tangent, 0)


def _is_scaled(graph: Graph, atom: Atom) -> bool:
    """Whether `atom` is a norm's result, with or without a gain and a bias."""
    bias = graph.producer(atom, "add")
    return graph.producer(bias.inputs[0] if bias else atom, "mul", "norm") is not None


def _is_multiplied(graph: Graph, var: Var) -> bool:
    """Whether a matmul reads `var`, wherever it has moved."""
    for user in filter(None, graph.users[var]):
        is_moved = user.name in kinds.MOVES or user.name == "reduce_window_max"
        if user.name in kinds.MATMULS or (
            is_moved and any(_is_multiplied(graph, result) for result in user.outputs)
        ):
            return True
    return False
