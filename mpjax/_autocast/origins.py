"""What each value of a program derives from."""

import jax.numpy as jnp

from mpjax._autocast.context import Context
from mpjax._autocast.facts import Origin
from mpjax._autocast.patterns import Pattern
from mpjax._jaxpr import flow, kinds
from mpjax._jaxpr.graph import Atom, Graph, Node, dtype_of, is_float

LASTING = Origin.PARAMETER | Origin.INPUT | Origin.MATMUL

_OF_COPIES = Origin.FIELD | Origin.INTEGER
_INDEXED = kinds.names("gather dynamic_slice")


def find_origins(graph: Graph, context: Context) -> flow.Facts[Origin]:
    def step(node: Node, origins: flow.Facts[Origin]) -> Origin:
        joined = origins.union(node.inputs)
        if node.name in kinds.MATMULS:
            scores = Origin.CONSTANT if has_weight(node, origins, context) else Origin.SCORES
            return joined & LASTING | Origin.MATMUL | scores
        if node.name == "finished":
            return joined & LASTING | Origin.MATMUL
        if node.name == "iota" or (node.name == "convert_element_type" and is_long(node.inputs[0])):
            return joined | Origin.INTEGER if is_float(node.result) else joined
        if node.name in _INDEXED:  # The other operands are indices.
            return joined & ~_OF_COPIES | origins[node.inputs[0]]
        if node.name in kinds.COPIES or node.name == "convert_element_type":
            return joined
        joined &= ~_OF_COPIES
        return node.op.origin(joined) if isinstance(node.op, Pattern) else joined

    return flow.forward(graph, context.origins, Origin.CONSTANT, step)


def has_weight(matmul: Node, origins: flow.Facts[Origin], context: Context) -> bool:
    """Whether an operand is known to be a weight."""
    return context.knows_parameters and any(map(context.is_weight, origins.of(matmul.inputs[:2])))


def is_long(atom: Atom) -> bool:
    """Whether it holds integers, and more of them than bf16 tells apart."""
    return bool(jnp.issubdtype(dtype_of(atom), jnp.integer)) and dtype_of(atom).itemsize > 1
