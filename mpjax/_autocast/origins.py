"""What each value of a jaxpr derives from, followed through calls, loops and branches."""

import enum
import functools
import operator
from collections.abc import Iterable, Sequence

from jax.extend import core

from mpjax._autocast.compat import scan_layout
from mpjax._autocast.jaxprs import Atom, cached_on_jaxpr
from mpjax._autocast.operations import MOVES, PRODUCTS, bodies


class Origin(enum.IntFlag):
    CONSTANT = 0
    PARAMETER = 1
    INPUT = 2
    PRODUCT = 4
    FIELD = 8  # A field with a role, itself: arithmetic on it clears this.


Origins = tuple[Origin, ...]

_KEEP_FIELD = MOVES | {"broadcast_in_dim", "convert_element_type", "gather", "dynamic_slice"}


class OriginMap(dict[core.Var, Origin]):
    def of(self, atoms: Sequence[Atom]) -> Origins:
        return tuple(
            self.get(atom, Origin.CONSTANT) if isinstance(atom, core.Var) else Origin.CONSTANT
            for atom in atoms
        )


def follow(eqns: Sequence[core.JaxprEqn], inputs: Iterable[tuple[core.Var, Origin]]) -> OriginMap:
    origins = OriginMap(inputs)
    for eqn in eqns:
        results = _of_results(eqn, origins.of(eqn.invars))
        origins.update(zip(eqn.outvars, results, strict=True))
    return origins


def union(origins: Iterable[Origin]) -> Origin:
    return functools.reduce(operator.or_, origins, Origin.CONSTANT)


def of_body_inputs(eqn: core.JaxprEqn, operands: Origins) -> list[Origins]:
    """The origins of the inputs of each of `bodies(eqn)`."""
    inner = bodies(eqn)
    match eqn.primitive.name:
        case "cond":
            return [operands[1:]] * len(inner)
        case "scan":
            return [_settle(inner[0], operands, *scan_layout(eqn))]
        case "while":
            test, consts = eqn.params["cond_nconsts"], eqn.params["body_nconsts"]
            body = _settle(inner[1], operands[test:], consts, len(eqn.outvars))
            return [operands[:test] + body[consts:], body]
        case "custom_linear_solve":
            return [(union(operands),) * len(body.invars) for body in inner]
    return [operands]


def _of_results(eqn: core.JaxprEqn, operands: Origins) -> Origins:
    name, inner = eqn.primitive.name, bodies(eqn)
    if not inner or name == "custom_linear_solve":
        origin = union(operands)
        if name in PRODUCTS:
            origin |= Origin.PRODUCT
        if name not in _KEEP_FIELD or Origin.FIELD not in operands[0]:  # The others are indices.
            origin &= ~Origin.FIELD
        return (origin,) * len(eqn.outvars)
    inputs = of_body_inputs(eqn, operands)
    if name == "while":
        return inputs[1][eqn.params["body_nconsts"] :]
    return tuple(map(union, zip(*map(_through, inner, inputs), strict=True)))


@cached_on_jaxpr
def _through(jaxpr: core.Jaxpr, inputs: Origins) -> Origins:
    return follow(jaxpr.eqns, zip(jaxpr.invars, inputs, strict=True)).of(jaxpr.outvars)


def _settle(body: core.Jaxpr, inputs: Origins, start: int, count: int) -> Origins:
    """A loop's inputs, once the `count` carries from `start` hold all that any round gives them."""
    while True:
        carry = inputs[start : start + count]
        grown = tuple(map(operator.or_, carry, _through(body, inputs)))
        if grown == carry:
            return inputs
        inputs = inputs[:start] + grown + inputs[start + count :]
