"""Which values are worth a smaller copy, and the nodes that make one and read it."""

import dataclasses
import math
from typing import Any

import jax

from mpjax._jaxpr import kinds
from mpjax._jaxpr.graph import Atom, Graph, Node, Var, is_float, is_narrow, shape_of, size
from mpjax._jaxpr.matching import source
from mpjax._jaxpr.tracing import trace_in_place_of
from mpjax._ops import thresholds
from mpjax._ops.copies import F16, INT8, Copy, Restore, Save
from mpjax._ops.matmul import RESULT
from mpjax._policy import PrecisionPolicy

_SHORTEST_ROW = 16  # The scales of a shorter one take a good part of what its codes save.


def saves_int8(policy: PrecisionPolicy | None) -> bool:
    return policy is not None and policy.options.get("saved") == "int8"


def suits_int8(var: Var, shape: tuple[Any, ...]) -> bool:
    is_long = len(shape) > 1 and isinstance(shape[-1], int) and shape[-1] >= _SHORTEST_ROW
    return is_long and size(var) >= thresholds.INT8_ELEMENTS


def plain_copy(var: Var, dtype: Any = INT8) -> Copy:
    return Copy(shape_of(var), (len(shape_of(var)) - 1,), False, dtype)


def saves_f16(policy: PrecisionPolicy | None) -> bool:
    return policy is not None and policy.compute_dtype == F16


def f16_copy(graph: Graph, var: Var) -> Copy | None:
    """A copy with a scale for each token, unless `var` is too small to gain by one."""
    shape = shape_of(var)
    if is_narrow(var) or not is_float(var) or size(var) < thresholds.RECOMPUTED_ELEMENTS:
        return None
    first = len(shape) - 1
    while first > 1 and isinstance(row := math.prod(shape[first:]), int) and row < _SHORTEST_ROW:
        first -= 1
    return Copy(shape, _features(graph, var) or tuple(range(first, len(shape))), False, F16)


def _features(graph: Graph, var: Var) -> tuple[int, ...]:
    """The axes of `var` that an f16 layer beside it writes or sums over, if there is one."""
    for node in filter(None, (graph.producer(var), *graph.users[var])):
        spec, atoms = kinds.matmul_spec(node), [*node.inputs[:2], *node.outputs]
        ranks = [len(shape_of(atom)) for atom in atoms]
        if spec and var in atoms and (axes := spec.features(atoms.index(var), ranks)):
            return axes
    return ()


def has_f16_digits(graph: Graph, atom: Atom) -> bool:
    """Whether `atom` is the rounded result of an f16 matmul, of which an f16 copy is exact."""
    node = graph.producer(source(graph, atom, kinds.MOVES), "matmul")
    return node is not None and node.op.spec.rounded[RESULT]


@dataclasses.dataclass(frozen=True)
class Saved:
    """The node that makes a copy, and the op that reads its results."""

    node: Node
    restore: Restore

    @classmethod
    def of(cls, var: Var, copy: Copy, reader: Node) -> "Saved":
        structures = []

        def save(x: jax.Array) -> Any:
            structures.append(jax.tree.structure(saved := copy.save(x)))
            return saved

        node = reader.beside(Save(copy), [var], [])
        parts = tuple(Var(part.aval) for part in trace_in_place_of(node, save).outputs)
        return cls(node.replace(outputs=parts), Restore(copy, structures[0], var.aval))
