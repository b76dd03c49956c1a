"""A pass that gives attention's weights one spelling, `e / e.sum()`, before patterns are sought.

Authors also divide by the sum after the values' matmul, or take the exponential of a log-softmax.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from mpjax._autocast.context import Context
from mpjax._autocast.rewrites.attention import layouts
from mpjax._autocast.rewrites.attention.layouts import MOVES, Layout
from mpjax._jaxpr import kinds
from mpjax._jaxpr.axes import window
from mpjax._jaxpr.graph import Atom, Graph, Node, Var, dtype_of, is_float, like, renamed, shape_of
from mpjax._jaxpr.matching import constant, operand_orders, source, spread_reduction

_KEEP_LAYOUT = kinds.CASTS | kinds.PLACEMENTS
_LONGEST_PATH = 25


def respell_attention(graph: Graph, context: Context) -> Graph:
    rewritten = context.rewritten_nodes(graph)
    replaced: dict[Node, list[Node]] = {}

    def replacement(node: Node, around: Graph) -> list[Node] | None:
        if node.name == "exp" and node in rewritten and _has_range(node.result):
            for path in _paths(around, node):
                if quotient := _as_quotient(around, node):
                    return [quotient]
                if path[-1] in rewritten and (nodes := _divided_first(around, node, path)):
                    replaced[path[-1]] = nodes
                    break
        return replaced.get(node)

    return graph.splice(replacement)


def _has_range(atom: Atom) -> bool:
    """Whether it is floating with f32's range or more, so that a division may pass it."""
    return is_float(atom) and jnp.finfo(dtype_of(atom)).maxexp >= 128


def _paths(graph: Graph, exp: Node) -> Iterator[list[Node]]:
    """Each run of nodes from `exp` that holds one dot, and that nothing else reads on the way.

    A factor for each row may come before those nodes or after them.
    """
    for first in graph.users[exp.result]:
        path: list[Node] = []
        value, users = exp.result, [first]
        while len(users) == 1 and (node := users[0]) and len(path) < _LONGEST_PATH:
            if not _is_linear(graph, node, value) or not _has_range(node.result):
                break
            path.append(node)
            if sum(each.name == "dot_general" for each in path) == 1:
                yield list(path)
            value, users = node.result, graph.users[node.result]


def _is_linear(graph: Graph, node: Node, value: Var) -> bool:
    if sum(atom is value for atom in node.inputs) != 1:
        return False
    if node.name in ("dot_general", "slice", *MOVES, *_KEEP_LAYOUT):
        return len(node.inputs) == 1 or node.name == "dot_general"
    if not node.outputs or shape_of(node.result) != shape_of(value):
        return False
    if node.name == "select_n":  # As in dropout.
        return all(atom is value or constant(graph, atom) == 0 for atom in node.inputs[1:])
    return node.name == "mul" or (node.name == "div" and node.inputs[0] is value)


def _as_quotient(graph: Graph, exp: Node) -> Node | None:
    """`exp(x - log(exp(x).sum()))` as `exp(x) / exp(x).sum()`.

    A `logsumexp` stays: beside a mask's large fill it rounds, and its weights do not sum to one.
    """
    shifted = graph.producer(exp.inputs[0], "sub")
    log = shifted and graph.producer(shifted.inputs[1], "log")
    total = log and spread_reduction(graph, log.inputs[0], "reduce_sum")
    terms = total and graph.producer(total.inputs[0], "exp")
    if not (shifted and log and terms and terms.inputs[0] is shifted.inputs[0]):
        return None
    is_alike = terms.result.aval == exp.result.aval
    return exp.beside(lax.div_p, [terms.result, log.inputs[0]], exp.outputs) if is_alike else None


def _divided_first(graph: Graph, exp: Node, path: list[Node]) -> list[Node] | None:
    """The nodes for `path`, if its last divides by the sums of `exp`, with that division first."""
    *steps, last = path
    if last.name not in ("div", "mul") or last.result.aval != steps[-1].result.aval:
        return None
    divisor = next(atom for atom in last.inputs if atom is not steps[-1].result)
    dot = next(i for i, node in enumerate(steps) if node.name == "dot_general")
    # Heads may be split into groups before the dot, or merged with the batch.
    for finest in (dot, int(steps[0].name == "slice")):
        sizes: dict[int, Any] = {}
        if (ends := _layouts_at_ends(exp.result, steps, finest, sizes)) is None:
            continue
        found = _peeled(graph, divisor, layouts.of_operand(divisor, ends[1]), sizes, last)
        if found and (sums := _row_sums(graph, exp, ends[0], *found, steps[0])):
            nodes, total = sums
            nodes.append(exp.beside(lax.div_p, [exp.result, total], [Var(exp.result.aval)]))
            names = {exp.result: nodes[-1].result} | {n.result: Var(n.result.aval) for n in steps}
            names[steps[-1].result] = last.result
            return nodes + [_with_names(node, names) for node in steps]
    return None


def _with_names(node: Node, names: dict[Var, Var]) -> Node:
    return node.replace(inputs=renamed(node.inputs, names), outputs=renamed(node.outputs, names))


def _layouts_at_ends(
    start: Var, steps: Sequence[Node], finest: int, sizes: dict[int, Any]
) -> tuple[Layout, Layout] | None:
    """The layouts before and after `steps`, with a label for each axis that `finest` reads."""
    values = [start, *(node.result for node in steps)]
    if any(node.name == "slice" for node in steps[1:]):
        return None
    shape = shape_of(values[finest])
    before: Any = layouts.with_new_labels([None] * len(shape), shape, sizes)
    after: Any = before
    for node in reversed(steps[:finest]):
        if node.name in MOVES and (before := layouts.moved(node, before, sizes, 0)) is None:
            return None
    for node, value in zip(steps[finest:], values[finest:], strict=False):
        if node.name == "dot_general":
            known = layouts.of_value(node, -1, {node.inputs.index(value): after})
            after = layouts.with_new_labels(known, shape_of(node.result), sizes)
        elif node.name in MOVES and (after := layouts.moved(node, after, sizes, -1)) is None:
            return None
    return before, after


def _peeled(
    graph: Graph, atom: Atom, layout: Layout, sizes: dict[int, Any], reader: Node
) -> tuple[Node, Layout] | None:
    """The node that makes what `reader` divides by, before any move or cast, and its layout."""
    is_divisor = reader.name == "div"
    while (node := graph.producer(atom)) and _has_range(atom):
        if node.name == "integer_pow" and node.params["y"] == -1:
            is_divisor = not is_divisor
        elif node.name not in _KEEP_LAYOUT:
            if (moved := layouts.moved(node, layout, sizes, 0)) is None:
                return (node, layout) if is_divisor else None
            layout = moved
        atom = node.inputs[0]
    return None


def _row_sums(
    graph: Graph, exp: Node, of_exp: Layout, maker: Node, layout: Layout, first: Node
) -> tuple[list[Node], Var] | None:
    """New nodes and their result: that of `maker` lined up with `exp`, if it is its sums.

    They may hold one more exponential, a sink's. `first` is the step after `exp`, which may cut one
    off.
    """
    total: Node | None = maker
    if maker.name == "add" and dtype_of(maker.result) == dtype_of(exp.result):
        terms = (term for term, rest in operand_orders(maker) if graph.producer(rest, "exp"))
        sums = (spread_reduction(graph, source(graph, x, kinds.CASTS), "reduce_sum") for x in terms)
        total = next(filter(None, sums), None)
    if total is None or total.name != "reduce_sum":
        return None
    axes, shape = total.params["axes"], shape_of(exp.result)
    kept = tuple(axis for axis in range(len(shape)) if axis not in axes)
    if source(graph, total.inputs[0], kinds.CASTS) is not exp.result:
        return None
    if first.name == "slice" and any(
        window(first)[axis] != 0 or shape_of(first.result)[axis] != shape[axis] for axis in kept
    ):
        return None
    if total is not maker:
        is_lined_up = layout == tuple(of_exp[a] if a in kept else () for a in range(len(shape)))
        return ([], maker.result) if is_lined_up else None
    if layout != tuple(of_exp[axis] for axis in kept):
        return None
    aval: Any = total.inputs[0].aval
    spec = jax.P(*(name if axis in kept else None for axis, name in enumerate(aval.sharding.spec)))
    shape = tuple(size if axis in kept else 1 for axis, size in enumerate(shape))
    spread = Var(aval.update(shape=shape, sharding=aval.sharding.update(spec=spec)))
    params = {"shape": shape, "broadcast_dimensions": kept, "sharding": None}
    nodes = [exp.beside(lax.broadcast_in_dim_p, total.outputs, [spread], **params)]
    if dtype_of(spread) != dtype_of(exp.result):
        nodes.append(exp.cast(spread, like(spread, dtype_of(exp.result))))
    return nodes, nodes[-1].result
