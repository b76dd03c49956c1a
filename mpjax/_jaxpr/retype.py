"""Changing the dtype in which a value crosses the edge of a loop, a branch or a call.

No compiler fuses a cast across that edge: a stack of weights that is widened before a scan exists
whole. So several passes choose variables to hold in fewer bits, and `retype` rewrites the graph.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mpjax._jaxpr import kinds
from mpjax._jaxpr.graph import Atom, Graph, Node, Var, dtype_of, is_float, is_narrow, like, renamed

_OPEN = kinds.names("scan while cond remat2 jit closed_call shard_map")


def can_retype(node: Node) -> bool:
    """Whether `node` has bodies, and may take and give other dtypes than it was traced with."""
    return bool(node.bodies) and node.name in _OPEN


def retypable(graph: Graph) -> Iterator[tuple[Node, Graph]]:
    """Yields each such node at any depth, with the graph that it is in."""
    for node in graph.nodes:
        if can_retype(node):
            yield node, graph
        for body in node.bodies:
            yield from retypable(body)


def retype(graph: Graph, dtypes: Mapping[Var, Any]) -> Graph:
    """Returns `graph` with each of these variables held in its dtype, and cast back for readers.

    A variable is a body's input, or the result of a node with bodies, of a copy or of a cast. What
    flows into it is rounded, unless it is at hand in that dtype. The caller lists a loop's carry
    both as an input and as a result, and a branch's operand in every branch.
    """
    names = {v: v if dtype_of(v) == dtype else like(v, dtype) for v, dtype in dtypes.items()}
    return _retyped(graph, names, None, ()) if names else graph


def _retyped(graph: Graph, names: Mapping[Var, Var], owner: Any, results: Sequence[Var]) -> Graph:
    """`owner` is the node whose body `graph` is, and `results` are what its outputs become."""
    nodes: list[Node] = []

    def passed(atom: Atom, target: Any, near: Node) -> Atom:
        """`atom` in the dtype of `target`, if that is retyped."""
        if target not in names or not is_float(atom):
            return atom
        dtype, (held,) = dtype_of(names[target]), renamed([atom], names)
        if dtype_of(held) == dtype:
            return held
        steps = widening_steps(graph, atom)
        if steps and dtype_of(steps[0].inputs[0]) == dtype:
            return unwidened(steps, atom, nodes)
        nodes.append(near.cast(atom, like(atom, dtype)))
        return nodes[-1].result

    def cast_back(defined: Sequence[Var], near: Node) -> None:
        nodes.extend(near.cast(names[v], v) for v in defined if names.get(v, v) is not v)

    cast_back(graph.inputs, owner)
    for node in graph.nodes:
        if not node.bodies and names.keys().isdisjoint(node.outputs):
            nodes.append(node)
            continue
        targets = zip(node.inputs, _targets(node), strict=True)
        inputs = tuple(passed(atom, target, node) for atom, target in targets)
        bodies = tuple(
            _retyped(body, names, _within(node, body), node.outputs if _gives(node, body) else ())
            for body in node.bodies
        )
        outputs = renamed(node.outputs, names)
        if node.name == "convert_element_type":
            nodes.append(node.cast(inputs[0], outputs[0]))
        else:
            nodes.append(node.replace(inputs=inputs, outputs=outputs, bodies=bodies))
        cast_back(node.outputs, node)
    given = [passed(atom, var, owner) for atom, var in zip(graph.outputs, results, strict=False)]
    return graph.replace(
        inputs=renamed(graph.inputs, names),
        nodes=tuple(nodes),
        outputs=tuple(given) or graph.outputs,
    ).pruned()


def _within(node: Node, body: Graph) -> Node:
    """`node`, as a pattern for new steps in `body`. Those of a `shard_map` have another mesh."""
    has_own = node.name == "shard_map" and body.nodes
    return node.unnamed().replace(context=(body.nodes[0] if has_own else node).context)


def _targets(node: Node) -> Sequence[Var | None]:
    """For each operand of `node`, the variable whose dtype it must have."""
    if not can_retype(node):
        return [None if node.bodies else node.result] * len(node.inputs)
    last = node.bodies[-1].inputs
    count = len(node.inputs) - len(last)  # A branch's index, or the constants of a loop's test.
    return [*(node.bodies[0].inputs[:count] if node.name == "while" else [None] * count), *last]


def _gives(node: Node, body: Graph) -> bool:
    """Whether the outputs of `body` are the results of `node`. Those of a loop's test are not."""
    return can_retype(node) and (node.name != "while" or body is node.bodies[-1])


def widening_steps(graph: Graph, atom: Atom) -> list[Node]:
    """Returns the cast and the moves that make `atom` from a 16-bit value, or else nothing."""
    moves: list[Node] = []
    while (node := graph.producer(atom)) and node.name in kinds.MOVES:
        moves.append(node)
        atom = node.inputs[0]
    if node and kinds.is_widening(node) and isinstance(node.inputs[0], Var):
        return [node, *moves[::-1]] if is_narrow(node.inputs[0]) else []
    return []


def unwidened(steps: Sequence[Node], atom: Atom, nodes: list[Node]) -> Atom:
    """Returns `atom` as its `widening_steps` make it with no cast, and adds those to `nodes`."""
    cast, *moves = steps
    names = {cast.result: cast.inputs[0]}
    for move in moves:
        names |= {var: like(var, dtype_of(cast.inputs[0])) for var in move.outputs}
        nodes.append(
            move.replace(inputs=renamed(move.inputs, names), outputs=renamed(move.outputs, names))
        )
    return renamed([atom], names)[0]
