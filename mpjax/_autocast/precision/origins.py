"""What each value of a program derives from, and what it holds."""

import collections
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mpjax._autocast.context import Context
from mpjax._autocast.precision.facts import CONTENTS, LASTING, VECTORS, Origin
from mpjax._autocast.precision.forms import Form, contents_of_product, form_of, is_table
from mpjax._autocast.precision.patterns import Pattern
from mpjax._jaxpr import flow, kinds
from mpjax._jaxpr.graph import Atom, Graph, Node, dtype_of, is_float, is_inexact, shape_of, size

_OF_COPIES = Origin.FIELD | Origin.INTEGER
_STATISTICS = Origin.SQUARE | Origin.SUM | Origin.MOMENT | Origin.UNIT
_COPYING = kinds.COPIES | kinds.CASTS
_KEEPING_ROOT = kinds.RESHAPES | kinds.BROADCASTS | kinds.ANNOTATIONS | kinds.CASTS | kinds.FACTORS
_KEEPING_STATISTICS = _COPYING | kinds.LINEAR | kinds.KINKS | {"sqrt", "rsqrt"}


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
        # By its id, what each value is made from by a change of layout or by factors alone.
        self._roots: dict[int, int] = {}
        self._arrays = None if context.knows_parameters else _find_arrays(graph)
        self.forms: dict[Node, Form] = {}
        seeds = list(map(_with_contents, graph.inputs, context.origins))
        self.facts = flow.forward(graph, seeds, Origin.CONSTANT, self._step, self._of_constant)

    def _of_constant(self, array: Any) -> Origin:
        if not np.ndim(array):
            is_literal = not isinstance(array, jax.Array | jax.Ref)
            return Origin.OFFSET if is_literal and array != 0 else Origin.CONSTANT
        may_be_weight = not (self._context.knows_parameters or is_table(array))
        return Origin.DATA if may_be_weight else Origin.CONSTANT

    def _step(self, node: Node, origins: flow.Facts[Origin]) -> Origin:
        joined = origins.union(node.inputs)
        is_matmul = node.name in kinds.MATMULS
        if joined == Origin.OFFSET and not is_matmul and all(origins.of(node.inputs)):
            return joined
        lasting = joined & LASTING
        if node.name == "finished":
            return lasting | Origin.MATMUL | Origin.FEATURES
        found = lasting | self._statistics(node, origins)
        if not is_matmul:
            return found | self._contents(node, origins) | _of_copies(node, origins)
        operands = origins.of(node.inputs[:2])
        is_of_one_array = self._arrays and len(set(self._arrays.of(node.inputs[:2]))) == 1
        form = form_of(operands, self._context, bool(is_of_one_array))
        self.forms[node] = form = Form.LAYER if node.record.is_foreign else form
        if _is_product(node):
            return found | Origin.MATMUL | self._contents(node, origins)
        return found | Origin.MATMUL | contents_of_product(form, operands)

    def _contents(self, node: Node, origins: flow.Facts[Origin]) -> Origin:
        carriers = _carriers(node)
        joined = origins.union(filter(is_inexact, carriers))
        if not joined & CONTENTS:  # A mask or an index counts only beside a table.
            joined = origins.union(carriers)
        held = joined & CONTENTS
        if len(carriers) == 1 and node.name in _KEEPING_ROOT:
            self._roots[id(node.result)] = self._root(carriers[0])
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
        return held if is_weight or kinds.is_known(node) else Origin.CONSTANT

    def _statistics(self, node: Node, origins: flow.Facts[Origin]) -> Origin:
        """Returns whether the result is a square, a sum or a moment, or is over a moment."""
        name, each = node.name, origins.of(node.inputs)
        if name in ("mul", "div", "square", "dot_general"):
            return self._statistics_of_product(node, each)
        given = origins.union(node.inputs) & _STATISTICS
        if name in kinds.SUMS:
            return Origin.MOMENT if given & (Origin.SQUARE | Origin.MOMENT) else Origin.SUM
        if name == "norm":
            return Origin.UNIT
        is_kept = name in _KEEPING_STATISTICS or node.params.get("y") == -1
        return given if is_kept else Origin.CONSTANT

    def _statistics_of_product(self, node: Node, each: Sequence[Origin]) -> Origin:
        is_own_product = self._root(node.inputs[0]) == self._root(node.inputs[-1])
        is_square = node.name == "square" or (node.name != "div" and is_own_product)
        if node.name == "dot_general" and not _is_product(node):
            unit = each[0] & each[1] & Origin.UNIT
            return unit | Origin.MOMENT if is_square else unit
        is_whole = [size(atom) >= size(node.result) for atom in node.inputs]
        if node.name == "div":
            is_whole[1] = False
        elif not any(is_whole):
            are_sums = all(origin & (Origin.SUM | Origin.MOMENT) for origin in each)
            return Origin.MOMENT if are_sums or is_square else Origin.CONSTANT
        found = Origin.SQUARE if is_square else Origin.CONSTANT
        for origin, whole in zip(each, is_whole, strict=True):
            if whole:
                found |= origin & _STATISTICS
            elif Origin.MOMENT in origin:
                found |= Origin.UNIT
        return found

    def _root(self, atom: Atom) -> int:
        return self._roots.get(id(atom), id(atom))


def _with_contents(var: Atom, origin: Origin) -> Origin:
    """Returns the origin of a program's input, with what it holds if that is not yet said."""
    if origin & CONTENTS or not (origin & LASTING and shape_of(var)):
        return origin
    is_learned = origin & (Origin.PARAMETER | Origin.MATMUL)
    return origin | (Origin.FEATURES if is_learned else Origin.DATA)


def _carriers(node: Node) -> Sequence[Atom]:
    """Returns the operands whose contents the result has.

    A scalar has none, and nor has a factor that is broadcast over a matrix: a stencil times a
    learned step is no weight, and a weight over its norm is still one.
    """
    arrays = [atom for atom in node.inputs if shape_of(atom)]
    if node.name not in ("mul", "div", "dot_general"):
        return arrays
    whole = [atom for atom in arrays if size(atom) == size(node.result)]
    return [x for x in whole if sum(n != 1 for n in shape_of(x)) > 1] or arrays


def _is_product(node: Node) -> bool:
    """Whether it is a dot with one term in each sum, as `einsum` writes an elementwise product."""
    summed = node.params["dimension_numbers"][0][0] if node.name == "dot_general" else None
    return summed is not None and all(shape_of(node.inputs[0])[axis] == 1 for axis in summed)


def _of_copies(node: Node, origins: flow.Facts[Origin]) -> Origin:
    if node.name == "iota" or (node.name in kinds.CASTS and is_long(node.inputs[0])):
        own = Origin.INTEGER if is_float(node.result) else Origin.CONSTANT
        return origins.union(node.inputs) & _OF_COPIES | own
    copied = node.inputs[:1] if node.name in (*kinds.LOOKUPS, "pad") else node.inputs
    return origins.union(copied) & _OF_COPIES if node.name in _COPYING else Origin.CONSTANT


def _find_arrays(graph: Graph) -> flow.Facts[int]:
    """Returns the arguments and closed-over arrays that each value holds, with a bit for each."""
    bits: dict[int, int] = collections.defaultdict(lambda: 1 << len(graph.inputs) + len(bits))

    def step(node: Node, arrays: flow.Facts[int]) -> int:
        return arrays.union(node.inputs if node.name in kinds.MATMULS else _carriers(node))

    seeds = [1 << position for position in range(len(graph.inputs))]
    return flow.forward(graph, seeds, 0, step, lambda x: bits[id(x)] if np.ndim(x) else 0)


def is_long(atom: Atom) -> bool:
    """Whether it holds integers, and more of them than bf16 tells apart."""
    return bool(jnp.issubdtype(dtype_of(atom), jnp.integer)) and dtype_of(atom).itemsize > 1
