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

from mpjax._autocast.frame import Frame
from mpjax._autocast.jaxprs import Atom, bind, replay, size, variables
from mpjax._autocast.operations import LINEAR, REDUCTIONS
from mpjax._autocast.residuals import fence, round_cotangent

LARGE = 1024  # Elements. Less is not worth the time that a checkpoint takes to trace.


class Backlog:
    """Cheap equations that wait until something else needs their results.

    Waiting joins the two halves of a gated unit, which a product stands between, in one stretch.
    """

    def __init__(self, frame: Frame) -> None:
        self._frame = frame
        self._waiting: dict[core.Var, tuple[int, core.JaxprEqn]] = {}
        self._count = 0

    def add(self, eqn: core.JaxprEqn) -> None:
        self._count += 1
        self._waiting.update(dict.fromkeys(eqn.outvars, (self._count, eqn)))

    def compute(self, atoms: Sequence[Atom]) -> None:
        """Evaluates all that `atoms` wait on."""
        eqns = self._ancestors(atoms)
        # The sum on a skip connection is kept itself, in place of both its terms.
        inside = _uses(eqns)
        for eqn in eqns:
            result = eqn.outvars[0]
            if eqn.primitive.name == "add" and 0 < inside[result] < self._frame.uses[result]:
                self._run(self._ancestors([result]))
        self._run(self._ancestors(atoms))

    def _ancestors(self, atoms: Sequence[Atom]) -> list[core.JaxprEqn]:
        found: dict[int, core.JaxprEqn] = {}
        pending = variables(atoms)
        while pending:
            position, eqn = self._waiting.get(pending.pop(), (0, None))
            if eqn is not None and position not in found:
                found[position] = eqn
                pending += variables(eqn.invars)
        return [found[position] for position in sorted(found)]

    def _run(self, eqns: list[core.JaxprEqn]) -> None:
        if not eqns:
            return
        frame, inside = self._frame, _uses(eqns)
        made = dict.fromkeys(var for eqn in eqns for var in eqn.outvars)
        inputs = [var for var in inside if var not in made]
        outputs = [var for var in made if frame.uses[var] > inside[var]]
        for var in made:
            del self._waiting[var]
        if _is_worth_recomputing(eqns):
            results = _recomputed(eqns, inputs, outputs, [frame.read_held(var) for var in inputs])
        else:
            results = replay(eqns, {var: frame.read(var) for var in inputs}, outputs)
        frame.write(outputs, results)
        frame.release(eqns)


def _recomputed(
    eqns: list[core.JaxprEqn], inputs: list[core.Var], outputs: list[core.Var], args: list[Any]
) -> list[Any]:
    narrow = {
        var: x.dtype for var, x in zip(inputs, args, strict=True) if x.dtype != var.aval.dtype
    }

    def apply(eqn: core.JaxprEqn, operands: list[Any]) -> list[Any]:
        results = bind(eqn, operands)
        if eqn.primitive.name == "add":
            total, bias = sorted(eqn.invars, key=size, reverse=True)
            if isinstance(total, core.Var) and total in narrow and size(bias) < size(total):
                return [round_cotangent(results[0], narrow[total])]
        return results

    def stretch(*args: Any) -> list[Any]:
        values = {}
        for var, value in zip(inputs, args, strict=True):
            values[var] = fence(value) if size(var) >= LARGE else value
            if value.dtype != var.aval.dtype:
                values[var] = values[var].astype(var.aval.dtype)
        return replay(eqns, values, outputs, apply)

    return jax.checkpoint(stretch, prevent_cse=False, policy=_keep_reductions)(*args)


def _keep_reductions(primitive: core.Primitive, *_: Any, **__: Any) -> bool:
    """Their results are small, and computing them again would take a pass over memory."""
    return primitive.name in REDUCTIONS


def _is_worth_recomputing(eqns: list[core.JaxprEqn]) -> bool:
    return any(eqn.primitive.name not in LINEAR and size(eqn.outvars[0]) >= LARGE for eqn in eqns)


def _uses(eqns: list[core.JaxprEqn]) -> collections.Counter[core.Var]:
    return collections.Counter(var for eqn in eqns for var in variables(eqn.invars))
