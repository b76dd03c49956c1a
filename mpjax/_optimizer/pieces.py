"""Cuts a traced step into the work of each large leaf, and the work that leaves share."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from jax.extend import core
from jax.extend.core.primitives import jit_p

SMALLEST_LARGE = 2**14

_Owners = frozenset[core.Var]
_NOBODY: _Owners = frozenset()


class Pieces(NamedTuple):
    """Equations in an order that can be evaluated.

    Attributes:
        before: What several leaves need, such as a global norm, and the small leaves' work.
        leaves: For each large leaf, the rest of its work. None of these needs another.
        after: What needs several of those.
    """

    before: list[core.JaxprEqn]
    leaves: list[list[core.JaxprEqn]]
    after: list[core.JaxprEqn]


def variables(atoms: Iterable[Any]) -> list[core.Var]:
    return [atom for atom in atoms if isinstance(atom, core.Var)]


def is_large(var: Any) -> bool:
    size = getattr(var.aval, "size", 0)
    return isinstance(size, int) and size >= SMALLEST_LARGE


def open_calls(
    eqns: Sequence[core.JaxprEqn], outputs: Sequence[Any]
) -> tuple[list[core.JaxprEqn], list[Any]]:
    """Inlines the jitted calls that work on several leaves, as optax's bias correction does."""
    bodies: dict[Any, Any] = {}
    names: dict[core.Var, Any] = {}
    opened = []
    for eqn in eqns:
        inputs = _renamed(names, eqn.invars)
        body = eqn.params["jaxpr"] if eqn.primitive is jit_p else None
        if body is not None and body not in bodies:
            inner = open_calls(body.jaxpr.eqns, body.jaxpr.outvars)
            is_several = len(_union(*_leaf_of_each(inner[0]))) > 1
            bodies[body] = inner if is_several and not body.consts else None
        if bodies.get(body) is None:
            opened.append(eqn.replace(invars=inputs))
            continue
        inner_eqns, inner_outputs = bodies[body]
        local = dict(zip(eqn.params["jaxpr"].jaxpr.invars, inputs, strict=True))
        for each in inner_eqns:
            # A body may be called twice, so each call gets variables of its own.
            local.update((var, core.Var(var.aval)) for var in each.outvars)
            invars, outvars = _renamed(local, each.invars), _renamed(local, each.outvars)
            opened.append(each.replace(invars=invars, outvars=outvars))
        names.update(zip(eqn.outvars, _renamed(local, inner_outputs), strict=True))
    return opened, _renamed(names, outputs)


def _renamed(names: dict[core.Var, Any], atoms: Iterable[Any]) -> list[Any]:
    return [names.get(atom, atom) if isinstance(atom, core.Var) else atom for atom in atoms]


def cut(eqns: Sequence[core.JaxprEqn]) -> Pieces:
    own = _leaf_of_each(eqns)

    needed_by: dict[core.Var, _Owners] = {}
    is_shared = [False] * len(eqns)
    for index, eqn in reversed(list(enumerate(eqns))):
        leaves = _union(own[index], *(needed_by.get(var, _NOBODY) for var in eqn.outvars))
        is_shared[index] = len(leaves) > 1
        for var in variables(eqn.invars):
            needed_by[var] = _union(leaves, needed_by.get(var, _NOBODY))

    made_by: dict[core.Var, _Owners] = {}
    pieces: dict[_Owners, list[core.JaxprEqn]] = {}
    before: list[core.JaxprEqn] = []
    after: list[core.JaxprEqn] = []
    for index, eqn in enumerate(eqns):
        leaves = _union(own[index], *(made_by.get(var, _NOBODY) for var in variables(eqn.invars)))
        if is_shared[index] or not leaves:
            before.append(eqn)
            continue
        made_by.update(dict.fromkeys(eqn.outvars, leaves))
        (after if len(leaves) > 1 else pieces.setdefault(leaves, [])).append(eqn)
    return Pieces(before, list(pieces.values()), after)


def _union(*sets: _Owners) -> _Owners:
    """Stops at two members, since only none, one and several differ."""
    members = _NOBODY.union(*sets)
    return members if len(members) <= 2 else frozenset(list(members)[:2])


def _leaf_of_each(eqns: Sequence[core.JaxprEqn]) -> list[_Owners]:
    """Large arrays that meet in an equation are one leaf's, which one of them stands for."""
    parent: dict[core.Var, core.Var] = {}

    def root(var: core.Var) -> core.Var:
        while (above := parent.get(var, var)) is not var:
            parent[var] = parent.get(above, above)
            var = above
        return var

    touched = [list(filter(is_large, variables([*eqn.invars, *eqn.outvars]))) for eqn in eqns]
    for arrays in touched:
        for other in arrays[1:]:
            parent[root(other)] = root(arrays[0])
    return [frozenset(map(root, arrays[:1])) for arrays in touched]
