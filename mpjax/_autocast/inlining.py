"""A jaxpr as one list of equations, with the plain calls that hold products opened up.

A call's results have their traced dtypes, so a narrow value cannot cross its boundary.
"""

from collections.abc import Sequence

import jax
from jax.extend import core

from mpjax._autocast.jaxprs import Atom
from mpjax._autocast.operations import bodies, holds_product, is_linear_algebra
from mpjax._autocast.scopes import is_finished


def inline_calls(jaxpr: core.Jaxpr) -> tuple[Sequence[core.JaxprEqn], Sequence[Atom]]:
    """The equations and outputs of `jaxpr`, over its own inputs."""
    if not any(map(_is_plain_call, jaxpr.eqns)):
        return jaxpr.eqns, jaxpr.outvars
    eqns: list[core.JaxprEqn] = []
    return eqns, _copy(jaxpr, jaxpr.invars, None, eqns)


def _copy(
    jaxpr: core.Jaxpr, args: Sequence[Atom], call: core.JaxprEqn | None, eqns: list[core.JaxprEqn]
) -> list[Atom]:
    """Appends the equations of `jaxpr` to `eqns`, with new variables, and returns its outputs."""
    renamed: dict[core.Var, Atom] = dict(zip(jaxpr.invars, args, strict=True))

    def rename(atoms: Sequence[Atom]) -> list[Atom]:
        return [renamed.get(a, a) if isinstance(a, core.Var) else a for a in atoms]

    for original in jaxpr.eqns:
        eqn = original.replace(invars=rename(original.invars))
        if call is not None:
            names = call.source_info.name_stack + eqn.source_info.name_stack
            eqn = eqn.replace(source_info=eqn.source_info.replace(name_stack=names))
        if _is_plain_call(eqn):
            results = _copy(bodies(eqn)[0], eqn.invars, eqn, eqns)
        else:
            fresh = [core.Var(var.aval) for var in eqn.outvars]
            eqns.append(eqn.replace(outvars=fresh))
            results = list(fresh)
        renamed.update(zip(eqn.outvars, results, strict=True))
    return rename(jaxpr.outvars)


def _is_plain_call(eqn: core.JaxprEqn) -> bool:
    if eqn.primitive.name != "jit" or not holds_product(eqn):
        return False
    params = eqn.params
    shardings = (*params["in_shardings"], *params["out_shardings"])
    return not (
        is_finished(eqn)
        or is_linear_algebra(eqn)
        or bodies(eqn)[0].constvars
        or any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)
        or any(layout is not None for layout in (*params["in_layouts"], *params["out_layouts"]))
        or params["compiler_options_kvs"]
    )
