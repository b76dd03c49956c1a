"""What each value of a program derives from, and what it holds."""

import collections
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mpjax._autocast.context import Context
from mpjax._autocast.precision.facts import CONTENTS, LASTING, VECTORS, Origin
from mpjax._autocast.precision.forms import Form, contents_of_constant, contents_of_product, form_of
from mpjax._autocast.precision.patterns import Pattern
from mpjax._autocast.precision.statistics import Roots, carriers, is_product, statistics_of
from mpjax._jaxpr import flow, kinds
from mpjax._jaxpr.graph import (
    Atom,
    Graph,
    Node,
    Var,
    dtype_of,
    is_float,
    is_inexact,
    shape_of,
)

_OF_COPIES = Origin.FIELD | Origin.INTEGER
_COPYING = kinds.COPIES | kinds.CASTS
_OF_OFFSETS = _COPYING | kinds.ELEMENTWISE
_PLACING = kinds.WRITES | kinds.SCATTERED_SUMS | {"select_n"}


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


class Origins:
    """The origin of each value of a program, and the form of each of its matmuls."""

    def __init__(self, graph: Graph, context: Context) -> None:
        self._context = context
        self._roots = Roots()
        self._arrays = None if context.knows_parameters else _find_arrays(graph)
        self.forms: dict[Node, Form] = {}
        seeds = list(map(_with_contents, graph.inputs, context.origins))
        of_constant = functools.partial(_of_constant, not context.knows_parameters)
        self.facts = flow.forward(graph, seeds, Origin.CONSTANT, self._step, of_constant)

    def _step(self, node: Node, origins: flow.Facts[Origin]) -> Origin:
        each, joined = origins.of(node.inputs), origins.union(node.inputs)
        is_matmul = node.name in kinds.MATMULS
        if joined == Origin.OFFSET and all(each) and node.name in _OF_OFFSETS:
            return joined
        if node.name == "finished":
            return joined & LASTING | Origin.MATMUL | Origin.FEATURES
        self._roots.add(node)
        form = self._form(node, each[:2]) if is_matmul else None
        found = joined & LASTING | statistics_of(node, each, self._roots, form)
        if form is None:
            return found | self._contents(node, origins) | _of_copies(node, origins)
        held = (
            self._contents(node, origins)
            if is_product(node)
            else contents_of_product(form, each[:2])
        )
        return found | Origin.MATMUL | held

    def _form(self, node: Node, operands: Sequence[Origin]) -> Form:
        if self._arrays is None:  # A weight times itself is a power, or a Gram matrix.
            is_of_one_array = self._roots.is_own_product(node)
        else:
            is_of_one_array = len(set(self._arrays.of(node.inputs[:2]))) == 1
        if node.record.is_backward:  # The cotangent of a sum is a constant, and no table.
            operands = [Origin.FEATURES if each == Origin.OFFSET else each for each in operands]
        form = form_of(operands, self._context, is_of_one_array)
        self.forms[node] = Form.LAYER if node.record.is_foreign else form
        return self.forms[node]

    def _contents(self, node: Node, origins: flow.Facts[Origin]) -> Origin:
        arrays = carriers(node)
        floats = [atom for atom in arrays if is_inexact(atom)]
        if node.name in _PLACING and len(shape_of(node.result)) == 2:
            # Vectors that are laid out in a matrix make its bands, and no weight.
            floats = [x for x in floats if not _is_vector(self._roots[x])]
            arrays = [x for x in arrays if not is_inexact(x)] + floats
        joined = origins.union(floats)
        if not joined & CONTENTS:  # A mask or an index counts only beside a table.
            joined = origins.union(arrays)
        held = joined & CONTENTS
        if node.name == "random_bits":
            return Origin.DATA
        if isinstance(node.op, Pattern):
            return node.op.origin(joined) & CONTENTS
        if held and node.name in kinds.EXPONENTIALS:
            return held & ~VECTORS | Origin.EXPONENTIAL
        if Origin.EXPONENTIAL in held and node.name in ("log", "log1p"):
            return held & ~Origin.EXPONENTIAL | Origin.FEATURES
        # A solver's result may be anything, unless it is a weight, such as an orthogonal one.
        is_weight = self._context.knows_parameters and self._context.is_weight(joined)
        return held if is_weight or kinds.is_known(node) or not floats else Origin.CONSTANT


def _is_vector(root: Any) -> bool:
    return isinstance(root, Var) and len(shape_of(root)) == 1


def _with_contents(var: Atom, origin: Origin) -> Origin:
    """Returns the origin of a program's input, with what it holds if that is not yet said."""
    if origin & CONTENTS or not (origin & LASTING and shape_of(var)):
        return origin
    is_learned = origin & (Origin.PARAMETER | Origin.MATMUL)
    return origin | (Origin.FEATURES if is_learned else Origin.DATA)


def _of_copies(node: Node, origins: flow.Facts[Origin]) -> Origin:
    if node.name == "iota" or (node.name in kinds.CASTS and is_long(node.inputs[0])):
        own = Origin.INTEGER if is_float(node.result) else Origin.CONSTANT
        return origins.union(node.inputs) & _OF_COPIES | own
    copied = node.inputs[:1] if node.name in (*kinds.LOOKUPS, "pad") else node.inputs
    return origins.union(copied) & _OF_COPIES if node.name in _COPYING else Origin.CONSTANT


def _of_constant(may_be_weight: bool, array: Any) -> Origin:
    if not np.ndim(array):
        is_zero = not isinstance(array, jax.Array | jax.Ref) and array == 0
        return Origin.CONSTANT if is_zero else Origin.OFFSET
    return contents_of_constant(array, may_be_weight=may_be_weight)


def _find_arrays(graph: Graph) -> flow.Facts[int]:
    """Returns the arguments and closed-over arrays that each value holds, with a bit for each."""
    positions = itertools.count(len(graph.inputs))
    bits: dict[int, int] = collections.defaultdict(lambda: 1 << next(positions))

    def step(node: Node, arrays: flow.Facts[int]) -> int:
        if node.name not in kinds.MATMULS:
            return arrays.union(carriers(node))
        # An input that the function makes by itself, such as a grid, counts as one more array.
        return arrays.union(node.inputs) | (0 if all(arrays.of(node.inputs[:2])) else bits[0])

    seeds = [1 << position for position in range(len(graph.inputs))]
    return flow.forward(graph, seeds, 0, step, lambda x: bits[id(x)] if np.ndim(x) else 0)


def is_long(atom: Atom) -> bool:
    """Whether it holds integers, and more of them than bf16 tells apart."""
    return bool(jnp.issubdtype(dtype_of(atom), jnp.integer)) and dtype_of(atom).itemsize > 1
