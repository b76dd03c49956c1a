"""Finding what a function does to the state that it is given: copy it, change it, or add to it.

A running sum or average that is rounded to 16 bits at each step stalls, once its increments are
less than half of its last place.
"""

import enum
from collections.abc import Collection

from mpjax._autocast.matmul_rules import DEFAULTS
from mpjax._jaxpr import flow, kinds
from mpjax._jaxpr.graph import Graph, Lifted, Node, is_float, is_narrow, shape_of


class Use(enum.Enum):
    """How a value derives from an argument."""

    COPY = enum.auto()  # It holds some of its elements.
    CHANGED = enum.auto()  # It holds them scaled or clipped.
    SUM = enum.auto()  # It holds them with something else added.
    TRANSFORMED = enum.auto()  # They have passed through a layer.
    READ = enum.auto()  # In any other way.


Uses = frozenset[tuple[int, Use]]

_OTHER = (-1, Use.READ)  # Stands for the arguments that are not followed, and for any weights.
_CHANGES = kinds.names("mul div neg max min clamp abs rem sqrt square integer_pow pow")
_SUMS = kinds.names("add add_any sub scatter-add scatter-sub")


def find_uses(graph: Graph, arguments: Collection[int]) -> tuple[Uses, ...]:
    """For each output, how it derives from those of the inputs that are at these positions."""
    return _follow(graph, arguments).of(graph.outputs)


def find_caches(graph: Graph, arguments: Collection[int]) -> dict[int, list[int]]:
    """Those inputs that are only written into and multiplied, each with its output, if it has one.

    A second output that holds one is a result, of which the caller may read every digit.
    """
    uses, caches = _follow(graph, arguments), {}
    readers = (node for node, _ in graph.walk() if not (_is_copy(node) or node.bodies))
    read_wide = uses.union(x for node in readers if not _rounds(node) for x in node.inputs)
    for i in (i for i in arguments if (i, Use.COPY) not in read_wide):
        held = [p for p, atom in enumerate(graph.outputs) if (i, Use.COPY) in uses[atom]]
        alike = (atom for atom in graph.outputs if shape_of(atom) == shape_of(graph.inputs[i]))
        is_recurrent = not held and _is_read(i, uses.union(alike))
        if len(held) <= 1 and not is_recurrent:
            caches[i] = held
    return caches


def find_accumulators(
    graph: Graph, parameters: Collection[int], provisional: Collection[int]
) -> tuple[set[int], set[int]]:
    """The outputs that add to an argument of their shape: a wide one, and a 16-bit one.

    Wide state that passes through unchanged beside them counts too. A 16-bit argument counts only
    as a statistic, which nothing else reads, since a simulation may hold its fields in 16 bits.
    Nobody chose 16 bits for a `provisional` one, so it counts as wide.
    """
    shapes = {shape_of(atom) for atom in graph.outputs if is_float(atom)} - {()}
    floats = {i: v for i, v in enumerate(graph.inputs) if is_float(v) and i not in parameters}
    state = {i: var for i, var in floats.items() if shape_of(var) in shapes}
    uses = find_uses(graph, state) if state else ()

    def pairs(use: Use) -> list[tuple[int, int]]:
        found = ((p, i) for p, own in enumerate(uses) for i, how in own if how is use)
        return [(p, i) for p, i in found if shape_of(graph.outputs[p]) == shape_of(state[i])]

    def is_statistic(position: int, i: int) -> bool:
        others = {j for p, own in enumerate(uses) if p != position for j, _ in own}
        return i not in others and not _is_read(i, uses[position]) and not is_bias(position)

    def is_bias(position: int) -> bool:
        """The result of a layer that is applied to one example has the shape of its bias."""
        total = graph.producer(graph.outputs[position], "add")
        is_layer = total and any(graph.producer(x, *kinds.MATMULS) for x in total.inputs)
        return bool(is_layer) and len(shape_of(graph.outputs[position])) == 1

    sums = pairs(Use.SUM)
    if sum(map(is_float, graph.outputs)) > 1:  # Beside a result: a running product or maximum.
        sums += [(p, i) for p, i in pairs(Use.CHANGED) if any(j != i for j, _ in uses[p])]
    else:  # A lone `x + layer(x)` is a residual block's result.
        sums = [(p, i) for p, i in sums if (i, Use.TRANSFORMED) not in uses[p]]
    wide = {p for p, i in sums if not is_narrow(state[i]) or i in provisional}
    if wide:
        wide |= {p for p, i in pairs(Use.COPY) if not is_narrow(state[i])}
    return wide, {p for p, i in sums if is_narrow(state[i]) and is_statistic(p, i)} - wide


def _is_read(argument: int, uses: Uses) -> bool:
    return (argument, Use.READ) in uses or (argument, Use.TRANSFORMED) in uses


def _is_copy(node: Node) -> bool:
    is_copy = kinds.is_copy(node) or node.name in ("convert_element_type", "select_n")
    return is_copy and any(map(is_float, node.outputs))


def _rounds(node: Node) -> bool:
    """Whether it takes its operands in 16 bits under a narrow policy."""
    if node.name in kinds.MATMULS:
        return node.params.get("precision") in DEFAULTS or all(map(is_narrow, node.inputs[:2]))
    return isinstance(node.op, Lifted) or kinds.is_kernel(node)


def _follow(graph: Graph, arguments: Collection[int]) -> flow.Facts[Uses]:
    seeds = [{(i, Use.COPY) if i in arguments else _OTHER} for i in range(len(graph.inputs))]
    return flow.forward(graph, list(map(frozenset, seeds)), frozenset(), _step)


def _step(node: Node, uses: flow.Facts[Uses]) -> Uses:
    joined = uses.union(node.inputs[1:] if node.name == "select_n" else node.inputs)
    if _is_copy(node):
        return joined
    sources = [{i for i, _ in uses[atom]} for atom in node.inputs]
    is_total = node.name == "reduce_sum" and len(sources[0]) > 1  # As of `stack([old, new])`.
    if node.name not in _CHANGES | _SUMS and not is_total:
        passed = {i for i, use in joined if use is Use.TRANSFORMED}
        if node.name in kinds.MATMULS:
            passed |= sources[0] - sources[1]
        if not any(map(is_float, node.outputs)):
            passed = set()
        weights = {_OTHER} if node.name == "dot_general" else set()
        read = ((i, Use.TRANSFORMED if i in passed else Use.READ) for i, _ in joined)
        return frozenset(read) | weights

    def changed(i: int, use: Use) -> Use:
        # `x - x.mean()` adds nothing new to `x`.
        is_sum = is_total or (node.name in _SUMS and any(own != {i} for own in sources))
        return (Use.SUM if is_sum else Use.CHANGED) if use in (Use.COPY, Use.CHANGED) else use

    return frozenset((i, changed(i, use)) for i, use in joined)
