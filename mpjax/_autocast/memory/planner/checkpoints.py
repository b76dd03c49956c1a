"""What a checkpoint keeps: its inputs and what its policy saves, in 16 bits or in 8.

The forward pass reads the values themselves. Only the recomputation starts from the copies.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from jax.extend.core import primitives

from mpjax._autocast.context import Context
from mpjax._autocast.memory.planner.offers import Value
from mpjax._autocast.memory.planner.survey import Survey
from mpjax._autocast.memory.planner.tolerance import tolerates
from mpjax._autocast.normalize import Finished
from mpjax._jaxpr import kinds
from mpjax._jaxpr.graph import Graph, Node, Op, Var, renamed
from mpjax._ops.copies import Copy, saved_as
from mpjax._ops.remat import ForRecomputation, Mark, verdict_on, with_marks

_AMAX = kinds.names("amax")  # It is saved under any policy, but not under none.


def with_copies(graph: Graph, context: Context) -> Graph:
    """Returns `graph` with copies in the checkpoints that its author wrote."""
    if not any(_is_authors(node) for node, _ in graph.walk()):
        return graph
    survey = Survey(graph, context)

    def inside(around: Graph) -> Graph:
        return around.replace(nodes=tuple(map(narrowed, around.nodes)))

    def narrowed(node: Node) -> Node:
        copies = dict(_copies(node, survey, graph.inputs)) if _is_authors(node) else {}
        if copies or (_is_authors(node) and kinds.holds(node, _AMAX)):
            policy = with_marks(node.params["policy"], level_of(node.bodies[0]))
            body = marked(node.bodies[0], copies, node.unnamed())
            node = node.replace(bodies=(body,), params={**node.params, "policy": policy})
        return node.replace(bodies=tuple(map(inside, node.bodies))) if node.bodies else node

    return inside(graph)


def _is_authors(node: Node) -> bool:
    return (
        node.name == "remat2" and not isinstance(node.op, Op) and not node.params["differentiated"]
    )


def _copies(
    node: Node, survey: Survey, held: Any
) -> Iterator[tuple[Var, tuple[Copy | None, Mark]]]:
    """Yields the smallest copy that is borne of each value that `node` saves and is not `held`."""
    (body,), needs_exact = node.bodies, []
    level = level_of(body)
    inputs = zip(node.inputs, body.inputs, strict=True)
    saved = {
        var: (body, Mark(level))
        for atom, var in inputs
        if isinstance(atom, Var) and atom not in held
    }
    for graph in _bodies(body):
        for inner in graph.nodes:
            verdict = verdict_on(inner, node.params["policy"])
            if verdict is not None and inner.name == "attention":
                needs_exact += operands_of_scores(inner)
            elif verdict is not None:
                saved[inner.result] = graph, Mark(level, verdict)
    demands = survey.demands_within(body)
    for var, (graph, mark) in saved.items():
        if not survey.is_activation(var):
            continue
        offers = Value(survey, graph, var, demands).offers(for_checkpoint=True)
        others = saved.keys() - {var}
        copy = next(each.copy for each in offers if tolerates(body, var, each, others, needs_exact))
        if copy or var not in body.inputs:
            yield var, (copy, mark)


def _bodies(graph: Graph) -> Iterator[Graph]:
    """Yields `graph` and the bodies that a checkpoint's policy reaches."""
    yield graph
    for node in graph.nodes:
        for body in node.bodies if node.name in ("scan", "cond", "jit", "shard_map") else ():
            yield from _bodies(body)


def level_of(body: Graph) -> int:
    """Counts the checkpoints in `body`, those of a model that was wrapped by itself too."""
    nodes = (node.op.node if isinstance(node.op, Finished) else node for node in body.nodes)
    return sum((node.name == "remat2") + sum(map(level_of, node.bodies)) for node in nodes)


def operands_of_scores(attention: Node) -> list[Any]:
    """Saved statistics normalize only the very scores that they were taken of."""
    return [x for place, x in enumerate(attention.inputs) if place != 2 and isinstance(x, Var)]


def marked(body: Graph, saved: Mapping[Var, tuple[Copy | None, Mark]], near: Node) -> Graph:
    """Returns `body`, where a checkpoint under `with_marks` saves each of these values."""
    names = {var: Var(var.aval) for var in saved}

    def marks(made: Any, near: Node) -> Iterator[Node]:
        for var in (var for var in made if var in saved):
            copy, mark = saved[var]
            value, restored = names[var], Var(var.aval)
            if copy is None:  # JAX would save it once for each region that reads it.
                yield near.beside(primitives.name_p, [value], [restored], name=mark)
            else:
                save, restore = saved_as(value, copy, near)
                parts = [Var(part.aval) for part in save.outputs]
                yield save
                for part, named in zip(save.outputs, parts, strict=True):
                    yield near.beside(primitives.name_p, [part], [named], name=mark)
                yield restore.replace(inputs=tuple(parts), outputs=(restored,))
            yield near.beside(ForRecomputation(), [value, restored], [var])

    def after(node: Node, _: Graph) -> list[Node]:
        return [node.replace(outputs=renamed(node.outputs, names)), *marks(node.outputs, node)]

    nodes = (*marks(body.inputs, near), *body.splice(after).nodes)
    return body.replace(inputs=renamed(body.inputs, names), nodes=nodes)
