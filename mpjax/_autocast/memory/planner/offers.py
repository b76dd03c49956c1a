"""The forms in which a value may be saved. `tolerance.py` says whether its readers bear one."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp

from mpjax._autocast.memory.planner.survey import (
    LARGE_HEAD,
    Demands,
    Survey,
    dtype_that_holds,
    is_large,
)
from mpjax._autocast.precision.facts import Demand, may_be_rounded
from mpjax._autocast.precision.patterns import Norm
from mpjax._jaxpr import kinds
from mpjax._jaxpr.graph import Graph, Node, Var, dtype_of, is_float, shape_of, size
from mpjax._jaxpr.matching import reached, source
from mpjax._ops import thresholds
from mpjax._ops.copies import BITS, F16, INT8, Copy

_SHORTEST_ROW = 16  # The scales of a shorter one take a good part of what its codes save.


class Offer(NamedTuple):
    """A way to save a value: as `copy`, or else as it is.

    Attributes:
        is_exact: Whether it loses nothing.
        is_rounded: Whether the value is worth only 16 bits' digits, whatever its dtype.
        demands: Those of the whole program, if its forward pass rounds nothing.
    """

    copy: Copy | None
    is_exact: bool = True
    is_rounded: bool = False
    demands: Demands | None = None


class Value:
    """A value, with what reads it but for names and shardings."""

    def __init__(self, survey: Survey, graph: Graph, var: Var, demands: Demands) -> None:
        self._survey, self._graph, self._var, self._demand = survey, graph, var, demands[var]
        found = reached(graph.users[var], lambda n: graph.readers(n) * (n.name in kinds.PLACEMENTS))
        self._users = users = [node for node in found if node.name not in kinds.PLACEMENTS]
        norms = (n for n in users if isinstance(n.op, Norm) and size(n.inputs[0]) == size(var))
        self._norm = next((n for n in norms if survey.allows_copy(graph, n, demands)), None)
        self._matmuls = [n for n in users if n.name in kinds.MATMULS and survey.bears_rounding(n)]
        self._is_result = survey.follows_from_result(graph, graph.producer(var))
        savings = set(map(survey.saving, [self._norm] if self._norm else users))
        is_planned = self._norm or survey.is_activation(var)
        is_logits = survey.follows_head[var] & LARGE_HEAD
        self._saving: Any = savings.pop() if len(savings) == 1 else None
        self._may_copy = bool(self._saving and is_planned and shape_of(var) and not is_logits)

    def offers(self, *, for_checkpoint: bool = False, is_transient: bool = False) -> list[Offer]:
        """Returns the ways to save it, the smallest first.

        It may be saved `for_checkpoint`, or be `is_transient`, which is to be made by one.
        """
        if not self._may_copy:
            return [Offer(None)]
        if not is_float(self._var):
            is_drawn = for_checkpoint and self._graph.producer(self._var)  # An input is shared.
            return [*(self._in_bits() if is_drawn else ()), Offer(None)]
        is_rounded, saving = self._is_rounded, self._saving
        is_wanted = for_checkpoint or saving.by_storage or saving.is_int8
        if is_transient:
            is_allowed = self._norm or (self._is_result and saving.dtype != F16)
        else:
            is_allowed = self._is_read_by_layer or is_rounded
            is_allowed = is_allowed or (is_wanted and may_be_rounded(self._demand))
        copies = self._copies(is_rounded, is_transient) if is_allowed else ()
        demands = self._survey.demands if saving.is_wide else None
        return [
            *(Offer(copy, is_exact, is_rounded, demands) for copy, is_exact in copies),
            Offer(None),
        ]

    @property
    def _is_read_by_layer(self) -> bool:
        """Whether it is on its way to a matmul, by steps whose derivatives are known."""
        return bool(self._norm or self._is_result or self._matmuls)

    @property
    def _is_rounded(self) -> bool:
        """Whether it has 16 bits' digits, or would have them under 16-bit compute."""
        survey, graph, var = self._survey, self._graph, self._var
        layer = graph.producer(source(graph, var, kinds.MOVES | kinds.PLACEMENTS))
        is_result = layer and survey.bears_rounding(layer) and may_be_rounded(self._demand)
        return (
            bool(self._saving.by_storage and is_result) or dtype_that_holds(graph, var) is not None
        )

    def _in_bits(self) -> Iterator[Offer]:
        aval: Any = self._var.aval
        is_mask = (
            aval.dtype == BITS and is_large(self._var) and not aval.sharding.mesh.explicit_axes
        )
        if is_mask and isinstance(aval.shape[-1], int) and aval.shape[-1] % 8 == 0:
            yield Offer(Copy(aval.shape, (), False, BITS))

    def _copies(self, is_rounded: bool, is_transient: bool) -> Iterator[tuple[Copy, bool]]:
        """Yields each copy, and whether it is exact."""
        var, dtype, shape = self._var, self._saving.dtype, shape_of(self._var)
        last = (len(shape) - 1,)
        is_centred = Demand.SUMMED in self._demand and not (is_rounded or self._is_read_by_layer)
        norm = self._norm and self._norm.op
        form = Copy(shape, last, is_centred, dtype)
        if norm:
            form = Copy(norm.shape, norm.axes, norm.is_centred, dtype)
        # A row's mean and scale must not come from values that its readers drop, such as markers.
        is_read_whole = (
            is_rounded
            or self._is_read_by_layer
            or any(map(kinds.is_narrowing, self._users))
            or (not is_centred and all(map(_drops_nothing, self._users)))
        )
        if is_read_whole and not is_transient and self._suits_int8(form.shape):
            yield dataclasses.replace(form, dtype=INT8), False
        if dtype is None or dtype.itemsize >= dtype_of(var).itemsize:
            return
        if dtype == F16 and not (norm or is_centred):
            form = dataclasses.replace(form, axes=self._token_axes())
        is_exact = not norm and dtype_that_holds(self._graph, var) == dtype
        if is_read_whole and (norm or is_large(var) or (self._is_result and dtype != F16)):
            yield form, is_exact
        if dtype == jnp.bfloat16 and is_large(var) and (form.is_centred or not is_read_whole):
            yield Copy(shape, last, False, dtype), False

    def _suits_int8(self, shape: tuple[Any, ...]) -> bool:
        """Attention's weights, and a product's operands of which none is a weight, need 16 bits."""
        is_long = len(shape) > 1 and isinstance(shape[-1], int) and shape[-1] >= _SHORTEST_ROW
        is_for_layers = all(self._survey.weight_of(node) is not None for node in self._matmuls)
        is_for_layers &= not self._graph.producer(self._var, "softmax")
        is_many = size(self._var) >= thresholds.INT8_ELEMENTS
        return self._saving.is_int8 and is_long and is_many and is_for_layers

    def _token_axes(self) -> tuple[int, ...]:
        """Returns the axes that an f16 layer beside it writes or sums over, or else its last."""
        var, shape = self._var, shape_of(self._var)
        for node in filter(None, (self._graph.producer(var), *self._users)):
            spec, atoms = kinds.matmul_spec(node), [*node.inputs[:2], *node.outputs]
            ranks = [len(shape_of(atom)) for atom in atoms]
            if spec and var in atoms and (axes := spec.features(atoms.index(var), ranks)):
                return axes
        first = len(shape) - 1
        while first > 1 and isinstance(n := math.prod(shape[first:]), int) and n < _SHORTEST_ROW:
            first -= 1
        return tuple(range(first, len(shape)))


def _drops_nothing(node: Node) -> bool:
    is_activation = len(node.inputs) == 1 and shape_of(node.inputs[0]) == shape_of(node.outputs[0])
    return (is_activation and is_float(node.result)) or node.name == "add"
