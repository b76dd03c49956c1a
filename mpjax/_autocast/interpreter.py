"""Evaluates a jaxpr, traced wide, under a policy.

Only products round: their operands and their results. Every other operation runs in the dtypes that
it was traced with, so a jaxpr keeps its signature, and loops and branches stay well typed.
"""

import functools
from collections.abc import Sequence
from typing import Any

from jax.extend import core

from mpjax._autocast import nested, products
from mpjax._autocast.activations import Activation
from mpjax._autocast.compat import split_consts
from mpjax._autocast.context import Context
from mpjax._autocast.eager import run_cached
from mpjax._autocast.frame import Frame
from mpjax._autocast.jaxprs import Atom, bind, dtype_of, replaying
from mpjax._autocast.matmul import Product
from mpjax._autocast.operations import commutes_with_rounding, holds_product, is_cheap
from mpjax._autocast.origins import Origin, Origins
from mpjax._autocast.plan import Plan
from mpjax._autocast.scopes import is_finished
from mpjax._autocast.stretches import Backlog
from mpjax._policy.leaves import is_float_dtype


def evaluate(
    body: Any, args: Sequence[Any], origins: Origins, context: Context, is_outermost: bool = False
) -> list[Any]:
    """The results of the jaxpr `body` on `args`, in the dtypes that it was traced with."""
    jaxpr, consts = split_consts(body)
    evaluation = _Evaluation(Plan(jaxpr, origins, context, is_outermost), context)
    return evaluation.run([*jaxpr.constvars, *jaxpr.invars], [*consts, *args])


def _apply_other(eqn: core.JaxprEqn, origins: Origins, context: Context, *args: Any) -> list[Any]:
    if holds_product(eqn) and not is_finished(eqn):
        return nested.apply(eqn, args, origins, context, evaluate)
    return bind(eqn, args)


class _Evaluation:
    def __init__(self, plan: Plan, context: Context) -> None:
        self.plan, self.context = plan, context
        self.frame = Frame(plan.uses)
        self.backlog = Backlog(plan, self.frame)

    def run(self, inputs: Sequence[core.Var], args: Sequence[Any]) -> list[Any]:
        self.frame.write(inputs, args)
        activations = {id(eqn): pair for pair in self.plan.activations for eqn in pair[0].eqns}
        for eqn in self.plan.eqns:
            if id(eqn) in activations:
                activation, dtype = activations[id(eqn)]
                if eqn is activation.eqns[-1]:
                    self._run_activation(activation, dtype)
            elif self._can_wait(eqn):
                self.backlog.add(eqn)
            else:
                self.backlog.compute(eqn.invars)
                with replaying(eqn):
                    self.frame.write(eqn.outvars, self._apply(eqn))
                self.frame.release([eqn])
        self.backlog.compute(self.plan.outputs)
        return [self.frame.read(atom) for atom in self.plan.outputs]

    def _can_wait(self, eqn: core.JaxprEqn) -> bool:
        if not is_cheap(eqn) or is_finished(eqn) or self._stays_narrow(eqn):
            return False
        return self.context.at(eqn).is_narrow

    def _stays_narrow(self, eqn: core.JaxprEqn) -> bool:
        return commutes_with_rounding(eqn) and self.frame.is_narrow(eqn.invars[0])

    def _apply(self, eqn: core.JaxprEqn) -> list[Any]:
        choice = self.plan.choice(eqn)
        if isinstance(choice, Product):
            factors = [self._factor(atom, choice) for atom in eqn.invars[:2]]
            return [choice(*factors, *map(self.frame.read, eqn.invars[2:]))]
        if self._stays_narrow(eqn):
            return bind(eqn, [self.frame.read_held(atom) for atom in eqn.invars])
        args = [self.frame.read(atom) for atom in eqn.invars]
        if choice is not None:
            return choice.apply(eqn, args)
        settings = (self.plan.origins.of(eqn.invars), self.context.at(eqn))
        return run_cached(eqn, args, settings, functools.partial(_apply_other, eqn, *settings))

    def _factor(self, atom: Atom, product: Product) -> Any:
        (origin,) = self.plan.origins.of([atom])
        is_weight = products.is_weight(origin, self.context) and Origin.PRODUCT not in origin
        # A weight goes in wide, so that its gradient comes straight from the accumulator.
        if is_weight and is_float_dtype(dtype_of(atom)) and not self.frame.is_narrow(atom):
            return self.frame.read(atom)
        return self.frame.read_as(atom, product.operand_dtype)

    def _run_activation(self, activation: Activation, dtype: Any) -> None:
        self.backlog.compute([activation.operand])
        result = activation.apply(self.frame.read(activation.operand), dtype)
        self.frame.write([activation.result], [result])
        self.frame.release(activation.eqns)
