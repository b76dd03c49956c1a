"""Moving a widening cast across the edge of a loop or a call, so that 16 bits cross it.

No compiler fuses across that edge: a stack of weights that is widened before a scan exists whole.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
from jax import lax

from mpjax._jaxpr import kinds
from mpjax._jaxpr.compat import scan_layout
from mpjax._jaxpr.control import CONTROL
from mpjax._jaxpr.graph import (
    Atom,
    Graph,
    Node,
    Var,
    dtype_of,
    is_narrow,
    like,
    renamed,
    shape_of,
    variables,
)

_OPEN = kinds.names("scan while cond remat2 jit closed_call")


def widening_steps(graph: Graph, atom: Atom) -> list[Node]:
    """The steps that make `atom` from a 16-bit value by widening and moving it, if they do."""
    node = graph.producer(atom, "convert_element_type", *kinds.MOVES)
    if node is None or node.name == "convert_element_type":
        is_cast = node and kinds.is_widening(node) and is_narrow(node.inputs[0])
        return [node] if node and is_cast and isinstance(node.inputs[0], Var) else []
    steps = widening_steps(graph, node.inputs[0])
    return [*steps, node] if steps else []


def widen_inside(graph: Graph, *, has_gradients_to_come: bool) -> Graph:
    """Widens operands inside the bodies that read them. An unchanged node stays the same object.

    With `has_gradients_to_come`, a cast stays outside if cotangents are summed behind it.
    """
    nodes: list[Node] = []
    for node in graph.nodes:
        if node.name not in _OPEN or not node.bodies:
            nodes.append(node)
            continue
        links, outer = CONTROL[node.name].links(node), {}
        inner: dict[Var, Var] = {}
        carried = {var for _, var in links.repeating}
        for atom in dict.fromkeys(variables(node.inputs)):
            steps = widening_steps(graph, atom)
            targets = [var for source, var in links.entering if source is atom]
            if not (steps and targets) or not carried.isdisjoint(targets):
                continue
            is_shared = any(len(graph.users[v]) > 1 for step in steps for v in step.outputs)
            is_shared |= node.name == "scan" and shape_of(targets[0]) == shape_of(atom)
            if not (is_shared and has_gradients_to_come):
                outer[atom] = _unwidened(steps, atom, nodes)
                inner |= {var: like(var, dtype_of(outer[atom])) for var in targets}
        bodies = tuple(
            widen_inside(_widening(node, body, inner), has_gradients_to_come=has_gradients_to_come)
            for body in node.bodies
        )
        is_same = bodies == node.bodies
        nodes.append(
            node if is_same else node.replace(inputs=renamed(node.inputs, outer), bodies=bodies)
        )
    return _with_nodes(graph, nodes)


def unwiden_operands(graph: Graph) -> Graph:
    """Hands an f16 matmul the f16 array that its operand was widened from, which needs no scale."""

    def unwidened(node: Node, around: Graph) -> list[Node] | None:
        if node.name != "matmul" or not kinds.scales_to_f16(node):
            return None
        nodes: list[Node] = []
        operands = list(node.inputs)
        for position, atom in enumerate(operands[:2]):
            steps = widening_steps(around, atom)
            is_alone = all(len(around.users[var]) == 1 for step in steps for var in step.outputs)
            if steps and is_alone and dtype_of(steps[0].inputs[0]) == np.float16:
                operands[position] = _unwidened(steps, atom, nodes)
        return [*nodes, node.replace(inputs=tuple(operands))]

    is_needed = any(kinds.scales_to_f16(node) for node, _ in graph.walk())
    return graph.splice(unwidened) if is_needed else graph


def widen_outside(graph: Graph) -> Graph:
    """Widens the results of a checkpoint, and those that a scan stacks, after it."""
    nodes: list[Node] = []
    for node in graph.nodes:
        if node.name not in ("scan", "remat2", "jit", "closed_call") or not node.bodies:
            nodes.append(node)
            continue
        body = widen_outside(node.bodies[0])
        first = scan_layout(node.params, node.inputs)[1] if node.name == "scan" else 0
        inner, given, results, casts = list(body.nodes), list(body.outputs), list(node.outputs), []
        for position in range(first, len(results)):
            if steps := widening_steps(body, given[position]):
                given[position] = _unwidened(steps, given[position], inner)
                results[position] = like(results[position], dtype_of(given[position]))
                casts.append(node.cast(results[position], node.outputs[position]))
        if casts:
            body = body.replace(nodes=tuple(inner), outputs=tuple(given)).pruned()
        is_same = body is node.bodies[0]
        nodes += [node if is_same else node.replace(outputs=tuple(results), bodies=(body,)), *casts]
    return _with_nodes(graph, nodes)


def narrow_inside(graph: Graph) -> Graph:
    """Rounds what a scan stacks inside it, where all that read the stack round it anyway."""

    def narrowed(node: Node, around: Graph) -> list[Node] | None:
        if node.name != "scan":
            return None
        (body,), first = node.bodies, scan_layout(node.params, node.inputs)[1]
        inner, given, results, casts = list(body.nodes), list(body.outputs), list(node.outputs), []
        for position, stack in list(enumerate(node.outputs))[first:]:
            dtypes = _roundings(around, stack)
            if len(dtypes) == 1 and (dtype := dtypes.pop()) is not None:
                inner.append(node.unnamed().cast(given[position], like(given[position], dtype)))
                given[position], results[position] = inner[-1].result, like(stack, dtype)
                casts.append(node.cast(results[position], stack))
        body = body.replace(nodes=tuple(inner), outputs=tuple(given))
        return [node.replace(outputs=tuple(results), bodies=(body,)), *casts] if casts else None

    return graph.splice(narrowed)


def widen_apart(graph: Graph) -> Graph:
    """Keeps the compiler from merging a wide matmul's cast of a weight with the optimizer's.

    It would hold the wide copy until the update. Negating before and after the cast is exact.
    """
    nodes: list[Node] = []
    for node in graph.nodes:
        is_weight = kinds.is_widening(node) and not graph.consts.keys().isdisjoint(
            variables(node.inputs)
        )
        if is_weight and is_narrow(node.inputs[0]) and _is_multiplied_wide(graph, node.result):
            narrow, wide = Var(node.inputs[0].aval), Var(node.result.aval)
            nodes.append(node.beside(lax.neg_p, node.inputs, [narrow]))
            nodes.append(node.replace(inputs=(narrow,), outputs=(wide,)))
            node = node.beside(lax.neg_p, [wide], node.outputs)
        nodes.append(node)
    return _with_nodes(graph, nodes)


def _is_multiplied_wide(graph: Graph, var: Var) -> bool:
    for user in filter(None, graph.users[var]):
        spec = kinds.matmul_spec(user)
        if user.name in kinds.MATMULS and user.record.written_under:
            return spec is None or spec.operand_dtype.itemsize >= 4
        if user.name in kinds.MOVES and _is_multiplied_wide(graph, user.result):
            return True
    return False


def _roundings(graph: Graph, var: Var) -> set[Any]:
    """The dtypes to which its readers round `var`, with None for any that reads it as it is."""
    dtypes: set[Any] = set()
    for user in graph.users[var]:
        if user is not None and user.name in kinds.MOVES:
            dtypes.update(*(_roundings(graph, moved) for moved in user.outputs))
        else:
            dtypes.add(dtype_of(user.result) if user and kinds.is_narrowing(user) else None)
    return dtypes


def _unwidened(steps: list[Node], atom: Atom, nodes: list[Node]) -> Atom:
    """`atom` in 16 bits. The moves that make it are added to `nodes`."""
    cast, *moves = steps
    names = {cast.result: cast.inputs[0]}
    for move in moves:
        names |= {var: like(var, dtype_of(cast.inputs[0])) for var in move.outputs}
        nodes.append(
            move.replace(inputs=renamed(move.inputs, names), outputs=renamed(move.outputs, names))
        )
    return renamed([atom], names)[0]


def _widening(node: Node, body: Graph, narrow: dict[Var, Var]) -> Graph:
    casts = [node.unnamed().cast(narrow[v], v) for v in body.inputs if v in narrow]
    if not casts:
        return body
    return body.replace(inputs=renamed(body.inputs, narrow), nodes=(*casts, *body.nodes))


def _with_nodes(graph: Graph, nodes: Iterable[Node]) -> Graph:
    nodes = tuple(nodes)
    return graph if nodes == graph.nodes else graph.replace(nodes=nodes).pruned()
