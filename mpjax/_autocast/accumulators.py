"""Finding what a function does to the state that it is given: copy it, change it, or add to it.

A running sum or average that is rounded to 16 bits at each step stalls, once its increments are
less than half of its last place.
"""

import enum
from collections.abc import Collection

from mpjax._jaxpr import flow, kinds
from mpjax._jaxpr.graph import Graph, Node, is_float, is_narrow, shape_of


class Use(enum.Enum):
    """How a value derives from an argument."""

    COPY = enum.auto()  # It holds some of its elements.
    CHANGED = enum.auto()  # It holds them scaled or clipped.
    SUM = enum.auto()  # It holds them with something else added.
    READ = enum.auto()  # In any other way.


Uses = frozenset[tuple[int, Use]]

_OTHER = (-1, Use.READ)  # Stands for the arguments that are not followed, and for any weights.
_COPIES = kinds.COPIES | kinds.names("convert_element_type select_n")
_CHANGES = kinds.names("mul div neg max min clamp sqrt square integer_pow")
_SUMS = kinds.names("add add_any sub scatter-add scatter-sub")


def find_uses(graph: Graph, arguments: Collection[int]) -> tuple[Uses, ...]:
    """For each output, how it derives from those of the inputs that are at these positions."""
    seeds = [{(i, Use.COPY) if i in arguments else _OTHER} for i in range(len(graph.inputs))]
    return flow.forward(graph, list(map(frozenset, seeds)), frozenset(), _step).of(graph.outputs)


def find_accumulators(graph: Graph, parameters: Collection[int]) -> tuple[set[int], set[int]]:
    """The outputs that add to an argument of their shape: a wide one, and a 16-bit one.

    Wide state that passes through unchanged beside them counts too. A 16-bit argument counts only
    as a statistic, which nothing else reads, since a simulation may hold its fields in 16 bits.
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
        return i not in others and (i, Use.READ) not in uses[position] and not is_bias(position)

    def is_bias(position: int) -> bool:
        """The result of a layer that is applied to one example has the shape of its bias."""
        total = graph.producer(graph.outputs[position], "add")
        is_layer = total and any(graph.producer(x, *kinds.MATMULS) for x in total.inputs)
        return bool(is_layer) and len(shape_of(graph.outputs[position])) == 1

    sums = pairs(Use.SUM)
    wide = {p for p, i in sums if not is_narrow(state[i])}
    if wide:
        wide |= {p for p, i in pairs(Use.COPY) if not is_narrow(state[i])}
    return wide, {p for p, i in sums if is_narrow(state[i]) and is_statistic(p, i)} - wide


def _step(node: Node, uses: flow.Facts[Uses]) -> Uses:
    joined = uses.union(node.inputs)
    if node.name in _COPIES and any(map(is_float, node.outputs)):
        return joined
    if node.name not in _CHANGES | _SUMS:
        weights = {_OTHER} if node.name == "dot_general" else set()
        return frozenset((i, Use.READ) for i, _ in joined) | weights
    sources = [{i for i, _ in uses[atom]} for atom in node.inputs]

    def changed(i: int, use: Use) -> Use:
        # `x - x.mean()` adds nothing new to `x`.
        is_sum = node.name in _SUMS and any(own != {i} for own in sources)
        return use if use in (Use.READ, Use.SUM) else Use.SUM if is_sum else Use.CHANGED

    return frozenset((i, changed(i, use)) for i, use in joined)
