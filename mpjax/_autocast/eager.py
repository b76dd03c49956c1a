"""Compiles each loop or branch of an eager call once.

A function is traced afresh at every call, and JAX knows a body only by its identity. So here an
equation is looked up by its structure instead.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from mpjax._autocast.compat import split_consts
from mpjax._autocast.jaxprs import Atom
from mpjax._autocast.operations import bodies, is_cheap

# No derivative is taken of an eager call, so their rules and policies change nothing.
_ONLY_THE_BODY_COUNTS = ("custom_jvp_call", "custom_vjp_call", "remat2")


@dataclasses.dataclass(frozen=True)
class _Program:
    key: Hashable
    run: Callable[..., list[Any]] = dataclasses.field(compare=False)


def run_cached(
    eqn: core.JaxprEqn, args: Sequence[Any], settings: Hashable, run: Callable[..., list[Any]]
) -> list[Any]:
    """`run(*args)`, which applies `eqn` under `settings`, compiled if no argument is traced."""
    if not bodies(eqn) or is_cheap(eqn) or any(isinstance(x, jax.core.Tracer) for x in args):
        return run(*args)
    try:
        program = _Program((_equation(eqn), settings), run)
        hash(program)
    except TypeError:  # A parameter or constant that cannot be compared.
        return run(*args)
    return _compiled(program)(*args)


@functools.lru_cache(maxsize=256)
def _compiled(program: _Program) -> Callable[..., list[Any]]:
    return jax.jit(program.run)


def _equation(eqn: core.JaxprEqn) -> Hashable:
    params: Any = eqn.params
    if eqn.primitive.name in _ONLY_THE_BODY_COUNTS:
        params = {name: params.get(name) for name in ("jaxpr", "call_jaxpr")}
    described = tuple((name, _parameter(value)) for name, value in params.items())
    return eqn.primitive, described, eqn.source_info.name_stack, eqn.ctx


def _parameter(value: Any) -> Hashable:
    if isinstance(value, (core.Jaxpr, core.ClosedJaxpr)):
        return _jaxpr(*split_consts(value))
    if isinstance(value, tuple):
        return tuple(map(_parameter, value))
    return value


def _jaxpr(jaxpr: core.Jaxpr, consts: Sequence[Any]) -> Hashable:
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    made = [var for eqn in jaxpr.eqns for var in eqn.outvars]
    numbers = {var: number for number, var in enumerate([*inputs, *made])}

    def read(atoms: Sequence[Atom]) -> Hashable:
        return tuple(
            (atom.aval, numbers[atom] if isinstance(atom, core.Var) else _contents(atom.val))
            for atom in atoms
        )

    eqns = tuple((_equation(eqn), read(eqn.invars)) for eqn in jaxpr.eqns)
    return read(inputs), tuple(map(_contents, consts)), eqns, read(jaxpr.outvars)


def _contents(constant: Any) -> bytes:
    return np.asarray(constant).tobytes()
