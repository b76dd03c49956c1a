"""Telling when two graphs are the same program, so that they can share a trace."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend import core

from mpjax._jaxpr.compat import is_wrapped_function
from mpjax._jaxpr.control import body_params, has_rule
from mpjax._jaxpr.graph import Atom, Graph, Node, Op, Var

Result = TypeVar("Result")


class _Identity:
    """Stands for an object that has no value to compare, such as a function or an array."""

    def __init__(self, target: Any) -> None:
        self._target = target

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self._target is other._target

    def __hash__(self) -> int:
        return id(self._target)


class Structure:
    """The structure of a graph.

    Attributes:
        key: Equal for graphs that compute the same in the same way.
        holds_objects: Whether the key keeps something of the user's alive.
    """

    def __init__(self, graph: Graph, *, has_records: bool = True) -> None:
        self.holds_objects, self._has_records = False, has_records
        self.key = self._graph(graph)

    def _graph(self, graph: Graph) -> Hashable:
        inputs = [*graph.consts, *graph.inputs]
        defined = [*inputs, *(var for node in graph.nodes for var in node.outputs)]
        numbers = {var: number for number, var in enumerate(defined)}

        def read(atoms: Iterable[Atom]) -> Hashable:
            return tuple(numbers[a] if isinstance(a, Var) else self._literal(a) for a in atoms)

        return (
            tuple(var.aval for var in defined),
            tuple(map(self._object, graph.consts.values())),
            tuple((self._node(node), read(node.inputs)) for node in graph.nodes),
            read(graph.outputs),
        )

    def _node(self, node: Node) -> Hashable:
        replaced = body_params(node.name, node.params) if node.bodies and not has_rule(node) else {}
        params = tuple(item for item in node.params.items() if item[0] not in replaced)
        record = self._has_records and node.record
        return self._value((node.op, params, node.bodies)), record, node.context

    def _literal(self, atom: Any) -> Hashable:
        if atom.aval.shape:
            return self._object(atom.val)
        return atom.aval, np.asarray(atom.val).tobytes()

    def _value(self, value: Any) -> Hashable:
        if isinstance(value, Graph):
            return self._graph(value)
        if isinstance(value, Node):
            return self._node(value)
        if isinstance(value, Op):
            fields: Any = dataclasses.fields(value)  # type: ignore[arg-type]
            return type(value), *(self._value(getattr(value, f.name)) for f in fields if f.compare)
        if isinstance(value, tuple | list) and not isinstance(value, jax.P):
            return type(value), *map(self._value, value)
        is_code = isinstance(value, core.Jaxpr | core.ClosedJaxpr) or is_wrapped_function(value)
        is_function = callable(value) and not isinstance(value, type | jax.sharding.Mesh)
        if is_code or is_function or not isinstance(value, Hashable):
            return self._object(value)
        return value

    def _object(self, value: Any) -> Hashable:
        self.holds_objects = True
        return _Identity(value)


def once_for_each_structure(fn: Callable[..., Result]) -> Callable[..., Result]:
    """Remembers `fn(graph)`, and keeps nothing of the user's for longer than they do."""
    by_origin: weakref.WeakKeyDictionary[Any, dict] = weakref.WeakKeyDictionary()
    by_key: Callable[[Hashable], dict] = functools.lru_cache(maxsize=256)(lambda key: {})

    @functools.wraps(fn)
    def cached(graph: Graph) -> Result:
        structure = Structure(graph)
        key: Hashable = structure.key, jax.config.read("jax_enable_x64")
        if not structure.holds_objects:
            results, key = by_key(key), None
        elif origin := graph.origin and graph.origin():
            results = by_origin.setdefault(origin, {})
        else:
            return fn(graph)
        if key not in results:
            results[key] = fn(graph)
        return results[key]

    return cached
