"""Opening a call into the graph around it, and closing some nodes into a graph of their own."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from mpjax._jaxpr.graph import Atom, Graph, Node, Var, renamed, variables


def inline(graph: Graph, opened: Callable[[Node], Graph | None], *, is_body: bool = False) -> Graph:
    """Replaces each node, at any depth, by the graph that `opened` gives for it, if any.

    `opened` sees the innermost nodes first. A loop or a branch cannot take new constants, so a
    call that has some stays closed inside one.
    """
    nodes: list[Node] = []
    names: dict[Var, Atom] = {}
    consts = dict(graph.consts)
    for node in graph.nodes:
        keeps_closed = is_body or not is_plain_call(node)
        bodies = tuple(inline(body, opened, is_body=keeps_closed) for body in node.bodies)
        if bodies or names:
            node = node.replace(inputs=renamed(node.inputs, names), bodies=bodies)
        body = opened(node)
        if body is None or (is_body and body.consts):
            nodes.append(node)
            continue
        operands = dict(zip(body.inputs, node.inputs, strict=True))
        for inner in body.nodes:
            record = inner.record.within(node.record)
            record = record._replace(names=node.record.names + record.names)
            nodes.append(inner.replace(inputs=renamed(inner.inputs, operands), record=record))
        names.update(zip(node.outputs, renamed(body.outputs, operands), strict=True))
        consts.update(body.consts)
    return graph.replace(nodes=tuple(nodes), outputs=renamed(graph.outputs, names), consts=consts)


def in_place(graph: Graph, operands: Sequence[Atom], node: Node) -> list[Node]:
    """Returns the nodes of `graph` on `operands`, with the results and the record of `node`."""
    names = dict(zip((*graph.inputs, *graph.outputs), (*operands, *node.outputs), strict=True))
    return [
        step.replace(
            inputs=renamed(step.inputs, names),  # type: ignore[arg-type]
            outputs=renamed(step.outputs, names),  # type: ignore[arg-type]
            record=node.record,
        )
        for step in graph.nodes
    ]


def is_plain_call(node: Node) -> bool:
    """Whether running the body is all that `node` does."""
    if node.name != "jit" or not node.bodies:
        return bool(node.bodies) and node.name in ("closed_call", "eval_jaxpr")
    params = node.params
    shardings = (*params["in_shardings"], *params["out_shardings"])
    return not (
        any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)
        or any(layout is not None for layout in (*params["in_layouts"], *params["out_layouts"]))
        or params["compiler_options_kvs"]
    )


def free_variables(nodes: Sequence[Node]) -> list[Var]:
    """What `nodes` read and do not make, in the order of reading."""
    made = {var for node in nodes for var in node.outputs}
    read = (var for node in nodes for var in variables(node.inputs))
    return list(dict.fromkeys(var for var in read if var not in made))


def extract(nodes: Sequence[Node], inputs: Sequence[Var], outputs: Sequence[Atom]) -> Graph:
    """A copy of `nodes` as a graph, with variables of its own."""
    names: dict[Var, Any] = {var: Var(var.aval) for var in inputs}
    new_inputs, copies = renamed(inputs, names), []
    for node in nodes:
        operands = renamed(node.inputs, names)
        names.update((var, Var(var.aval)) for var in node.outputs)
        copies.append(node.replace(inputs=operands, outputs=renamed(node.outputs, names)))
    return Graph(new_inputs, tuple(copies), renamed(outputs, names))
