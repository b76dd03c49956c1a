"""Calls, loops, branches and shard maps: the same primitive, around bodies under the policy."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core

from mpjax._autocast import custom_derivatives
from mpjax._autocast.compat import same_kind, split_consts
from mpjax._autocast.context import Context, Evaluate
from mpjax._autocast.jaxprs import bind, cached_on_jaxpr
from mpjax._autocast.operations import BODIES, is_linear_algebra
from mpjax._autocast.origins import Origins, of_body_inputs


def apply(
    eqn: core.JaxprEqn, args: Sequence[Any], origins: Origins, context: Context, evaluate: Evaluate
) -> list[Any]:
    """Runs `eqn`, whose bodies hold products, with `evaluate` as the interpreter of those."""
    if is_linear_algebra(eqn):
        context = dataclasses.replace(context, wide_reason="it is part of linear algebra")
    rule: Callable[..., list[Any]] = {
        "custom_jvp_call": custom_derivatives.apply_jvp,
        "custom_vjp_call": custom_derivatives.apply_vjp,
        "remat_opt": _apply_forward_rule,
        "shard_map": _apply_shard_map,
    }.get(eqn.primitive.name, _bind_rewritten)
    return rule(eqn, args, origins, context, evaluate)


def _bind_rewritten(
    eqn: core.JaxprEqn, args: Sequence[Any], origins: Origins, context: Context, evaluate: Evaluate
) -> list[Any]:
    inputs = iter(of_body_inputs(eqn, origins))
    changes = {
        name: jax.tree.map(
            lambda body: _rewrite(body, next(inputs), context, evaluate), eqn.params[name]
        )
        for name in BODIES[eqn.primitive.name]
    }
    return bind(eqn, args, **changes)


@cached_on_jaxpr
def _rewrite(body: Any, origins: Origins, context: Context, evaluate: Evaluate) -> Any:
    """Cached, because JAX's own caches go by a body's identity."""
    traced = jax.make_jaxpr(lambda *args: evaluate(body, args, origins, context))
    return same_kind(traced(*(var.aval for var in split_consts(body)[0].invars)), body)


def _apply_forward_rule(
    eqn: core.JaxprEqn, args: Sequence[Any], origins: Origins, context: Context, evaluate: Evaluate
) -> list[Any]:
    # Bound again, `optimize_remat` would swap in the original function when no residual is used.
    return evaluate(eqn.params["fwd_jaxpr"], args, origins, context)


def _apply_shard_map(
    eqn: core.JaxprEqn, args: Sequence[Any], origins: Origins, context: Context, evaluate: Evaluate
) -> list[Any]:
    # Its body can only be traced with the mesh's axes in scope, which `jax.shard_map` arranges.
    params = eqn.params
    mapped = jax.shard_map(
        lambda *args: tuple(evaluate(params["jaxpr"], args, origins, context)),
        mesh=params["mesh"],
        in_specs=tuple(params["in_specs"]),
        out_specs=tuple(params["out_specs"]),
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )
    return list(mapped(*args))
