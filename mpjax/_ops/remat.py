"""Our checkpoints, and how our operations are split between the two passes of any."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import ad_checkpoint, lax
from jax.custom_derivatives import SymbolicZero
from jax.extend import core
from jax.interpreters import ad
from jax.interpreters import partial_eval as pe

from mpjax._jaxpr import compat, kinds
from mpjax._jaxpr.graph import Graph, Node, Op
from mpjax._jaxpr.tracing import varying
from mpjax._ops.copies import Copy
from mpjax._ops.delayed import delayed
from mpjax._ops.identities import identity_of_twins
from mpjax._ops.recomputed import find_differentiated, or_zeros

_SPACES = {"device": jax.memory.Space.Device, "pinned_host": jax.memory.Space.Host}

# Gives the primitive, the operands' types and the parameters to put to the policy.
StandIn = Callable[[core.JaxprEqn], tuple[core.Primitive, Sequence[Any], dict[str, Any]]]


# Gives the copy in which an equation's result is saved, if it has one.
CopyOf = Callable[[core.JaxprEqn], Copy | None]


class Mark(str):
    """The name of a value that a checkpoint saves, or offloads. JAX prints a name as a string.

    Attributes:
        level: How many checkpoints that one holds, which tells it from those around it.
    """

    level: int
    verdict: Any

    def __new__(cls, level: int, verdict: Any = ad_checkpoint.Saveable) -> "Mark":
        places = verdict if isinstance(verdict, ad_checkpoint.Offloadable) else ()
        mark = super().__new__(cls, "_".join(["mpjax", str(level), *places]))
        mark.level, mark.verdict = level, verdict
        return mark


@functools.lru_cache(maxsize=256)  # JAX tells policies apart by their identity.
def with_marks(policy: Callable[..., Any] | None, level: int) -> Callable[..., Any]:
    """Returns a checkpoint's `policy`, which follows the marks of this level too."""

    def marks_or_policy(primitive: core.Primitive, *avals: Any, **params: Any) -> Any:
        if isinstance(mark := params.get("name"), Mark):
            return mark.level == level and mark.verdict
        return policy is not None and policy(primitive, *avals, **params)

    return marks_or_policy


def verdict_on(node: Node, policy: Callable[..., Any] | None) -> Any:
    """Returns how `policy` saves a name's, a matmul's or an attention's result, or else None."""
    if policy is None or node.name not in (*kinds.MATMULS, "name", "attention"):
        return None
    spec, avals = kinds.matmul_spec(node), [atom.aval for atom in node.inputs]
    if node.name == "attention":
        primitive, avals, params = as_scores(*avals[:2])
    elif spec:
        primitive, avals, params = spec.base, spec.split(avals)[0], spec.params
    else:
        primitive, params = node.op, dict(node.params)
    verdict = policy(primitive, *avals, **params)
    if verdict is ad_checkpoint.Recompute or not verdict:
        return None
    return ad_checkpoint.Saveable if verdict is True else verdict


def as_scores(queries: Any, keys: Any) -> tuple[core.Primitive, Any, dict[str, Any]]:
    """A policy saves attention if it would save the matmul of queries and keys."""
    batch = tuple(range(keys.ndim - 2))
    numbers = ((queries.ndim - 1,), (keys.ndim - 1,)), (batch, batch)
    params = {"precision": None, "preferred_element_type": None, "out_sharding": None}
    return lax.dot_general_p, (queries, keys), {"dimension_numbers": numbers, **params}


@dataclasses.dataclass(frozen=True)
class Checkpoint(Op):
    """A checkpoint that a budget adds, and that saves what is marked.

    Attributes:
        is_apart: Whether a compiler could merge its two passes, as it cannot those of a loop.
        delayed: Its body, if a CPU is to wait for the cotangent before it runs that again.
        is_weight: For each operand, whether that need not wait, since it is no activation.
    """

    level: int
    is_apart: bool
    delayed: Graph | None = None
    is_weight: tuple[bool, ...] = ()
    name = "remat2"

    @property
    def params(self) -> dict[str, Any]:
        policy = with_marks(None, self.level)
        return {"prevent_cse": self.is_apart, "differentiated": False, "policy": policy}

    def __call__(self, body: Any, *operands: Any) -> Sequence[Any]:  # type: ignore[override]
        def run(*operands: Any) -> Any:
            return compat.bind_checkpoint(lambda: body(*operands), **self.params)

        if self.delayed is None:
            return run(*operands)
        call = jax.custom_jvp(run)
        call.defjvp(functools.partial(self._jvp, run, self.delayed), symbolic_zeros=True)
        return call(*operands)

    def _jvp(self, run: Callable, body: Graph, primals: Sequence[Any], tangents: Any) -> Any:
        given = {i: t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}
        moves = find_differentiated(body, [i in given for i in range(len(primals))])

        def of_moving(*moved: Any) -> tuple[list[Any], Any]:
            results = varying(run, primals, given)(*moved)
            pairs = zip(results, body.outputs, strict=True)
            return [x if moves[var] else None for x, var in pairs], results

        def derivative(saved: list[Any], moved: list[Any]) -> Any:
            return jax.tree.unflatten(structure, saved)(*moved)

        _, linear, results = jax.linearize(of_moving, *(primals[i] for i in given), has_aux=True)
        saved, structure = jax.tree.flatten(linear)
        weights = list(itertools.compress(primals, self.is_weight))
        is_late = [jnp.ndim(x) > 1 and not any(x is each for each in weights) for x in saved]
        return results, or_zeros(results, delayed(derivative, saved, [*given.values()], is_late))


def split_like(stand_in: StandIn, copy_of: CopyOf = lambda _: None) -> Callable[..., tuple]:
    """JAX's rule for a plain equation. A policy such as `dots_saveable` is shown the stand-in."""
    return functools.partial(_split, stand_in, copy_of)


def saved_by_any_policy(policy: Any, *args: Any) -> tuple:
    """The rule for a result that is small and takes a pass over memory.

    `nothing_saveable` is obeyed, since JAX splits a `while` loop by it, and that can save nothing.
    """
    is_saved = policy is not jax.checkpoint_policies.nothing_saveable
    return _split(lambda eqn: (eqn.primitive, (), {}), lambda _: None, lambda _: is_saved, *args)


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
