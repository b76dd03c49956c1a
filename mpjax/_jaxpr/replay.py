"""Running a graph on arrays or tracers."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import core

from mpjax._jaxpr.compat import same_kind
from mpjax._jaxpr.control import body_params, has_rule
from mpjax._jaxpr.graph import Atom, Graph, Lifted, Node, Op, Var, avals_of, map_nodes, variables
from mpjax._jaxpr.name_stacks import recording
from mpjax._jaxpr.record import BLANK, Record
from mpjax._jaxpr.structure import once_for_each_structure

Apply = Callable[[Node, list[Any]], Sequence[Any]]
Values = dict[Var, Any]


@dataclasses.dataclass(frozen=True)
class Call(Op):
    """A graph as one node, which no pass looks into."""

    graph: Graph
    name = "call"

    def __call__(self, *operands: Any) -> Sequence[Any]:
        return replay(self.graph, operands)


def apply(node: Node, operands: list[Any]) -> Sequence[Any]:
    """The results of one node."""
    if isinstance(node.op, Op):
        return node.op(*map(as_function, node.bodies), *operands)
    if not node.bodies or has_rule(node):
        return bind(node, operands)
    # Without its caller's facts, a body that all layers call is the same for each, and traced once.
    return bind_around(
        node, operands, as_function, lambda body: _traced(with_records(body, node.record))
    )


def with_records(graph: Graph, beyond: Record | None) -> Graph:
    """`graph` with only the facts that `beyond` does not give it, or with none at all."""

    def reduced(node: Node) -> Node:
        return node.replace(record=BLANK if beyond is None else node.record.beyond(beyond))

    return graph.replace(nodes=tuple(map_nodes(node, reduced) for node in graph.nodes))


def replay(graph: Graph, args: Sequence[Any], apply: Apply = apply) -> list[Any]:
    """The outputs of `graph`. Each value is dropped after its last use, which frees it."""
    values = {**graph.consts, **dict(zip(graph.inputs, args, strict=True))}
    for node in graph.nodes:
        evaluate([node], values, apply)
        for var in variables(node.inputs):
            if graph.users[var][-1] is node:
                values.pop(var, None)
    return read_values(values, graph.outputs)


def evaluate(nodes: Iterable[Node], values: Values, apply: Apply = apply) -> Values:
    """Adds the results of `nodes` to `values`."""
    for node in nodes:
        with replaying(node):
            results = apply(node, read_values(values, node.inputs))
        values.update(zip(node.outputs, results, strict=True))
    return values


def read_values(values: Values, atoms: Iterable[Atom]) -> list[Any]:
    return [values[atom] if isinstance(atom, Var) else atom.val for atom in atoms]


def as_function(graph: Graph, apply: Apply = apply) -> Callable[..., list[Any]]:
    return lambda *args: replay(graph, args, apply)


@contextlib.contextmanager
def replaying(node: Node) -> Iterator[None]:
    """Gives what is bound inside the record, source line and settings of `node`."""
    with recording(node.record, node.traceback), node.context.manager:
        yield


def bind(node: Node, operands: Sequence[Any], **changes: Any) -> list[Any]:
    """Applies the node's primitive as it was traced, but for `changes` to its parameters."""
    if isinstance(node.op, Lifted):
        return [node.op.primitive.bind(*operands, **{**node.op.params, **changes})]
    params = node.op.get_bind_params({**node.params, **changes})
    results = node.op.bind(*operands, **params)
    return list(results) if node.op.multiple_results else [results]


def bind_around(
    node: Node,
    operands: Sequence[Any],
    as_function: Callable[[Graph], Callable[..., Sequence[Any]]],
    as_jaxpr: Callable[[Graph], core.ClosedJaxpr],
) -> list[Any]:
    """Applies the node's primitive around new bodies, in whichever of two forms it takes."""
    if node.name == "shard_map":  # Its body can only be traced with the mesh's axes in scope.
        return in_shard_map(node, as_function(node.bodies[0]), operands)
    bodies = iter(node.bodies)
    swap = functools.partial(jax.tree.map, lambda old: same_kind(as_jaxpr(next(bodies)), old))
    held = body_params(node.name, node.params)
    return bind(node, operands, **{name: swap(old) for name, old in held.items()})


def in_shard_map(node: Node, body: Callable[..., Sequence[Any]], operands: Sequence[Any]) -> Any:
    params = node.params
    mapped = jax.shard_map(
        lambda *args: tuple(body(*args)),
        mesh=params["mesh"],
        in_specs=tuple(params["in_specs"]),
        out_specs=tuple(params["out_specs"]),
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )
    return list(mapped(*operands))


@once_for_each_structure
def _traced(body: Graph) -> core.ClosedJaxpr:
    """JAX knows a body only by its identity, and would compile a new one at each eager call."""
    return jax.make_jaxpr(as_function(body))(*avals_of(body.inputs))
