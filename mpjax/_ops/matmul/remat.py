"""Lets a checkpoint's policy, such as `dots_saveable`, see our matmuls as JAX's own."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import ad_checkpoint
from jax.extend import core

_SPACES = {"device": jax.memory.Space.Device, "pinned_host": jax.memory.Space.Host}


def split_matmul(
    policy: Callable[..., Any], unknown: Sequence[bool], present: Sequence[bool], eqn: core.JaxprEqn
) -> tuple:
    """JAX's rule for a plain equation, with JAX's own primitive put to the policy.

    Returns the forward and backward equations, whether the result is unknown in the forward pass
    and present in the backward one, and what must be kept.
    """
    missing = [
        atom
        for atom, is_present in zip(eqn.invars, present, strict=True)
        if isinstance(atom, core.Var) and not is_present
    ]
    if any(unknown):
        return None, eqn, [True], [True], missing
    spec = eqn.params["spec"]
    verdict = policy(spec.base, *(atom.aval for atom in eqn.invars), **spec.params)
    if isinstance(verdict, ad_checkpoint.Offloadable):
        return _offloaded(eqn, _SPACES[verdict.src], _SPACES[verdict.dst])
    if verdict is ad_checkpoint.Recompute or not verdict:
        return eqn, eqn, [False], [True], missing
    return eqn, None, [False], [False], []


def _offloaded(eqn: core.JaxprEqn, source: Any, destination: Any) -> tuple:
    @jax.jit  # The rule may give only one equation to each pass.
    def forward(*operands: Any) -> tuple[Any, Any]:
        result = eqn.primitive.bind(*operands, **eqn.params)
        return result, jax.device_put(result, destination)

    (save,) = jax.make_jaxpr(forward)(*(atom.aval for atom in eqn.invars)).eqns
    kept = save.outvars[1]
    (load,) = jax.make_jaxpr(lambda x: jax.device_put(x, source))(kept.aval).eqns
    save = save.replace(invars=eqn.invars, outvars=[*eqn.outvars, kept])
    return save, load.replace(invars=[kept], outvars=eqn.outvars), [False], [True], [kept]
