"""How our operations are split between the two passes of a checkpoint."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import ad_checkpoint, lax
from jax.extend import core
from jax.interpreters import ad
from jax.interpreters import partial_eval as pe

from mpjax._jaxpr.graph import Op
from mpjax._ops.copies import Copy
from mpjax._ops.identities import identity_of_twins

_SPACES = {"device": jax.memory.Space.Device, "pinned_host": jax.memory.Space.Host}

# Gives the primitive, the operands' types and the parameters to put to the policy.
StandIn = Callable[[core.JaxprEqn], tuple[core.Primitive, Sequence[Any], dict[str, Any]]]


# Gives the copy in which an equation's result is saved, if it has one.
CopyOf = Callable[[core.JaxprEqn], Copy | None]


def split_like(stand_in: StandIn, copy_of: CopyOf = lambda _: None) -> Callable[..., tuple]:
    """JAX's rule for a plain equation. A policy such as `dots_saveable` is shown the stand-in."""
    return functools.partial(_split, stand_in, copy_of)


def always_saved(_: Any, *args: Any) -> tuple:
    """The rule for a result that is small and takes a pass over memory, whatever the policy."""
    return _split(lambda eqn: (eqn.primitive, (), {}), lambda _: None, lambda _: True, *args)


def _split(
    stand_in: StandIn,
    copy_of: CopyOf,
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
    if verdict is ad_checkpoint.Recompute or not verdict:
        return eqn, eqn, no, yes, missing
    offloading = verdict if isinstance(verdict, ad_checkpoint.Offloadable) else None
    if not ((copy := copy_of(eqn)) or offloading):
        return eqn, None, no, no, []
    save, load = _stored(eqn, copy, offloading)
    return save, load, no, yes, list(load.invars)


def _stored(eqn: core.JaxprEqn, copy: Copy | None, offloading: Any) -> tuple[Any, Any]:
    """An equation that also stores the results of `eqn`, and one that loads them."""

    @jax.jit  # The rule may give only one equation to each pass.
    def forward(*operands: Any) -> tuple[Any, Any]:
        results = eqn.primitive.bind(*operands, **eqn.params)
        stored = copy.save(results) if copy else results
        return results, jax.device_put(stored, _SPACES[offloading.dst]) if offloading else stored

    @jax.jit
    def backward(stored: Any) -> Any:
        stored = jax.device_put(stored, _SPACES[offloading.src]) if offloading else stored
        return copy.restore(stored, eqn.outvars[0].aval) if copy else stored

    traced, (_, stored) = jax.make_jaxpr(forward, return_shape=True)(*(x.aval for x in eqn.invars))
    (save,) = traced.eqns
    kept = save.outvars[len(eqn.outvars) :]
    avals = jax.tree.unflatten(jax.tree.structure(stored), [var.aval for var in kept])
    (load,) = jax.make_jaxpr(backward)(avals).eqns
    save = save.replace(invars=eqn.invars, outvars=[*eqn.outvars, *kept])
    return save, load.replace(invars=[*kept], outvars=eqn.outvars)


_for_recomputation_p = identity_of_twins("mpjax_for_recomputation", copied=0)


@dataclasses.dataclass(frozen=True)
class ForRecomputation(Op):
    """Its first operand. Where a checkpoint runs it again, it is the second, a rounded copy."""

    name = "for_recomputation"

    def __call__(self, *operands: Any) -> list[jax.Array]:
        return [_for_recomputation_p.bind(*operands)]


def _split_by_pass(_: Any, unknown: Sequence[bool], present: Sequence[bool], eqn: Any) -> tuple:
    def copy(atom: Any) -> core.JaxprEqn:
        return eqn.replace(primitive=lax.copy_p, invars=[atom], params={})

    value, rounded = eqn.invars
    if any(unknown):  # All of it is in the backward pass.
        missing = [
            atom for atom, is_present in zip(eqn.invars, present, strict=True) if not is_present
        ]
        return None, eqn, [True], [True], missing
    return copy(value), copy(rounded), [False], [True], [] if present[1] else [rounded]


ad.defjvp(_for_recomputation_p, lambda tangent, *_: tangent, None)
pe.partial_eval_jaxpr_custom_rules[_for_recomputation_p] = _split_by_pass
