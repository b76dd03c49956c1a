"""Lets a checkpoint's policy, such as `dots_saveable`, see our operations as JAX's own."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import ad_checkpoint
from jax.extend import core

_SPACES = {"device": jax.memory.Space.Device, "pinned_host": jax.memory.Space.Host}

# Gives the primitive, the operands' types and the parameters to put to the policy.
StandIn = Callable[[core.JaxprEqn], tuple[core.Primitive, Sequence[Any], dict[str, Any]]]


def split_like(stand_in: StandIn) -> Callable[..., tuple]:
    """JAX's rule for splitting a plain equation between the passes, but for what the policy sees."""
    return functools.partial(_split, stand_in)


def _split(
    stand_in: StandIn,
    policy: Callable[..., Any],
    unknown: Sequence[bool],
    present: Sequence[bool],
    eqn: core.JaxprEqn,
) -> tuple:
    """The forward and backward equations, whether each result is unknown in the forward pass and
    present in the backward one, and what must be kept."""
    missing = [
        atom
        for atom, is_present in zip(eqn.invars, present, strict=True)
        if isinstance(atom, core.Var) and not is_present
    ]
    yes, no = [True] * len(eqn.outvars), [False] * len(eqn.outvars)
    if any(unknown):
        return None, eqn, yes, yes, missing
    primitive, avals, params = stand_in(eqn)
    verdict = policy(primitive, *avals, **params)
    if isinstance(verdict, ad_checkpoint.Offloadable):
        save, load = _offloaded(eqn, _SPACES[verdict.src], _SPACES[verdict.dst])
        return save, load, no, yes, list(load.invars)
    if verdict is ad_checkpoint.Recompute or not verdict:
        return eqn, eqn, no, yes, missing
    return eqn, None, no, no, []


def _offloaded(eqn: core.JaxprEqn, source: Any, destination: Any) -> tuple[Any, Any]:
    @jax.jit  # The rule may give only one equation to each pass.
    def forward(*operands: Any) -> tuple[Any, Any]:
        results = eqn.primitive.bind(*operands, **eqn.params)
        return results, jax.device_put(results, destination)

    (save,) = jax.make_jaxpr(forward)(*(atom.aval for atom in eqn.invars)).eqns
    kept = save.outvars[len(eqn.outvars) :]
    (load,) = jax.make_jaxpr(lambda *xs: jax.device_put(xs, source))(*(v.aval for v in kept)).eqns
    save = save.replace(invars=eqn.invars, outvars=[*eqn.outvars, *kept])
    return save, load.replace(invars=kept, outvars=eqn.outvars)
