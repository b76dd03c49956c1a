"""Reading the steps around attention's softmax: scales, caps, biases, masks and sinks."""

import functools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from mpjax._autocast.rewrites.attention import layouts
from mpjax._autocast.rewrites.attention.layouts import Layout, Sizes
from mpjax._autocast.rewrites.attention.positions import ANY, COLUMN, ROW, Diagonals, Index, Scope
from mpjax._jaxpr import kinds
from mpjax._jaxpr.axes import window
from mpjax._jaxpr.graph import Atom, Node, Var, dtype_of, is_float, shape_of
from mpjax._jaxpr.matching import operand_orders
from mpjax._ops.attention.spec import HARD_FILL, Arithmetic, Band, Cap, Condition, Mask, Scale, Step

_OPERATIONS = {"add": "add", "sub": "sub", "mul": "mul", "div": "truediv"}
_SIGNS = {"add": 1, "sub": -1}
UNCHANGED = kinds.CASTS | kinds.PLACEMENTS
_KEEP_BOOLEANS = UNCHANGED | layouts.MOVES | kinds.names("mul sub")  # But only as `1 - x`.


class Extra(NamedTuple):
    """A value that a step reads.

    Attributes:
        is_true_at_zero: For a mask, whether it allows a key where it is zero. Else None.
    """

    atom: Atom
    layout: Layout
    is_true_at_zero: bool | None = None


# A part of a mask. An extra that is no mask itself holds the keys' lengths.
_Term = Band | Extra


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
            allowed = _term(which, layout, scores is if_false)
            return self._mask(self._conjuncts(self._scope, allowed), fill, False)
        other = next((pair[1] for pair in operand_orders(node) if pair[0] is scores), None)
        if node.name not in _OPERATIONS or other is None:
            return None
        extra = self._peeled(_term(other, layout))
        if node.name in ("mul", "div") and (factor := self.number(other)):
            return [Scale(factor if node.name == "mul" else 1 / factor)]
        if node.name in _SIGNS and (steps := self._sum(extra, _SIGNS[node.name])) is not None:
            return steps
        if node.name == "mul" and is_weights and (steps := self._dropout(extra)) is not None:
            return steps
        return [Arithmetic(_OPERATIONS[node.name], self._position(extra))]

    def factored(self, atom: Atom) -> tuple[Atom, float]:
        """`atom` as a value times a known number, or else as itself times one."""
        node = self._scope.graph.producer(atom, "mul", "div")
        if not (node and (number := self.number(node.inputs[1]))):
            return atom, 1.0
        return node.inputs[0], number if node.name == "mul" else 1 / number

    def sink(self, logit: Atom, layout: Layout) -> int:
        """The position among the extras of one more logit for each row."""
        return self._position(self._peeled(_term(logit, layout)))

    def _sum(self, bias: Extra, sign: int, depth: int = 4) -> list[Step] | None:
        """The steps that add `sign * bias`, if it is a mask, or a short sum with a mask in it."""
        values = self._values(self._scope, bias)
        if values is not None and not values.any():
            return []
        if found := self._additive_mask(self._scope, bias, sign):
            return self._mask(found[1], found[0], True)
        node = self._scope.graph.producer(bias.atom, *_SIGNS)
        if node is None or dtype_of(node.result) != np.float32 or not depth:
            return None
        terms = [self._peeled(_term(atom, bias.layout)) for atom in node.inputs]
        signs = sign, sign * _SIGNS[node.name]
        steps = [self._sum(*each, depth - 1) for each in zip(terms, signs, strict=True)]
        if steps == [None, None]:
            return None
        for i in (i for i, own in enumerate(steps) if own is None):
            steps[i] = [Arithmetic("add" if signs[i] > 0 else "sub", self._position(terms[i]))]
        return [step for own in steps for step in own or ()]

    def _additive_mask(
        self, scope: Scope, bias: Extra, sign: int, depth: int = 64
    ) -> tuple[float, list[_Term]] | None:
        """If `sign * bias` is zero or else one low number: that number, and where it is zero."""
        bias = self._peeled(bias, scope)
        if (values := self._values(scope, bias)) is not None:
            fills, band = {sign * x for x in values[values != 0].tolist()}, self._band(values == 0)
            is_hard = len(fills) == 1 and min(fills) <= HARD_FILL
            return (fills.pop(), [band]) if is_hard and band else None
        if isinstance(bias.atom, Var) and bias.atom in scope.outside:
            outer, given = scope.outside[bias.atom]
            found = self._additive_mask(outer, bias._replace(atom=given), sign)
            return found and (found[0], _seen_inside(found[1], bias._replace(is_true_at_zero=True)))
        node = scope.graph.producer(bias.atom)
        if node is None or not is_float(node.result):
            return None
        if node.name in ("neg", *UNCHANGED) and depth:
            sign = -sign if node.name == "neg" else sign
            found = self._additive_mask(scope, bias._replace(atom=node.inputs[0]), sign, depth - 1)
            with np.errstate(over="ignore"):
                cast: Any = found and np.asarray(found[0]).astype(dtype_of(node.result))
            return found and (float(cast), found[1])
        for fill, struck, is_negated in self._fills(scope, node):
            if fill is not None and sign * fill <= HARD_FILL:
                allowed = _term(struck, bias.layout, not is_negated)
                return sign * fill, list(self._conjuncts(scope, allowed))
        return None

    def _fills(self, scope: Scope, node: Node) -> Iterator[tuple[float | None, Atom, bool]]:
        """A number, and a mask or its negation, if `node` gives that there and zero elsewhere."""
        number = functools.partial(self._diagonals.number, scope)
        if node.name == "select_n" and dtype_of(node.inputs[0]) == np.bool_:
            if_false, if_true = map(number, node.inputs[1:])
            if 0 in (if_false, if_true):
                yield if_true if if_false == 0 else if_false, node.inputs[0], if_false != 0
        if node.name == "mul":
            for mask, factor in operand_orders(node):
                is_finite = number(factor) not in (-np.inf, np.inf)  # 0 * inf is NaN.
                if is_finite and self._is_boolean(scope, mask):
                    yield number(factor), mask, False

    def _dropout(self, factor: Extra) -> list[Step] | None:
        """Booleans times a number. They are saved in a quarter of the bytes."""
        unscaled, scale = self.factored(factor.atom)
        factor = self._peeled(_term(unscaled, factor.layout))
        if not self._is_boolean(self._scope, factor.atom):
            return None
        kept = self._conjuncts(self._scope, factor._replace(is_true_at_zero=False))
        return [*self._mask(kept, 0.0, False), Scale(scale)]

    def _mask(self, terms: Iterable[_Term], fill: float, is_added: bool) -> list[Step]:
        condition = Condition()
        for term in terms:
            if isinstance(term, Band):
                condition &= Condition(band=term)
            elif term.is_true_at_zero is None:
                condition &= Condition(lengths=(self._position(term),))
            else:
                condition &= Condition(extras=(self._position(term),))
        return [] if condition == Condition() else [Mask(condition, fill, is_added)]

    def _conjuncts(self, scope: Scope, term: Extra) -> Iterator[_Term]:
        """Masks, each as small as it can be, that all hold just where `term` does."""
        pending, seen = [term], set()
        while pending:
            atom, layout, is_negated = term = self._peeled(pending.pop(), scope)
            if (key := (id(atom), layout, is_negated)) in seen:
                continue
            seen.add(key)
            node, values = scope.graph.producer(atom), self._values(scope, term)
            if values is not None and (band := self._band(allowed := (values == 0) == is_negated)):
                yield from () if allowed.all() else [band]
            elif isinstance(atom, Var) and atom in scope.outside:
                outer, given = scope.outside[atom]
                yield from _seen_inside([*self._conjuncts(outer, term._replace(atom=given))], term)
            elif node and (lengths := self._lengths(scope, node, term)):
                yield lengths
            elif node and (choice := self._tested_choice(scope, node, term)):
                pending.append(choice)
            elif node and (operands := self._operands_of_mask(scope, node, bool(is_negated))):
                pending += (_term(x, layout, at_zero) for x, at_zero in reversed(operands))
            else:
                yield term

    def _lengths(self, scope: Scope, node: Node, term: Extra) -> Extra | None:
        """`n`, if `term` allows the keys before position `n`, and that is the same for all rows."""
        if node.name not in (("ge", "le") if term.is_true_at_zero else ("lt", "gt")):
            return None
        operands = node.inputs if node.name in ("lt", "ge") else node.inputs[::-1]
        positions, lengths = (self._peeled(_term(x, term.layout), scope) for x in operands)
        labels = {(label,) for label in layouts.flat(lengths.layout)}
        if dtype_of(lengths.atom) != np.int32 or not labels.isdisjoint(self._roles):
            return None
        is_column = self._diagonals.is_column(scope, positions.atom, self._index(positions))
        return lengths if is_column else None

    def _tested_choice(self, scope: Scope, node: Node, term: Extra) -> Extra | None:
        """`term` by its `mask`, if `node` tells the two numbers of a `where(mask, a, b)` apart."""
        if node.name not in kinds.COMPARISONS - {"is_finite"}:
            return None
        tested = self._peeled(_term(node.inputs[0], term.layout), scope)
        choice = scope.graph.producer(tested.atom, "select_n")
        if choice is None or dtype_of(choice.inputs[0]) != np.bool_ or len(choice.inputs) != 3:
            return None
        *cases, limit = (
            self._diagonals.number(scope, x) for x in (*choice.inputs[1:], node.inputs[1])
        )
        if None in (*cases, limit) or not is_float(tested.atom):
            return None
        if_false, if_true = (getattr(operator, node.name)(case, limit) for case in cases)
        is_negated = bool(term.is_true_at_zero) ^ if_false
        return None if if_false == if_true else _term(choice.inputs[0], tested.layout, is_negated)

    def _operands_of_mask(
        self, scope: Scope, node: Node, is_negated: bool
    ) -> list[tuple[Atom, bool]] | None:
        name, first = node.name, node.inputs[0] if node.inputs else node.result
        if name in ("ne", "eq", "gt") and self._diagonals.number(scope, node.inputs[1]) == 0:
            is_test = name != "gt" or self._is_boolean(scope, first)
            return [(first, is_negated ^ (name == "eq"))] if is_test else None
        if name == "convert_element_type" and dtype_of(node.result) == np.bool_:
            return [(first, is_negated)]
        if name == "sub" and self._is_boolean(scope, node.result):
            return [(node.inputs[1], not is_negated)]
        if not all(self._is_boolean(scope, atom) for atom in node.inputs):
            return None
        if name == "not" and dtype_of(first) != np.bool_:  # On integers it flips every bit.
            return None
        if name in ("not", *UNCHANGED):
            return [(first, is_negated ^ (name == "not"))]
        is_conjunction = name in (("or", "max") if is_negated else ("and", "mul", "min"))
        return [(atom, is_negated) for atom in node.inputs] if is_conjunction else None

    def _is_boolean(self, scope: Scope, atom: Atom) -> bool:
        """Whether it holds only zeros and ones."""
        pending, seen, number = [(scope, atom)], set(), self._diagonals.number
        while pending:
            scope, atom = pending.pop()
            if id(atom) in seen or dtype_of(atom) == np.bool_ or number(scope, atom) in (0, 1):
                continue
            seen.add(id(atom))
            node = scope.graph.producer(atom, *_KEEP_BOOLEANS)
            if isinstance(atom, Var) and atom in scope.outside:
                pending.append(scope.outside[atom])
            elif node and (node.name != "sub" or number(scope, node.inputs[0]) == 1):
                pending += ((scope, each) for each in node.inputs)
            else:
                return False
        return True

    def _band(self, allowed: np.ndarray) -> Band | None:
        offsets = self._diagonals.offsets[allowed]
        is_band = len(offsets) and offsets[-1] - offsets[0] + 1 == len(offsets)
        return Band(int(offsets[0]), int(offsets[-1])) if is_band else None

    def _index(self, extra: Extra) -> list[Index]:
        return [Index(self._roles.get(axis, ANY)) for axis in extra.layout]

    def _values(self, scope: Scope, extra: Extra) -> np.ndarray | None:
        values = self._diagonals.values(scope, extra.atom, self._index(extra))
        return values.astype(float) if values is not None and is_float(extra.atom) else values

    def number(self, atom: Atom) -> float | None:
        return self._diagonals.number(self._scope, atom)

    def _peeled(self, extra: Extra, scope: Scope | None = None) -> Extra:
        """The smallest value that `extra` is only a broadcast of."""
        while node := (scope or self._scope).graph.producer(extra.atom):
            if (layout := layouts.moved(node, extra.layout, self._sizes, 0)) is None:
                break
            extra = extra._replace(atom=node.inputs[0], layout=layout)
        return extra

    def _position(self, extra: Extra) -> int:
        if extra not in self.extras:
            self.extras.append(extra)
        return self.extras.index(extra)


def _term(atom: Atom, layout: Layout, is_true_at_zero: bool | None = None) -> Extra:
    """An operand of an elementwise step whose result has `layout`."""
    return Extra(atom, layouts.of_operand(atom, layout), is_true_at_zero)


def _seen_inside(terms: list[_Term], whole: Extra) -> list[_Term]:
    """The parts of a mask that is built outside a loop. Only its bands can be had inside."""
    bands: list[_Term] = [term for term in terms if isinstance(term, Band)]
    return bands if len(bands) == len(terms) else [*bands, whole]


def find_sink(path: Sequence[Node], softmax: Node) -> Atom | None:
    """The sink of `softmax`, if it has one and nothing else on `path` changes the keys' number.

    A sink is one more logit in each row, which has no value. It is a term of the denominator, or a
    column that is put beside the scores just before the softmax and cut off just after it.
    """
    steps = [node for node in path if node.name not in UNCHANGED]
    resizing = [node for node in steps if node.name in ("concatenate", "pad", "slice")]
    if (sink := softmax.op.sink) is not None:
        if resizing:
            return None
        if isinstance(sink, int):
            return softmax.inputs[sink]
        dtype = np.promote_types(dtype_of(softmax.result), np.float32)
        return core.Literal(dtype.type(sink), jax.core.ShapedArray((), dtype))
    place = steps.index(softmax)
    join, cut = steps[place - 1], steps[place + 1]
    if resizing != [join, cut] or cut.name != "slice" or len(softmax.op.axes) != 1:
        return None
    scores, (axis,) = path[path.index(join) - 1].result, softmax.op.axes
    shape = shape_of(scores)
    if len(join.inputs) != 2 or shape_of(cut.result) != shape:
        return None
    if shape_of(join.result) != (*shape[:axis], shape[axis] + 1, *shape[axis + 1 :]):
        return None
    starts = window(join) if join.name == "pad" else [join.inputs.index(scores)] * len(shape)
    is_undone = window(cut)[axis] == starts[axis] and None not in (*starts, *window(cut))
    return next(atom for atom in join.inputs if atom is not scores) if is_undone else None
