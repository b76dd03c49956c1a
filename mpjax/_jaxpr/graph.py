"""A program as a graph. A loop, branch or call holds its bodies as graphs too.

No two places share a variable or a node, even where the jaxpr ran one body twice. So one dictionary
can say something of every value in a program, and each call can be rewritten in its own way.
"""

import abc
import collections
import copy
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from mpjax._jaxpr.record import Finding, Record

Var = core.Var
Atom = core.Var | core.Literal


class Op(abc.ABC):
    """An operation that is a Python function of arrays, and not a primitive. It is a dataclass."""

    name: ClassVar[str]

    @abc.abstractmethod
    def __call__(self, *operands: Any) -> Sequence[Any]:
        """The results. An op whose node has bodies is first given a function for each."""

    def __str__(self) -> str:
        return self.name


class Lifted(Op):
    """One of our primitives, whose parameters are its fields. Reading a jaxpr gives it back."""

    primitive: ClassVar[core.Primitive]

    def __init_subclass__(cls) -> None:
        vars(cls.primitive)["lift"] = cls.lift

    @classmethod
    def lift(cls, **params: Any) -> "Lifted":
        return cls(**params)

    @property
    def params(self) -> dict[str, Any]:
        return vars(self)

    def __call__(self, *operands: Any) -> Sequence[Any]:
        return [self.primitive.bind(*operands, **self.params)]


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Node:
    """One operation. `bodies` stand for the jaxprs in `params`, which are out of date."""

    op: Any  # A primitive or an `Op`.
    inputs: tuple[Atom, ...]
    outputs: tuple[Var, ...]
    params: Mapping[str, Any]
    record: Record
    traceback: Any
    context: Any
    bodies: tuple["Graph", ...] = ()
    has_effects: bool = False

    @property
    def name(self) -> str:
        return str(self.op.name)

    @property
    def result(self) -> Var:
        return self.outputs[0]

    def replace(self, **changes: Any) -> "Node":
        return dataclasses.replace(self, **changes)

    def noting(self, **facts: Any) -> "Node":
        """With these facts on its record."""
        return self.replace(record=self.record._replace(**facts))

    def unnamed(self) -> "Node":
        """Without its names, for a place where the nodes around it or in it have those."""
        return self.noting(names=())

    def beside(
        self, op: Any, inputs: Iterable[Atom], outputs: Iterable[Var], **params: Any
    ) -> "Node":
        """A new node with this one's record, source line and settings, but not its findings."""
        record = self.record._replace(findings=None) if self.record.findings else self.record
        return Node(op, tuple(inputs), tuple(outputs), params, record, self.traceback, self.context)

    def cast(self, atom: Atom, result: Var) -> "Node":
        """A new node that casts `atom` to `result`."""
        aval: Any = result.aval
        params = {"new_dtype": aval.dtype, "weak_type": aval.weak_type, "sharding": None}
        return self.beside(lax.convert_element_type_p, [atom], [result], **params)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """Nodes in an order that can be run.

    Attributes:
        consts: The arrays that it closes over.
        origin: The jaxpr that it was read from, if any.
    """

    inputs: tuple[Var, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Atom, ...]
    consts: Mapping[Var, Any] = dataclasses.field(default_factory=dict)
    origin: weakref.ref | None = None

    @functools.cached_property
    def _producers(self) -> dict[Var, Node]:
        return {var: node for node in self.nodes for var in node.outputs}

    @functools.cached_property
    def positions(self) -> dict[Node, int]:
        return {node: position for position, node in enumerate(self.nodes)}

    @functools.cached_property
    def users(self) -> dict[Var, list[Node | None]]:
        """The nodes that read each variable, once for each reading. None is an output."""
        users: dict[Var, list[Node | None]] = collections.defaultdict(list)
        for node in self.nodes:
            for var in variables(node.inputs):
                users[var].append(node)
        for var in variables(self.outputs):
            users[var].append(None)
        return users

    def producer(self, atom: Atom, *names: str) -> Node | None:
        """The node that makes `atom`, if it has one of `names` or none are given."""
        node = self._producers.get(atom) if isinstance(atom, Var) else None
        return node if node is not None and (not names or node.name in names) else None

    def readers(self, node: Node) -> list[Node | None]:
        """The `users` of all the results of `node`."""
        return [user for var in node.outputs for user in self.users[var]]

    def replace(self, **changes: Any) -> "Graph":
        return dataclasses.replace(self, **changes)

    def walk(self, around: tuple[Node, ...] = ()) -> Iterator[tuple[Node, tuple[Node, ...]]]:
        """Every node at any depth, in order, with the nodes around it from the outermost in."""
        for node in self.nodes:
            yield node, around
            for body in node.bodies:
                yield from body.walk((*around, node))

    def splice(self, replacement: Callable[[Node, "Graph"], Iterable[Node] | None]) -> "Graph":
        """Swaps each node, at any depth, for nodes that make the same variables. None keeps it.

        `replacement` is given the node and its graph as they were. What it returns with bodies
        must have the node's own, which are then spliced in turn.
        """
        nodes = []
        for old in self.nodes:
            new = replacement(old, self)
            for node in [old] if new is None else new:
                nodes.append(map_bodies(node, lambda body: body.splice(replacement)))
        return self.replace(nodes=tuple(nodes)).pruned()

    def pruned(self) -> "Graph":
        """Without the nodes that neither an output nor an effect needs."""
        needed, kept = set(variables(self.outputs)), []
        for node in reversed(self.nodes):
            if node.has_effects or not needed.isdisjoint(node.outputs):
                kept.append(node)
                needed.update(variables(node.inputs))
        return self if len(kept) == len(self.nodes) else self.replace(nodes=tuple(kept[::-1]))

    def uses_refs(self) -> bool:
        return any(node.has_effects and any(map(is_ref, node.inputs)) for node, _ in self.walk())

    def findings(self) -> list[Finding]:
        """Where the rewrites fired and nearly did, at any depth."""
        found = (each for node, _ in self.walk() for each in node.record.findings or ())
        return list(dict.fromkeys(found))

    def __str__(self) -> str:
        return "\n".join(_lines(self, collections.defaultdict(), ""))


def map_bodies(node: Node, change: Callable[[Graph], Graph]) -> Node:
    return node.replace(bodies=tuple(map(change, node.bodies))) if node.bodies else node


def map_nodes(node: Node, change: Callable[[Node], Node]) -> Node:
    """`node` with `change` made to it, and to every node inside it."""

    def changed(body: Graph) -> Graph:
        return body.replace(nodes=tuple(map_nodes(inner, change) for inner in body.nodes))

    return change(map_bodies(node, changed))


def variables(atoms: Iterable[Atom]) -> list[Var]:
    return [atom for atom in atoms if isinstance(atom, Var)]


def renamed(atoms: Iterable[Atom], names: Mapping[Var, Any]) -> tuple[Any, ...]:
    return tuple(names.get(atom, atom) if isinstance(atom, Var) else atom for atom in atoms)


def like(atom: Atom, dtype: Any) -> Var:
    """A new variable of the shape and sharding of `atom`."""
    return Var(atom.aval.update(dtype=np.dtype(dtype), weak_type=False))  # type: ignore


def dtype_of(atom: Atom) -> Any:
    """The dtype, or None for what is no array and so cannot be cast, such as a token or a ref."""
    return None if is_ref(atom) else getattr(atom.aval, "dtype", None)


def avals_of(atoms: Iterable[Atom]) -> list[Any]:
    """Their types, to trace on. JAX takes two refs whose types are one object for aliases."""
    return [copy.copy(atom.aval) if is_ref(atom) else atom.aval for atom in atoms]


def is_ref(atom: Atom) -> bool:
    return isinstance(atom.aval, jax.ref.AbstractRef)


def shape_of(atom: Atom) -> tuple[Any, ...]:
    return tuple(getattr(atom.aval, "shape", ()))


def size(atom: Atom) -> float:
    """The number of elements, which is taken to be unbounded for a symbolic shape."""
    elements = getattr(atom.aval, "size", 0)
    return elements if isinstance(elements, int) else float("inf")


def is_float(atom: Atom) -> bool:
    """Whether it is real and floating."""
    return _is_kind(dtype_of(atom), jnp.floating)


def is_inexact(atom: Atom) -> bool:
    """Whether it can have a derivative."""
    return _is_kind(dtype_of(atom), jnp.inexact)


def is_narrow(atom: Atom) -> bool:
    """Whether it is floating, in 16 bits or fewer."""
    return is_float(atom) and dtype_of(atom).itemsize < 4


@functools.cache
def _is_kind(dtype: Any, kind: type) -> bool:
    return dtype is not None and bool(jnp.issubdtype(dtype, kind))


def _lines(graph: Graph, names: dict[Var, str], indent: str) -> Iterator[str]:
    def declare(defined: Iterable[Var]) -> str:
        return " ".join(
            f"{names.setdefault(var, f'v{len(names)}')}:{var.aval.str_short(True)}"
            for var in defined
        )

    def read(atoms: Iterable[Atom]) -> str:
        return " ".join(names[a] if isinstance(a, Var) else str(np.asarray(a.val)) for a in atoms)

    yield f"{indent}take {declare([*graph.consts, *graph.inputs])}"
    for node in graph.nodes:
        yield f"{indent}{declare(node.outputs)} = {node.op} {read(node.inputs)}".rstrip()
        for body in node.bodies:
            yield from _lines(body, names, indent + "    ")
    yield f"{indent}give {read(graph.outputs)}"
