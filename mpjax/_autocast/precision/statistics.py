"""Which values are squares, sums, moments or cosines, whose terms may cancel a matmul's result."""

from collections.abc import Sequence
from typing import Any

from mpjax._autocast.precision.facts import STATISTICS, VECTORS, Origin
from mpjax._autocast.precision.forms import Form
from mpjax._jaxpr import kinds
from mpjax._jaxpr.graph import Atom, Node, Var, shape_of, size

_KEEPING_ROOT = kinds.RESHAPES | kinds.BROADCASTS | kinds.ANNOTATIONS | kinds.CASTS | kinds.FACTORS
_KEEPING = kinds.COPIES | kinds.LINEAR | kinds.KINKS | kinds.EXTREMES | {"sqrt", "rsqrt"}
_SUMMED = Origin.SUM | Origin.MOMENT


def carriers(node: Node) -> Sequence[Atom]:
    """Returns the operands whose contents the result has.

    A scalar has none, and nor has a factor that is broadcast over a matrix: a stencil times a
    learned step is no weight, and a weight over its norm is still one.
    """
    arrays = [atom for atom in node.inputs if shape_of(atom)]
    if node.name not in ("mul", "div", "dot_general"):
        return arrays
    whole = [atom for atom in arrays if size(atom) == size(node.result)]
    return [x for x in whole if sum(n != 1 for n in shape_of(x)) > 1] or arrays


def is_product(node: Node) -> bool:
    """Whether it is a dot with one term in each sum, as `einsum` writes an elementwise product."""
    summed = node.params["dimension_numbers"][0][0] if node.name == "dot_general" else None
    return summed is not None and all(shape_of(node.inputs[0])[axis] == 1 for axis in summed)


class Roots:
    """What each value is, but for its layout and its factors. Nodes are added in their order."""

    def __init__(self) -> None:
        self._roots: dict[Var, Any] = {}
        self._firsts: dict[tuple[Any, ...], Var] = {}
        self._multiplied: dict[Var, list[Any]] = {}

    def __getitem__(self, atom: Atom) -> Any:
        return self._roots.get(atom, atom) if isinstance(atom, Var) else id(atom)

    def add(self, node: Node) -> None:
        if node.name in _KEEPING_ROOT and len(arrays := carriers(node)) == 1:
            self._roots[node.result] = self[arrays[0]]
        elif node.name in ("sub", "slice"):  # Code may write `x - mean` or `x[:n]` twice.
            key = (*map(self.__getitem__, node.inputs), *node.params.values())
            self._roots[node.result] = self._firsts.setdefault(key, node.result)
        elif node.name == "dot_general":
            self._multiplied[node.result] = [self[atom] for atom in node.inputs]

    def is_own_product(self, node: Node) -> bool:
        """Whether it multiplies a value with itself, or elementwise as in `(x @ metric) * x`."""
        a, b = self[node.inputs[0]], self[node.inputs[-1]]
        is_form = a in self._multiplied.get(b, ()) or b in self._multiplied.get(a, ())
        return bool(a == b or (node.name == "mul" and is_form))


def statistics_of(node: Node, each: Sequence[Origin], roots: Roots, form: Form | None) -> Origin:
    """Returns those of `STATISTICS` that the result has, given each operand's origin."""
    name, given = node.name, Origin.CONSTANT
    if name in ("mul", "div", "square") or is_product(node):
        return _of_product(node, each, name != "div" and roots.is_own_product(node))
    if name in kinds.ADDITIONS:  # Values less their mean are no sum.
        whole = [o for o, x in zip(each, node.inputs, strict=True) if size(x) == size(node.result)]
        each = whole or each
    for origin in each:
        given |= origin & STATISTICS
    total = Origin.MOMENT if given & (Origin.SQUARE | Origin.MOMENT) else Origin.SUM
    if name == "dot_general":
        # Layers and similarities make new values. Any other dot, or one with a vector, is a sum.
        is_new = form in (Form.LAYER, Form.SIMILARITY)
        is_sum = not is_new or any(len(shape_of(x)) == 1 for x in node.inputs)
        unit = each[0] & each[1] & Origin.UNIT
        if roots.is_own_product(node):
            return unit | Origin.MOMENT
        return unit | total if is_sum else unit
    if name in kinds.SUMS:
        return total | given & Origin.UNIT
    if name in kinds.ADDITIONS and sum(Origin.UNIT in origin for origin in each) < 2:
        return given & ~Origin.UNIT
    is_kept = name in _KEEPING or node.params.get("y") == -1
    return Origin.UNIT if name == "norm" else given if is_kept else Origin.CONSTANT


def _of_product(node: Node, each: Sequence[Origin], is_square: bool) -> Origin:
    is_whole = [size(atom) >= size(node.result) for atom in node.inputs]
    if node.name == "div":
        is_whole[1] = False
    elif not any(is_whole):
        is_moment = is_square or all(origin & _SUMMED for origin in each)
        return Origin.MOMENT if is_moment else Origin.CONSTANT
    found = Origin.CONSTANT
    # A moment that scales vectors is a factor, even if it was broadcast to their size.
    pairs = list(zip(each, is_whole, strict=True))
    has_vectors = any(whole and o & VECTORS and not o & _SUMMED for o, whole in pairs)
    for origin, whole in pairs:
        if whole and not (has_vectors and Origin.MOMENT in origin):
            found |= origin & STATISTICS
        elif Origin.MOMENT in origin:
            found |= Origin.UNIT
    if is_square:
        found |= Origin.MOMENT if Origin.SUM in found else Origin.SQUARE
    return found
