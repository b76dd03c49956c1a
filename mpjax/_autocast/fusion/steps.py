"""Reading the elementwise steps around attention's softmax: scales, caps, biases and masks."""

import functools
import operator
from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from mpjax._autocast.fusion import layouts
from mpjax._autocast.fusion.layouts import Layout, Sizes
from mpjax._autocast.fusion.positions import ANY, COLUMN, ROW, Diagonals, Index, Scope
from mpjax._jaxpr.graph import Atom, Node, Var, dtype_of, shape_of
from mpjax._jaxpr.matching import operand_orders
from mpjax._ops.attention import HARD_FILL, Arithmetic, Band, Cap, Mask, Scale, Step

_OPERATIONS = {"add": "add", "sub": "sub", "mul": "mul", "div": "truediv"}


class Extra(NamedTuple):
    """A value that a step reads.

    Attributes:
        is_true_at_zero: For a mask, whether it allows a key where it is zero. Else None.
    """

    atom: Atom
    layout: Layout
    is_true_at_zero: bool | None = None


class StepReader:
    """Turns nodes into steps, and collects the extras that those read.

    Args:
        row: The label of the queries' positions.
        column: That of the keys'.
    """

    def __init__(self, scope: Scope, sizes: Sizes, row: int, column: int) -> None:
        self._scope, self._sizes = scope, sizes
        self._roles: dict[tuple[int, ...], str] = {(row,): ROW, (column,): COLUMN}
        self._diagonals = Diagonals(sizes[row], sizes[column])
        self.extras: list[Extra] = []

    def read(self, node: Node, scores: Atom, layout: Layout, is_weights: bool) -> list[Step] | None:
        """The steps that `node` takes on `scores`, or None if attention cannot hold them."""
        if node.name == "tanh":
            return [Cap()]
        if node.name == "select_n" and len(node.inputs) == 3 and scores is not node.inputs[0]:
            which, if_false, if_true = node.inputs
            fill = self.number(if_false if scores is if_true else if_true)
            if fill is None or dtype_of(which) != np.bool_:
                return None
            return self._mask(self._term(which, layout, scores is if_false), fill, False)
        other = next((pair[1] for pair in operand_orders(node) if pair[0] is scores), None)
        if node.name not in _OPERATIONS or other is None:
            return None
        extra = self._peeled(self._term(other, layout))
        if node.name in ("mul", "div") and (factor := self.number(other)):
            return [Scale(factor if node.name == "mul" else 1 / factor)]
        if node.name == "add" and (steps := self._additive_mask(extra)) is not None:
            return steps
        if node.name == "mul" and is_weights and (steps := self._dropout(extra)) is not None:
            return steps
        return [Arithmetic(_OPERATIONS[node.name], self._position(extra))]

    def _additive_mask(self, bias: Extra) -> list[Step] | None:
        """A bias that is zero or else one low number."""
        values = self._values(self._scope, bias)
        if values is not None:
            fills = set(values[values != 0].tolist())
            is_hard = len(fills) == 1 and min(fills) <= HARD_FILL
            band = self._band(values == 0) if is_hard else None
            return [Mask(band, (), fills.pop(), True)] if band else None if fills else []
        select = self._scope.graph.producer(bias.atom, "select_n")
        if select is None or len(select.inputs) != 3 or dtype_of(select.inputs[0]) != np.bool_:
            return None
        if_false, if_true = map(self.number, select.inputs[1:])
        fill = if_true if if_false == 0 else if_false if if_true == 0 else None
        if fill is None or not fill <= HARD_FILL:
            return None
        return self._mask(self._term(select.inputs[0], bias.layout, if_false == 0), fill, True)

    def _dropout(self, factor: Extra) -> list[Step] | None:
        """Booleans times a number. They are saved in a quarter of the bytes."""
        graph, scale = self._scope.graph, 1.0
        node = graph.producer(factor.atom, "mul", "div")
        if node and (number := self.number(node.inputs[1])):
            scale = number if node.name == "mul" else 1 / number
            factor = self._peeled(self._term(node.inputs[0], factor.layout))
        if not self._is_boolean(self._scope, factor.atom):
            return None
        return [*self._mask(factor._replace(is_true_at_zero=False), 0.0, False), Scale(scale)]

    def _mask(self, allowed: Extra, fill: float, is_added: bool) -> list[Step]:
        terms = list(self._conjuncts(self._scope, allowed))
        bands = [term for term in terms if isinstance(term, Band)]
        extras = tuple(self._position(term) for term in terms if isinstance(term, Extra))
        band = functools.reduce(operator.and_, bands) if bands else None
        return [Mask(band, extras, fill, is_added)] if terms else []

    def _conjuncts(self, scope: Scope, term: Extra) -> Iterator[Band | Extra]:
        """Masks, each as small as it can be, that all hold just where `term` does."""
        term = self._peeled(term, scope)
        atom, layout, is_negated = term
        if (values := self._values(scope, term)) is not None:
            allowed = (values == 0) == is_negated
            if allowed.all():
                return
            if band := self._band(allowed):
                yield band
                return
        if isinstance(atom, Var) and atom in scope.outside:
            outer, given = scope.outside[atom]
            parts = list(self._conjuncts(outer, term._replace(atom=given)))
            bands = [part for part in parts if isinstance(part, Band)]
            yield from bands
            if len(bands) < len(parts):
                yield term
            return
        node = scope.graph.producer(atom)
        operands = self._operands_of_mask(scope, node, bool(is_negated)) if node else None
        if operands is None:
            yield term
        for operand, is_true_at_zero in operands or ():
            yield from self._conjuncts(scope, self._term(operand, layout, is_true_at_zero))

    def _operands_of_mask(
        self, scope: Scope, node: Node, is_negated: bool
    ) -> list[tuple[Atom, bool]] | None:
        name, first = node.name, node.inputs[0] if node.inputs else node.result
        if name in ("ne", "eq", "gt") and self._diagonals.number(scope, node.inputs[1]) == 0:
            is_test = name != "gt" or self._is_boolean(scope, first)
            return [(first, is_negated ^ (name == "eq"))] if is_test else None
        if name == "convert_element_type" and dtype_of(node.result) == np.bool_:
            return [(first, is_negated)]
        if not all(self._is_boolean(scope, atom) for atom in node.inputs):
            return None
        if name in ("convert_element_type", "pvary") or name == "not":
            return [(first, is_negated ^ (name == "not"))]
        is_conjunction = name in (("or", "max") if is_negated else ("and", "mul", "min"))
        return [(atom, is_negated) for atom in node.inputs] if is_conjunction else None

    def _is_boolean(self, scope: Scope, atom: Atom) -> bool:
        """Whether it holds only zeros and ones."""
        if dtype_of(atom) == np.bool_:
            return True
        if isinstance(atom, Var) and atom in scope.outside:
            return self._is_boolean(*scope.outside[atom])
        names = ("convert_element_type", "broadcast_in_dim", "reshape", "transpose", "mul")
        node = scope.graph.producer(atom, *names)
        return node is not None and all(self._is_boolean(scope, each) for each in node.inputs)

    def _band(self, allowed: np.ndarray) -> Band | None:
        offsets = self._diagonals.offsets[allowed]
        is_band = len(offsets) and offsets[-1] - offsets[0] + 1 == len(offsets)
        return Band(int(offsets[0]), int(offsets[-1])) if is_band else None

    def _values(self, scope: Scope, extra: Extra) -> np.ndarray | None:
        index = [Index(self._roles.get(axis, ANY)) for axis in extra.layout]
        values = self._diagonals.values(scope, extra.atom, index)
        return (
            values
            if values is None or not jnp.issubdtype(values.dtype, jnp.floating)
            else values.astype(float)
        )

    def number(self, atom: Atom) -> float | None:
        return self._diagonals.number(self._scope, atom)

    @staticmethod
    def _term(atom: Atom, layout: Layout, is_true_at_zero: bool | None = None) -> Extra:
        return Extra(atom, layouts.of_term(layout, shape_of(atom)), is_true_at_zero)

    def _peeled(self, extra: Extra, scope: Scope | None = None) -> Extra:
        """The smallest value that `extra` is only a broadcast of."""
        while node := (scope or self._scope).graph.producer(extra.atom):
            layout = layouts.of_operand(node, extra.layout, self._sizes) if node.inputs else None
            if layout is None:
                break
            extra = extra._replace(atom=node.inputs[0], layout=layout)
        return extra

    def _position(self, extra: Extra) -> int:
        self.extras.append(extra)
        return len(self.extras) - 1
