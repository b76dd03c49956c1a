"""Stretches: the cheap operations between two products, computed wide and kept narrow.

Rounding their intermediates would overflow or stall, and keeping them in f32 for the backward pass
would lose the memory that 16 bits save. So a stretch keeps only its inputs, which are mostly
products' narrow results, and the backward pass computes the rest again inside its own kernels.
"""

import collections
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core

from mpjax._autocast import norms
from mpjax._autocast.frame import Frame
from mpjax._autocast.jaxprs import Atom, bind, dtype_of, replay, shape_of, size, variables
from mpjax._autocast.operations import LINEAR, REDUCTIONS, takes_extremum
from mpjax._autocast.origins import Origin
from mpjax._autocast.plan import Plan
from mpjax._autocast.residuals import fence, round_cotangent

LARGE = 1024  # Elements. Less is not worth the time that a checkpoint takes to trace.


class Backlog:
    """Cheap equations that wait until something else needs their results.

    Waiting joins the two halves of a gated unit, which a product stands between, in one stretch.
    """

    def __init__(self, plan: Plan, frame: Frame) -> None:
        self._plan, self._frame = plan, frame
        self._waiting: dict[core.Var, tuple[int, core.JaxprEqn]] = {}
        self._count = 0
        self._streams: set[core.Var] = set()

    def add(self, eqn: core.JaxprEqn) -> None:
        self._count += 1
        self._waiting.update(dict.fromkeys(eqn.outvars, (self._count, eqn)))

    def compute(self, atoms: Sequence[Atom]) -> None:
        """Evaluates all that `atoms` wait on."""
        eqns = self._ancestors(atoms)
        inside = _uses(eqns)
        # What follows a skip connection keeps its sum, in place of both terms.
        for eqn in eqns:
            if self._is_skip_sum(eqn, inside):
                if Origin.PRODUCT in self._plan.origins[eqn.outvars[0]]:
                    self._streams.update(eqn.outvars)
                self._run(self._ancestors(eqn.outvars))
        self._run(self._ancestors(atoms))

    def _is_skip_sum(self, eqn: core.JaxprEqn, inside: collections.Counter[core.Var]) -> bool:
        total = eqn.outvars[0]
        if eqn.primitive.name != "add" or size(total) < LARGE or not inside[total]:
            return False
        return inside[total] < self._frame.uses[total] or any(
            term not in self._waiting
            and not self._frame.is_narrow(term)
            and shape_of(term) == shape_of(total)
            for term in variables(eqn.invars)
        )

    def _ancestors(self, atoms: Sequence[Atom]) -> list[core.JaxprEqn]:
        found: dict[int, core.JaxprEqn] = {}
        pending = variables(atoms)
        while pending:
            entry = self._waiting.get(pending.pop())
            if entry is not None and entry[0] not in found:
                found[entry[0]] = entry[1]
                pending += variables(entry[1].invars)
        return [found[position] for position in sorted(found)]

    def _run(self, eqns: list[core.JaxprEqn]) -> None:
        frame, inside = self._frame, _uses(eqns)
        made = dict.fromkeys(var for eqn in eqns for var in eqn.outvars)
        inputs = [var for var in inside if var not in made]
        outputs = [var for var in made if frame.uses[var] > inside[var]]
        for var in made:
            del self._waiting[var]
        if frame.is_traced(inputs) and any(map(_keeps_something_large, eqns)):
            results = self._run_checkpointed(eqns, inputs, outputs)
        else:
            results = replay(eqns, {var: frame.read(var) for var in inputs}, outputs)
        frame.write(outputs, results)
        frame.release(eqns)

    def _run_checkpointed(
        self, eqns: list[core.JaxprEqn], inputs: list[core.Var], outputs: list[core.Var]
    ) -> list[Any]:
        args = [self._frame.read_held(var) for var in inputs]
        held = dict(zip(inputs, args, strict=True))
        narrow = {var: held[var].dtype for var in inputs if self._frame.is_narrow(var)}
        dtypes = set(map(self._plan.dtype_multiplied, outputs))
        dtype = dtypes.pop() if len(dtypes) == 1 else None
        packed = [
            norms.pack(var, held[var], eqns, dtype)
            if dtype is not None and var in self._streams
            else None
            for var in inputs
        ]

        def stretch(args: list[Any], packed: list[norms.Packed | None]) -> list[Any]:
            values = {}
            for var, value, copy in zip(inputs, args, packed, strict=True):
                if copy is not None:
                    value = copy.stand_in_for(value)
                elif size(var) >= LARGE:
                    value = fence(value)
                values[var] = value.astype(dtype_of(var)) if var in narrow else value
            return replay(eqns, values, outputs, apply)

        def apply(eqn: core.JaxprEqn, operands: list[Any]) -> list[Any]:
            results = bind(eqn, operands)
            if eqn.primitive.name != "add":
                return results
            # A bias's gradient reads the cotangent that its product takes, and not a wide copy.
            bias, term = sorted(eqn.invars, key=size)
            is_bias = size(bias) < size(term) and shape_of(term) == shape_of(eqn.outvars[0])
            if is_bias and isinstance(term, core.Var) and term in narrow:
                return [round_cotangent(results[0], narrow[term])]
            return results

        # An extremum's gradient goes where the operand equals it, so both must come from one pass.
        policy = None if any(map(takes_extremum, eqns)) else _keep_reductions
        return jax.checkpoint(stretch, prevent_cse=False, policy=policy)(args, packed)


def _keep_reductions(primitive: core.Primitive, *_: Any, **__: Any) -> bool:
    """Their results are small, and computing them again would take a pass over memory."""
    return primitive.name in REDUCTIONS


def _keeps_something_large(eqn: core.JaxprEqn) -> bool:
    return eqn.primitive.name not in LINEAR and size(eqn.outvars[0]) >= LARGE


def _uses(eqns: list[core.JaxprEqn]) -> collections.Counter[core.Var]:
    return collections.Counter(var for eqn in eqns for var in variables(eqn.invars))
