"""Activations whose derivative follows from their result: softmax and ReLU.

The next product keeps that result for the backward pass anyway, so these keep nothing more. As an
ordinary stretch, attention's softmax would keep its scores too, a transformer's largest tensor.
"""

import abc
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from mpjax._autocast.jaxprs import Atom, replaying, shape_of, variables
from mpjax._autocast.operations import bodies, jax_function
from mpjax._autocast.residuals import fence

_Makers = Mapping[core.Var, core.JaxprEqn]


@dataclasses.dataclass(frozen=True, eq=False)
class Activation(abc.ABC):
    """The equations from `operand` to `result`, which this replaces."""

    operand: Atom
    eqns: tuple[core.JaxprEqn, ...]

    @property
    def result(self) -> core.Var:
        return self.eqns[-1].outvars[0]

    @abc.abstractmethod
    def forward(self, operand: jax.Array, dtype: Any) -> jax.Array: ...

    @abc.abstractmethod
    def derivative(self, result: jax.Array, tangent: jax.Array) -> jax.Array: ...

    def apply(self, operand: jax.Array, dtype: Any) -> jax.Array:
        """The activation of the wide `operand`, rounded to `dtype`."""
        call = jax.custom_jvp(lambda operand: self.forward(operand, dtype))
        derivative = jax.checkpoint(
            lambda result, tangent: self.derivative(fence(result), tangent), prevent_cse=False
        )

        @call.defjvp
        def jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
            result = call(*primals)
            return result, derivative(result, *tangents)

        with replaying(self.eqns[-1]):
            return call(operand)


@dataclasses.dataclass(frozen=True, eq=False)
class Relu(Activation):
    follows_norm: bool

    def forward(self, operand: jax.Array, dtype: Any) -> jax.Array:
        return jnp.maximum(operand.astype(dtype), 0)

    def derivative(self, result: jax.Array, tangent: jax.Array) -> jax.Array:
        return jnp.where(result > 0, tangent.astype(result.dtype), 0)


@dataclasses.dataclass(frozen=True, eq=False)
class Softmax(Activation):
    axes: tuple[int, ...]

    def forward(self, operand: jax.Array, dtype: Any) -> jax.Array:
        # A TPU writes the shifted scores to memory. They are safe to round: none is positive,
        # and one that overflows has no weight anyway.
        shifted = (operand - operand.max(self.axes, keepdims=True, initial=-jnp.inf)).astype(dtype)
        weights = jnp.exp(shifted.astype(operand.dtype))
        return (weights / weights.sum(self.axes, keepdims=True)).astype(dtype)

    def derivative(self, result: jax.Array, tangent: jax.Array) -> jax.Array:
        weights = result.astype(tangent.dtype)
        weighted = weights * tangent
        # weights * (tangent - sum(weighted)), spelt so that its transpose holds `x - sum(x)`.
        # XLA's GPU compiler makes one kernel of that shape, and two of the plain one.
        rest = tangent - weighted
        centred = weighted - weighted.sum(self.axes, keepdims=True)
        return (weights * (rest + centred)).astype(result.dtype)


def find_activations(
    eqns: Sequence[core.JaxprEqn], uses: Mapping[core.Var, int]
) -> Iterator[Activation]:
    """Each call of JAX's ReLU, and each softmax, JAX's or written out in the usual way."""
    makers = _makers(eqns)
    for eqn in eqns:
        if eqn.primitive.name == "custom_jvp_call" and len(eqn.invars) == 1:
            (body,) = bodies(eqn)
            name, _ = jax_function(body)
            # An author's own rule around JAX's ReLU takes its name too.
            if name == "relu" and all(step.primitive is not eqn.primitive for step in body.eqns):
                yield Relu(eqn.invars[0], (eqn,), _is_scaled(eqn.invars[0], makers))
            elif name == "_softmax" and (inner := _softmax(body.eqns[-1], _makers(body.eqns))):
                yield Softmax(eqn.invars[0], (eqn,), inner.axes)
        elif softmax := _softmax(eqn, makers):
            reads = [var for step in softmax.eqns for var in variables(step.invars)]
            steps = [step.outvars[0] for step in softmax.eqns[:-1]]
            if all(uses[var] == reads.count(var) for var in steps):
                yield softmax


def _makers(eqns: Sequence[core.JaxprEqn]) -> _Makers:
    return {var: eqn for eqn in eqns for var in eqn.outvars}


def _maker(atom: Atom, name: str, makers: _Makers) -> core.JaxprEqn | None:
    eqn = makers.get(atom) if isinstance(atom, core.Var) else None
    return eqn if eqn is not None and eqn.primitive.name == name else None


def _is_scaled(atom: Atom, makers: _Makers) -> bool:
    """Whether `atom` is a product of two values, with or without a bias, as a norm's result is."""
    bias = _maker(atom, "add", makers)
    return _maker(bias.invars[0] if bias else atom, "mul", makers) is not None


def _softmax(divide: core.JaxprEqn, makers: _Makers) -> Softmax | None:
    """Matches `e / e.sum(axes)` where `e = exp(x - x.max(axes))`."""
    if divide.primitive.name != "div" or not (exp := _maker(divide.invars[0], "exp", makers)):
        return None
    if not (shift := _maker(exp.invars[0], "sub", makers)):
        return None
    total, peak = _spread(divide, "reduce_sum", makers), _spread(shift, "reduce_max", makers)
    if not (total and peak and total[0].params["axes"] == peak[0].params["axes"]):
        return None
    eqns = (*peak, shift, exp, *total, divide)
    return Softmax(shift.invars[0], eqns, tuple(total[0].params["axes"]))


def _spread(eqn: core.JaxprEqn, reduction: str, makers: _Makers) -> list[core.JaxprEqn]:
    """The steps that make the second operand of `eqn`, if it is the first one's `reduction`."""
    whole, atom = eqn.invars
    steps: list[core.JaxprEqn] = []
    for name in ("stop_gradient", "broadcast_in_dim", "max", reduction):
        if step := _maker(atom, name, makers):
            if name == "max" and getattr(step.invars[0], "val", None) != -jnp.inf:
                return []
            steps.insert(0, step)
            atom = step.invars[-1]
    by_name = {step.primitive.name: step.params for step in steps}
    if atom is not whole or not {reduction, "broadcast_in_dim"} <= by_name.keys():
        return []
    kept = tuple(
        axis for axis in range(len(shape_of(whole))) if axis not in by_name[reduction]["axes"]
    )
    lines_up = tuple(by_name["broadcast_in_dim"]["broadcast_dimensions"]) == kept
    return steps if lines_up and shape_of(eqn.outvars[0]) == shape_of(whole) else []
