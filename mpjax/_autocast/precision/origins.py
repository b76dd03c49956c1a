"""What each value of a program derives from."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mpjax._autocast.context import Context
from mpjax._autocast.precision.facts import Origin
from mpjax._autocast.precision.patterns import Pattern
from mpjax._jaxpr import flow, kinds
from mpjax._jaxpr.graph import Atom, Graph, Node, dtype_of, is_float, shape_of, size

VARYING = Origin.PARAMETER | Origin.INPUT | Origin.MATMUL
LASTING = VARYING | Origin.CLOSED_OVER | Origin.TABLE
_SQUARES = Origin.SQUARE | Origin.SUM_OF_SQUARES
_LARGEST_TABLE, _SAMPLE = 2**20, 2**16
_FEW_VALUES = 32

_OF_COPIES = Origin.FIELD | Origin.INTEGER
_INDEXED = kinds.names("gather dynamic_slice")


def find_activations(
    graph: Graph, origins: Sequence[Origin], knows_parameters: bool = True
) -> flow.Facts[bool]:
    """Returns whether each value is an activation, given the origin of each of the graph's inputs.

    An activation derives from the batch, or from state alone, as a KV cache does. In a plain
    function any argument may be a weight, so there only what derives from a matmul is one.
    """

    def step(node: Node, found: flow.Facts[Origin]) -> Origin:
        joined = found.union(node.inputs)
        is_matmul = node.name in kinds.MATMULS or node.name == "attention"
        return joined | Origin.MATMUL if is_matmul else joined

    def is_activation(origin: Origin) -> bool:
        if not knows_parameters:
            return Origin.MATMUL in origin
        return Origin.INPUT in origin or (Origin.STATE in origin and Origin.PARAMETER not in origin)

    seeds = [origin if knows_parameters else Origin.INPUT for origin in origins]
    return flow.forward(graph, seeds, Origin.CONSTANT, step).map(is_activation)


def find_origins(graph: Graph, context: Context) -> flow.Facts[Origin]:
    def step(node: Node, origins: flow.Facts[Origin]) -> Origin:
        return derived(node, origins) & ~_SQUARES | _squares(node, origins)

    def derived(node: Node, origins: flow.Facts[Origin]) -> Origin:
        joined = origins.union(node.inputs)
        if node.name == "iota":
            joined |= Origin.TABLE
        if node.name == "random_bits":
            joined |= Origin.CLOSED_OVER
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

    of_constant = None if context.knows_parameters else _of_constant
    return flow.forward(graph, context.origins, Origin.CONSTANT, step, of_constant)


def is_table(origin: Origin) -> bool:
    return origin & (LASTING & ~Origin.MATMUL) == Origin.TABLE


def _of_constant(array: Any) -> Origin:
    """A lattice, a stencil or a transform repeats its values, and learned weights do not."""
    if not getattr(array, "ndim", 0):
        return Origin.CONSTANT
    is_readable = not isinstance(array, jax.core.Tracer | jax.Ref) and getattr(
        array, "is_fully_addressable", True
    )
    if not (
        is_readable and array.size <= _LARGEST_TABLE and jnp.issubdtype(array.dtype, jnp.number)
    ):
        return Origin.CLOSED_OVER
    values = np.asarray(array).ravel()
    sizes = np.abs(values[:_SAMPLE]).astype(np.float32)
    distinct = np.unique(sizes)
    is_repetitive = 2 * np.count_nonzero(distinct) <= np.count_nonzero(sizes) + 1
    # Weights that were once rounded to 16 bits repeat too, and so do those of a constant start.
    is_rounded = not (distinct.view(np.uint32) & 0x1FFF).any() and len(distinct) > _FEW_VALUES
    is_uniform = not (values != values[:1]).any()
    return Origin.TABLE if is_repetitive and not (is_rounded or is_uniform) else Origin.CLOSED_OVER


def _squares(node: Node, origins: flow.Facts[Origin]) -> Origin:
    """Whether the result is a square or a sum of squares, but for a factor and other terms."""
    name, operands = node.name, node.inputs
    given = origins.union(operands) & _SQUARES
    if name in ("square", "mul", "dot_general") and operands[0] is operands[-1]:
        is_summed = name == "dot_general"
        if is_summed and len(node.params["dimension_numbers"][1][0]) < len(shape_of(node.result)):
            return Origin.CONSTANT  # It pairs each row with every other.
        return given | (Origin.SUM_OF_SQUARES if is_summed else Origin.SQUARE)
    if not given:
        return given
    if name == "reduce_sum":
        return Origin.SUM_OF_SQUARES
    if name in ("mul", "div"):  # A norm has the sum for a factor of the whole.
        factors = operands[:1] if name == "div" else operands
        return origins.union(x for x in factors if size(x) == size(node.result)) & _SQUARES
    is_kept = name in kinds.COPIES or name in kinds.LINEAR or name == "sqrt"
    return given if is_kept else Origin.CONSTANT


def has_weight(matmul: Node, origins: flow.Facts[Origin], context: Context) -> bool:
    """Whether an operand is known to be a weight."""
    return any(map(context.is_parameter, origins.of(matmul.inputs[:2])))


def is_long(atom: Atom) -> bool:
    """Whether it holds integers, and more of them than bf16 tells apart."""
    return bool(jnp.issubdtype(dtype_of(atom), jnp.integer)) and dtype_of(atom).itemsize > 1
