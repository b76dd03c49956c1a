"""Evaluating a mask or a bias that depends only on how far a key is from its query.

Such a value is the same all along each diagonal of the scores. So it is evaluated at one point of
each, while the way in which it is built proves that this is enough. Nothing dense is ever made.
"""

import dataclasses
import operator
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from mpjax._jaxpr import kinds
from mpjax._jaxpr.axes import same_axes, window
from mpjax._jaxpr.control import CONTROL
from mpjax._jaxpr.graph import Atom, Graph, Node, Var, dtype_of, shape_of, variables
from mpjax._jaxpr.matching import depth_first

ROW, COLUMN, FIXED, ANY = "row", "column", "fixed", "any"

_COMPARISONS = {name: getattr(operator, name) for name in kinds.COMPARISONS - {"is_finite"}}
_FUNCTIONS: Mapping[str, Callable] = {
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "not": np.invert,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "abs": np.abs,
    "neg": np.negative,
    "sqrt": np.sqrt,
    "square": np.square,
    "pow": np.power,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "select_n": lambda which, *cases: np.choose(np.asarray(which, int), cases),
}
_ARITHMETIC = {*_COMPARISONS, *_FUNCTIONS, *kinds.CASTS, "add", "sub", "div", "integer_pow"}


class Index(NamedTuple):
    """Where one axis is read: at the row or column plus an offset, at the offset, or all over."""

    role: str
    offset: int = 0


class Profile(NamedTuple):
    """A value on each diagonal, and how much it grows with each step down one."""

    values: np.ndarray
    slope: Any = 0


@dataclasses.dataclass(frozen=True, eq=False)
class Scope:
    """A graph, with the values outside that its unchanging inputs stand for."""

    graph: Graph
    outside: Mapping[Var, tuple["Scope", Atom]] = dataclasses.field(default_factory=dict)

    def inside(self, node: Node, body: Graph) -> "Scope":
        links = CONTROL[node.name].links(node)
        changing = {var for _, var in links.repeating}
        fixed = {
            var: (self, atom)
            for atom, var in links.entering
            if var not in changing and shape_of(atom) == shape_of(var)
            if not isinstance(atom, Var) or atom in set(variables(node.inputs))
        }
        return Scope(body, {} if node.name == "custom_linear_solve" else fixed)


class Diagonals:
    """Evaluates values on the diagonals of scores with so many rows and columns."""

    def __init__(self, rows: int, columns: int) -> None:
        self.offsets = np.arange(1 - rows, columns)
        self._points = {ROW: np.maximum(-self.offsets, 0), COLUMN: np.maximum(self.offsets, 0)}
        self._lengths = {ROW: rows, COLUMN: columns}
        self._known: dict[tuple[Var, tuple[Index, ...]], Profile | None] = {}

    def values(self, scope: Scope, atom: Atom, index: Sequence[Index]) -> np.ndarray | None:
        """The value of `atom` at each of `offsets`, if nothing else decides it."""
        with np.errstate(all="ignore"):
            found = depth_first(self._profile, scope, atom, index)
        if found is None or found.slope:
            return None
        return np.broadcast_to(found.values, self.offsets.shape)

    def number(self, scope: Scope, atom: Atom) -> float | None:
        """The one number that `atom` holds throughout, if it is known."""
        values = self.values(scope, atom, [Index(ANY)] * len(shape_of(atom)))
        return None if values is None else float(values[0])

    def is_column(self, scope: Scope, atom: Atom, index: Sequence[Index]) -> bool:
        """Whether `atom` holds each key's own position."""
        found = depth_first(self._profile, scope, atom, index)
        return bool(found and found.slope == 1 and np.all(found.values == self._points[COLUMN]))

    def _profile(
        self, scope: Scope, atom: Atom, index: Sequence[Index]
    ) -> Generator[Any, Any, Any]:
        """Finds the `Profile` of `atom`, or None if it has none."""
        index = tuple(
            Index(FIXED) if n == 1 else i for i, n in zip(index, shape_of(atom), strict=False)
        )
        if not isinstance(atom, Var):
            return self._of_array(atom.val, index)
        if (atom, index) not in self._known:
            if atom in scope.outside:
                found = yield (*scope.outside[atom], index)
            elif node := scope.graph.producer(atom):
                found = yield from self._of_node(scope, node, index)
            else:
                found = self._of_array(scope.graph.consts.get(atom), index)
            self._known[atom, index] = found
        return self._known[atom, index]

    def _of_array(self, array: Any, index: tuple[Index, ...]) -> Profile | None:
        is_extended = hasattr(array, "dtype") and jax.dtypes.issubdtype(
            array.dtype, jax.dtypes.extended
        )
        if array is None or isinstance(array, jax.core.Tracer) or is_extended:
            return None
        spans = (
            slice(None) if role == ANY else slice(offset, offset + self._lengths.get(role, 1))
            for role, offset in index
        )
        array = np.asarray(array)[tuple(spans)]
        first = array[tuple(slice(0, 1 if role == ANY else None) for role, _ in index)]
        if not array.size or not (array == first).all():
            return None
        moving = [role in self._points for role, _ in index]
        earlier, later = (
            first[tuple(span if moves else slice(None) for moves in moving)]
            for span in (slice(None, -1), slice(1, None))
        )
        slope = 0
        if not (earlier == later).all():
            growth = later.astype(np.float64) - earlier.astype(np.float64)
            slope = growth.flat[0]
            if not ((growth == slope).all() and (first == np.round(first)).all()):
                return None
        return Profile(first[tuple(self._points.get(role, 0) for role, _ in index)], slope)

    def _of_node(
        self, scope: Scope, node: Node, index: tuple[Index, ...]
    ) -> Generator[Any, Any, Any]:
        if node.name == "iota":
            role, offset = index[node.params["dimension"]]
            is_exact = dtype_of(node.result).itemsize >= 4 and role != ANY
            values = np.asarray(offset + self._points.get(role, 0), dtype_of(node.result))
            return Profile(values, int(role != FIXED)) if is_exact else None
        if node.name == "jit" and node.bodies:  # One on integers, which is left closed.
            (body,) = node.bodies
            inner = scope.inside(node, body)
            return (yield inner, body.outputs[0], index) if len(node.outputs) == 1 else None
        if (moved := self._index_of_operand(scope, node, index)) is not None:
            return (yield scope, node.inputs[0], moved)
        if node.name not in _ARITHMETIC:
            return None
        operands = []
        for atom in node.inputs:
            if (operand := (yield scope, atom, index)) is None:
                return None
            operands.append(operand)
        return _combined(node, operands)

    def _index_of_operand(
        self, scope: Scope, node: Node, index: tuple[Index, ...]
    ) -> tuple[Index, ...] | None:
        """Where `node` reads its first operand, if it only picks from that."""
        if node.name in kinds.ANNOTATIONS:
            return index
        if node.name in kinds.RESHAPES | kinds.BROADCASTS and (places := same_axes(node, 0)):
            long = (axis for axis, size in enumerate(shape_of(node.result)) if size != 1)
            regrouped = {index[axis].role for axis in long if axis not in places[-1]}
            if node.name == "reshape" and regrouped - {ANY}:
                return None
            return tuple(Index(ANY) if axis is None else index[axis] for axis in places[-1])
        starts: Any = window(node) if node.name == "slice" else [None]
        if node.name == "dynamic_slice":
            starts = [self.number(scope, atom) for atom in node.inputs[1:]]
            room = np.subtract(shape_of(node.inputs[0]), shape_of(node.result))
            starts = starts if None in starts else list(np.clip(starts, 0, room))
        if None in starts:
            return None
        return tuple(Index(i.role, i.offset + int(n)) for i, n in zip(index, starts, strict=True))


def _combined(node: Node, operands: list[Profile]) -> Profile | None:
    values, slopes = zip(*operands, strict=True)
    dtype = dtype_of(node.result)
    # Positions stay exact, and do not wrap around, only in these dtypes.
    keeps_slope = dtype.itemsize >= 4 and dtype.kind in "if"
    if node.name in _COMPARISONS:
        return Profile(_COMPARISONS[node.name](*values)) if slopes[0] == slopes[1] else None
    if node.name in ("add", "sub"):
        operation = np.add if node.name == "add" else np.subtract
        result = operation(*values)
        is_whole = keeps_slope and (result == np.round(result)).all()
        return Profile(result, operation(*slopes)) if is_whole or not any(slopes) else None
    if node.name == "convert_element_type":
        is_exact = keeps_slope or not slopes[0]
        return Profile(np.asarray(values[0]).astype(dtype), slopes[0]) if is_exact else None
    if any(slopes) or (node.name in ("div", "integer_pow") and dtype.kind in "iu"):
        return None
    if node.name == "integer_pow":
        return Profile(np.power(values[0], node.params["y"]))
    return Profile(np.asarray(_FUNCTIONS.get(node.name, np.divide)(*values)).astype(dtype))
