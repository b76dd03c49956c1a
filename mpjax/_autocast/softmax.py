"""Attention's softmax, differentiated from the 16-bit result that the next product keeps anyway.

As an ordinary stretch it would keep its scores too, the largest tensor of a transformer.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core

from mpjax._autocast.jaxprs import Atom, replay, variables
from mpjax._autocast.operations import bodies, jax_function
from mpjax._autocast.residuals import fence


@dataclasses.dataclass(frozen=True)
class Softmax:
    eqns: tuple[core.JaxprEqn, ...]
    axes: tuple[int, ...]

    @property
    def scores(self) -> Atom:
        return self.eqns[0].invars[0]

    def apply(self, scores: jax.Array, dtype: Any) -> jax.Array:
        """The softmax of wide `scores`, rounded to `dtype`."""

        @jax.custom_jvp
        def softmax(scores: jax.Array) -> jax.Array:
            (result,) = replay(self.eqns, {self.scores: scores}, self.eqns[-1].outvars)
            return result.astype(dtype)

        def derivative(result: jax.Array, tangent: jax.Array) -> jax.Array:
            weights = fence(result).astype(tangent.dtype)
            mean = (weights * tangent).sum(self.axes, keepdims=True)
            return (weights * (tangent - mean)).astype(dtype)

        @softmax.defjvp
        def jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
            result = softmax(*primals)
            return result, jax.checkpoint(derivative, prevent_cse=False)(result, *tangents)

        return softmax(scores)


def find_softmaxes(
    eqns: Sequence[core.JaxprEqn], count_uses: Callable[[core.Var], int]
) -> list[Softmax]:
    """Each call of JAX's softmax, and each `e / e.sum(axes, keepdims=True)` of an exponential."""
    makers = {var: eqn for eqn in eqns for var in eqn.outvars}
    found = []
    for eqn in eqns:
        if eqn.primitive.name == "custom_jvp_call" and len(eqn.invars) == 1:
            (body,) = bodies(eqn)
            if jax_function(body)[0] == "_softmax":
                inner = {var: step for step in body.eqns for var in step.outvars}
                if softmax := _match(body.eqns[-1], inner):
                    found.append(Softmax((eqn,), softmax.axes))
        elif softmax := _match(eqn, makers):
            if [count_uses(step.outvars[0]) for step in softmax.eqns[:-1]] == [2, 1, 1]:
                found.append(softmax)
    return found


def _match(divide: core.JaxprEqn, makers: dict[core.Var, core.JaxprEqn]) -> Softmax | None:
    def maker(atom: Atom, name: str) -> core.JaxprEqn | None:
        eqn = makers.get(atom) if isinstance(atom, core.Var) else None
        return eqn if eqn is not None and eqn.primitive.name == name else None

    if divide.primitive.name != "div":
        return None
    exp, expand = maker(divide.invars[0], "exp"), maker(divide.invars[1], "broadcast_in_dim")
    total = expand and maker(expand.invars[0], "reduce_sum")
    if not (exp and expand and total and variables(total.invars) == list(exp.outvars)):
        return None
    axes, shape = tuple(total.params["axes"]), exp.outvars[0].aval.shape
    kept = tuple(axis for axis in range(len(shape)) if axis not in axes)
    if tuple(expand.params["broadcast_dimensions"]) != kept or not variables(exp.invars):
        return None
    if divide.outvars[0].aval.shape != shape:
        return None
    return Softmax((exp, total, expand, divide), axes)
