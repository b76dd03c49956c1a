"""Scalars that are finite if an optimizer's large results are, and so spare a pass over memory.

A step must be judged before any of it is written. Reading every gradient, moment and weight for
that would add half to the update's time. But most optimizers are elementwise and have no pole: they
take roots only of what is not negative, and divide only by scalars and by what has an epsilon
added. From finite arrays, those make an inf or a NaN only through a scalar, such as the learning
rate, or by overflow. Both show when the same arithmetic runs on one stand-in for each array.

A result that passes through any other operation gets no stand-in, and is read in full.
"""

import enum
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mpjax._jaxpr.graph import Atom, Graph, Node, Var, dtype_of, is_float, shape_of
from mpjax._jaxpr.replay import Values


class Sign(enum.IntEnum):
    """What is known of every entry of an array."""

    ANY = 0
    NOT_NEGATIVE = 1
    POSITIVE = 2


class StandIn(NamedTuple):
    value: Any
    sign: Sign


def _same(x: Any) -> Any:
    return x


def _least(*signs: Sign) -> Sign:
    """For what may underflow to zero."""
    return min(*signs, Sign.NOT_NEGATIVE)


# Each primitive on scalars, and its result's sign from its operands'. None is a possible pole.
_RULES: dict[str, tuple[Callable[..., Any], Callable[..., Sign | None]]] = {
    "abs": (jnp.abs, lambda _: Sign.NOT_NEGATIVE),
    "add": (jnp.add, lambda a, b: max(a, b) if a and b else Sign.ANY),
    "broadcast_in_dim": (_same, _same),
    "convert_element_type": (_same, _least),
    "copy": (_same, _same),
    "div": (jnp.divide, lambda a, b: _least(a) if b is Sign.POSITIVE else None),
    "max": (jnp.maximum, max),
    "min": (jnp.minimum, min),
    "mul": (jnp.multiply, _least),
    "neg": (jnp.negative, lambda _: Sign.ANY),
    "pvary": (_same, _same),
    "rsqrt": (jax.lax.rsqrt, lambda a: _least(a) if a is Sign.POSITIVE else None),
    "select_n": (lambda which, *cases: jnp.stack(cases)[jnp.int32(which)], lambda _, *s: min(s)),
    "sign": (jnp.sign, _same),
    "sqrt": (jnp.sqrt, lambda a: a or None),
    "square": (jnp.square, lambda _: Sign.NOT_NEGATIVE),
    "sub": (jnp.subtract, lambda *_: Sign.ANY),
}
_MAY_ABSORB = {"max", "min", "rsqrt", "sign"}


def stand_ins(graph: Graph, values: Values, inputs: Mapping[Var, StandIn]) -> dict[Var, StandIn]:
    """The stand-ins of the arrays that can have one. `values` holds the graph's true scalars."""
    found = dict(inputs)
    shared: dict[Hashable, Any] = {}  # Leaves that are treated alike get one chain of scalars.

    def operand(atom: Atom) -> StandIn | None:
        if shape_of(atom):
            return found.get(atom) if isinstance(atom, Var) else None
        if isinstance(atom, Var):  # If it is negative, a root of the stand-in shows that.
            return StandIn(values[atom], Sign.NOT_NEGATIVE)
        is_normal = atom.val >= np.finfo(np.float32).tiny
        return StandIn(atom.val, Sign(int(atom.val >= 0) + int(is_normal)))

    for node in graph.nodes:
        name, atoms = _spelt_plainly(node)
        if name not in _RULES or not shape_of(node.result) or any(map(_is_complex, atoms)):
            continue
        operands = [each for each in map(operand, atoms) if each is not None]
        if len(operands) < len(atoms):
            continue
        compute, sign_of = _RULES[name]
        signs = [each.sign for each in operands]
        if name == "div" and not shape_of(atoms[1]):  # If it is zero, the stand-in shows that.
            signs[1] = Sign.POSITIVE
        if (sign := sign_of(*signs)) is None:
            continue
        scalars, dtype = [each.value for each in operands], dtype_of(node.result)
        key = (name, dtype, *(id(x) if isinstance(x, jax.Array) else float(x) for x in scalars))
        if key not in shared:
            shared[key] = jnp.asarray(compute(*scalars)).astype(dtype)
        found[node.result] = StandIn(shared[key], sign)
    return found


def never_absorbed(graph: Graph) -> set[Var]:
    """The inputs whose every inf or NaN is sure to leave one in some output."""
    carried: dict[Atom, frozenset[Var]] = {var: frozenset([var]) for var in graph.inputs}

    def of(atom: Atom) -> frozenset[Var]:
        return carried.get(atom, frozenset()) if isinstance(atom, Var) else frozenset()

    for node in graph.nodes:
        name, atoms = _spelt_plainly(node)
        if name not in _RULES or name in _MAY_ABSORB or not is_float(node.result):
            continue
        if name == "select_n":
            carried[node.result] = frozenset.intersection(*map(of, atoms[1:]))
        else:
            carried[node.result] = frozenset().union(*map(of, atoms[: 1 if name == "div" else 2]))
    return set().union(*map(of, graph.outputs))


def is_elementwise(node: Node) -> bool:
    return _spelt_plainly(node)[0] in _RULES


def _spelt_plainly(node: Node) -> tuple[str, tuple[Atom, ...]]:
    """The node's name and operands, with first and second powers as `copy` and `square`."""
    if node.name == "integer_pow":
        return {1: "copy", 2: "square"}.get(node.params["y"], node.name), node.inputs
    if node.name == "mul" and node.inputs[0] is node.inputs[1]:
        return "square", node.inputs[:1]
    return node.name, node.inputs


def _is_complex(atom: Atom) -> bool:
    return jax.dtypes.issubdtype(dtype_of(atom), jnp.complexfloating)
