"""Small tools for reading and replaying jaxprs."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from jax.extend import core, source_info_util

Atom = core.Var | core.Literal
Result = TypeVar("Result")


def cached_on_jaxpr(fn: Callable[..., Result]) -> Callable[..., Result]:
    """Remembers `fn(jaxpr, *hashables)` for as long as the jaxpr lives."""
    caches: weakref.WeakKeyDictionary[Any, dict] = weakref.WeakKeyDictionary()

    @functools.wraps(fn)
    def cached(jaxpr: Any, *key: Any) -> Result:
        cache = caches.setdefault(jaxpr, {})
        if key not in cache:
            cache[key] = fn(jaxpr, *key)
        return cache[key]

    return cached


def variables(atoms: Sequence[Atom]) -> list[core.Var]:
    return [atom for atom in atoms if isinstance(atom, core.Var)]


def dtype_of(atom: Atom) -> Any:
    """The traced dtype, or None for what is no array, such as a token."""
    return getattr(atom.aval, "dtype", None)


def shape_of(atom: Atom) -> tuple[Any, ...]:
    return tuple(getattr(atom.aval, "shape", ()))


def size(atom: Atom) -> float:
    """The number of elements, which is taken to be unbounded for a symbolic shape."""
    elements = getattr(atom.aval, "size", 0)
    return elements if isinstance(elements, int) else float("inf")


@contextlib.contextmanager
def replaying(eqn: core.JaxprEqn) -> Iterator[None]:
    """Gives what is bound inside the source line, names and settings that `eqn` was traced with."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    source = source_info_util.user_context(eqn.source_info.traceback, name_stack=names)
    with source, eqn.ctx.manager:
        yield


def bind(eqn: core.JaxprEqn, args: Sequence[Any], **changes: Any) -> list[Any]:
    """Applies the equation's primitive to `args`, with `changes` to its parameters."""
    params = eqn.primitive.get_bind_params({**eqn.params, **changes})
    results = eqn.primitive.bind(*args, **params)
    return list(results) if eqn.primitive.multiple_results else [results]


def replay(
    eqns: Sequence[core.JaxprEqn],
    values: dict[core.Var, Any],
    outputs: Sequence[Atom],
    apply: Callable[[core.JaxprEqn, list[Any]], Sequence[Any]] = bind,
) -> list[Any]:
    """Evaluates `eqns` in order, starting from `values`, and reads `outputs`."""
    values = dict(values)

    def read(atom: Atom) -> Any:
        return atom.val if isinstance(atom, core.Literal) else values[atom]

    for eqn in eqns:
        with replaying(eqn):
            results = apply(eqn, [read(atom) for atom in eqn.invars])
        values.update(zip(eqn.outvars, results, strict=True))
    return [read(atom) for atom in outputs]
