"""Finding what a function does to its arguments: copy them, compute with them, or multiply them."""

import enum
from collections.abc import Collection

import jax.numpy as jnp

from mpjax._autocast.precision.matmul_rules import DEFAULTS
from mpjax._jaxpr import flow, kinds
from mpjax._jaxpr.graph import (
    Graph,
    Lifted,
    Node,
    dtype_of,
    is_float,
    is_inexact,
    is_narrow,
    shape_of,
)


class Use(enum.Enum):
    """How a value derives from an argument. As a mask or an index, it does not."""

    COPY = enum.auto()  # It holds some of its elements.
    COMPUTED = enum.auto()  # By steps of which none is a matmul.
    MULTIPLIED = enum.auto()  # Through a matmul.


Uses = frozenset[tuple[int, Use]]
OTHERS = -1  # In place of a position.


def find_uses(graph: Graph, arguments: Collection[int]) -> flow.Facts[Uses]:
    """For each value, how it derives from the inputs at these positions, and from the others."""
    followed = (i if i in arguments else OTHERS for i in range(len(graph.inputs)))
    return flow.forward(graph, [frozenset({(i, Use.COPY)}) for i in followed], frozenset(), _step)


def sources(uses: Uses) -> set[int]:
    return {i for i, _ in uses}


def find_caches(graph: Graph, arguments: Collection[int]) -> dict[int, list[int]]:
    """Those `arguments` whose rounding is a matmul's, each with its output, if it has one.

    They are only written into, and either matmuls alone read them, or they take a layer's results.
    A second output that holds one is a result, of which the caller may read every digit.
    """
    uses, caches = find_uses(graph, arguments), {}
    readers = [node for node, _ in graph.walk() if not (_is_copy(node) or node.bodies)]
    read = uses.union(x for node in readers for x in node.inputs)
    read_wide = uses.union(x for node in readers if not _rounds(node) for x in node.inputs)
    for i in (i for i in arguments if (i, Use.COPY) not in read_wide):
        held = [p for p, atom in enumerate(graph.outputs) if (i, Use.COPY) in uses[atom]]
        alike = (atom for atom in graph.outputs if shape_of(atom) == shape_of(graph.inputs[i]))
        is_recurrent = not held and i in sources(uses.union(alike))
        written = [graph.outputs[p] for p in held if graph.producer(graph.outputs[p])]
        is_of_layer = Use.MULTIPLIED in (use for _, use in uses.union(written))
        is_for_later = written and not is_of_layer and (i, Use.COPY) not in read
        if len(held) <= 1 and not (is_recurrent or is_for_later):
            caches[i] = held
    return caches


def _is_copy(node: Node) -> bool:
    is_copy = kinds.is_copy(node) or node.name in ("convert_element_type", "select_n")
    return is_copy and any(map(is_float, node.outputs))


def _rounds(node: Node) -> bool:
    """Whether it takes its operands in 16 bits under a narrow policy."""
    if node.name in kinds.MATMULS:
        return node.params.get("precision") in DEFAULTS or all(map(is_narrow, node.inputs[:2]))
    return isinstance(node.op, Lifted) or kinds.is_kernel(node)


def _step(node: Node, uses: flow.Facts[Uses]) -> Uses:
    if all(dtype_of(var) == jnp.bool_ for var in node.outputs):
        return frozenset()
    if _is_copy(node):
        is_cast = node.name == "convert_element_type"
        return uses.union(x for x in node.inputs if is_cast or is_inexact(x))
    is_matmul = node.name in (*kinds.MATMULS, "attention")
    return frozenset(
        (i, Use.MULTIPLIED if is_matmul or use is Use.MULTIPLIED else Use.COMPUTED)
        for i, use in uses.union(node.inputs)
    )
