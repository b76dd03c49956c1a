"""Functions with a derivative rule of their author's, which is kept and put under the policy too.

Replacing only the body would leave both passes wide under `grad`, which runs the rule instead.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend import core
from jax.interpreters import ad

from mpjax._autocast.context import Context, Evaluate
from mpjax._autocast.jaxprs import bind, shape_of
from mpjax._autocast.origins import Origin, Origins, union
from mpjax._autocast.tracing import trace


def apply_jvp(
    eqn: core.JaxprEqn, args: Sequence[Any], origins: Origins, context: Context, evaluate: Evaluate
) -> list[Any]:
    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]

        def original(primals: Sequence[Any], tangents: list[Any]) -> Any:
            moved = [primals[i] for i in moving]
            results, derivatives = jax.jvp(_varying(eqn, primals, moving), moved, tangents)
            return results, [d if _is_inexact(d) else None for d in derivatives]

        given = (primals, [tangents[i] for i in moving])
        given_origins = origins + tuple(origins[i] for i in moving)
        results, derivatives = _run(original, given, given_origins, context, evaluate)
        return results, [
            np.zeros(jnp.shape(result), jax.dtypes.float0) if derivative is None else derivative
            for result, derivative in zip(results, derivatives, strict=True)
        ]

    call = jax.custom_jvp(lambda *args: evaluate(eqn.params["call_jaxpr"], args, origins, context))
    call.defjvp(rule, symbolic_zeros=True)
    return call(*args)


def apply_vjp(
    eqn: core.JaxprEqn, args: Sequence[Any], origins: Origins, context: Context, evaluate: Evaluate
) -> list[Any]:
    def forward(*primals: Any) -> tuple[list[Any], Any]:
        moving = [i for i, primal in enumerate(primals) if primal.perturbed]

        def original(*values: Any) -> Any:
            return jax.vjp(_varying(eqn, values, moving), *(values[i] for i in moving))

        values = [primal.value for primal in primals]
        results, pullback = _run(original, values, origins, context, evaluate)
        # The keys carry which arguments move, as structure and not as data.
        return results, (pullback, dict.fromkeys(moving))

    def backward(residuals: Any, cotangents: Sequence[Any]) -> tuple[Any, ...]:
        pullback, moving = residuals
        dense = [_dense(cotangent) for cotangent in cotangents]

        def original(pullback: Callable, dense: list[Any]) -> Any:
            return pullback(
                [
                    np.zeros(shape_of(var), jax.dtypes.float0) if cotangent is None else cotangent
                    for var, cotangent in zip(eqn.outvars, dense, strict=True)
                ]
            )

        origin = union(origins) & ~Origin.FIELD | Origin.INPUT | Origin.PRODUCT
        given_origins = (origin,) * len(jax.tree.leaves((pullback, dense)))
        gradients = _run(original, (pullback, dense), given_origins, context, evaluate)
        by_position = dict(zip(sorted(moving), gradients, strict=True))
        return tuple(by_position.get(i) for i in range(len(eqn.invars)))

    call = jax.custom_vjp(lambda *args: evaluate(eqn.params["call_jaxpr"], args, origins, context))
    call.defvjp(forward, backward, symbolic_zeros=True)
    return call(*args)


def _varying(eqn: core.JaxprEqn, args: Sequence[Any], moving: list[int]) -> Callable:
    """`eqn` as a function of the arguments at `moving` alone."""

    def call(*moved: Any) -> list[Any]:
        changed = dict(zip(moving, moved, strict=True))
        return bind(eqn, [changed.get(i, arg) for i, arg in enumerate(args)])

    return call


def _run(
    fn: Callable, args: Sequence[Any], origins: Origins, context: Context, evaluate: Evaluate
) -> Any:
    leaves, structure = jax.tree.flatten(args)
    jaxpr, rebuild = trace(lambda *leaves: fn(*jax.tree.unflatten(structure, leaves)), leaves)
    return rebuild(evaluate(jaxpr, leaves, origins, context))


def _is_inexact(value: Any) -> bool:
    return bool(jnp.issubdtype(value.dtype, jnp.inexact))


def _dense(cotangent: Any) -> Any:
    if not _is_inexact(cotangent):
        return None
    if isinstance(cotangent, SymbolicZero):
        return ad.zeros_like_aval(cotangent.aval)
    return cotangent
