"""Evaluates a jaxpr, traced wide, under a policy.

Only products round: their operands and their results. Every other operation runs in the dtypes that
it was traced with, so a jaxpr keeps its signature, and loops and branches stay well typed.
"""

import collections
from collections.abc import Sequence
from typing import Any

from jax.extend import core

from mpjax._autocast import nested, products
from mpjax._autocast.compat import split_consts
from mpjax._autocast.context import Context
from mpjax._autocast.frame import Frame
from mpjax._autocast.inlining import inline_calls
from mpjax._autocast.jaxprs import bind, replaying, variables
from mpjax._autocast.matmul import Product
from mpjax._autocast.operations import MOVES, PRODUCTS, holds_product, is_cheap
from mpjax._autocast.origins import Origin, Origins, follow
from mpjax._autocast.scopes import is_finished
from mpjax._autocast.softmax import Softmax, find_softmaxes
from mpjax._autocast.stretches import Backlog
from mpjax._policy.leaves import is_float_dtype


def evaluate(body: Any, args: Sequence[Any], origins: Origins, context: Context) -> list[Any]:
    """The results of the jaxpr `body` on `args`, in the dtypes that it was traced with."""
    jaxpr, consts = split_consts(body)
    return _Evaluation(jaxpr, origins, context).run([*consts, *args])


class _Evaluation:
    def __init__(self, jaxpr: core.Jaxpr, origins: Origins, context: Context) -> None:
        self.context = context
        self.inputs = [*jaxpr.constvars, *jaxpr.invars]
        self.eqns, self.outputs = inline_calls(jaxpr)
        self.origins = follow(self.eqns, zip(jaxpr.invars, origins, strict=True))
        self.choices = {
            eqn.outvars[0]: products.choose(eqn, self.origins.of(eqn.invars), context.at(eqn))
            for eqn in self.eqns
            if eqn.primitive.name in PRODUCTS and not is_finished(eqn)
        }
        self.frame = Frame(self.eqns, self.outputs)
        self.backlog = Backlog(self.frame)

    def run(self, args: Sequence[Any]) -> list[Any]:
        self.frame.write(self.inputs, args)
        softmaxes = self._attention_softmaxes()
        absorbed = {id(eqn) for softmax, _ in softmaxes.values() for eqn in softmax.eqns}
        for eqn in self.eqns:
            if id(eqn) in softmaxes:
                self._run_softmax(*softmaxes[id(eqn)])
            elif id(eqn) in absorbed:
                continue
            elif self._can_wait(eqn):
                self.backlog.add(eqn)
            else:
                self.backlog.compute(eqn.invars)
                with replaying(eqn):
                    self.frame.write(eqn.outvars, self._apply(eqn))
                self.frame.release([eqn])
        self.backlog.compute(self.outputs)
        return [self.frame.read(atom) for atom in self.outputs]

    def _can_wait(self, eqn: core.JaxprEqn) -> bool:
        if not is_cheap(eqn) or is_finished(eqn) or self._moves_narrow_value(eqn):
            return False
        return self.context.at(eqn).is_narrow

    def _moves_narrow_value(self, eqn: core.JaxprEqn) -> bool:
        return eqn.primitive.name in MOVES and self.frame.is_narrow(eqn.invars[0])

    def _apply(self, eqn: core.JaxprEqn) -> list[Any]:
        choice = self.choices.get(eqn.outvars[0]) if eqn.outvars else None
        if isinstance(choice, Product):
            return [self._narrow_product(eqn, choice)]
        if self._moves_narrow_value(eqn):
            return bind(eqn, [self.frame.read_held(atom) for atom in eqn.invars])
        args = [self.frame.read(atom) for atom in eqn.invars]
        if choice is not None:
            return choice.apply(eqn, args)
        if holds_product(eqn) and not is_finished(eqn):
            origins = self.origins.of(eqn.invars)
            return nested.apply(eqn, args, origins, self.context.at(eqn), evaluate)
        return bind(eqn, args)

    def _narrow_product(self, eqn: core.JaxprEqn, product: Product) -> Any:
        operands = []
        for atom, origin in zip(eqn.invars[:2], self.origins.of(eqn.invars), strict=False):
            # A weight goes in wide, so that its gradient comes straight from the accumulator.
            goes_wide = (
                products.is_weight(origin, self.context)
                and Origin.PRODUCT not in origin
                and is_float_dtype(atom.aval.dtype)
                and not __import__("os").environ.get("NARROWW")
            )
            read = self.frame.read
            operands.append(
                read(atom) if goes_wide else self.frame.read_as(atom, product.operand_dtype)
            )
        return product(*operands, *map(self.frame.read, eqn.invars[2:]))

    def _attention_softmaxes(self) -> dict[int, tuple[Softmax, Any]]:
        """The softmaxes that only narrow products read, with their dtype, by last equation."""
        readers = collections.defaultdict(list)
        for eqn in self.eqns:
            for var in variables(eqn.invars):
                readers[var].append(eqn)

        def dtypes_read(var: core.Var) -> set[Any]:
            dtypes: set[Any] = {None} if len(readers[var]) < self.frame.uses[var] else set()
            for eqn in readers[var]:
                if eqn.primitive.name in MOVES:
                    dtypes.update(*map(dtypes_read, eqn.outvars))
                else:
                    choice = self.choices.get(eqn.outvars[0]) if eqn.outvars else None
                    dtypes.add(choice.operand_dtype if isinstance(choice, Product) else None)
            return dtypes

        found = {}
        for softmax in find_softmaxes(self.eqns, self.frame.uses.__getitem__):
            last = softmax.eqns[-1]
            dtype, *others = dtypes_read(last.outvars[0]) or {None}
            if dtype is not None and dtype.itemsize < 4 and not others and not is_finished(last):
                found[id(last)] = softmax, dtype
        return found

    def _run_softmax(self, softmax: Softmax, dtype: Any) -> None:
        self.backlog.compute([softmax.scores])
        result = softmax.apply(self.frame.read(softmax.scores), dtype)
        self.frame.write(softmax.eqns[-1].outvars, [result])
        self.frame.release(softmax.eqns)
