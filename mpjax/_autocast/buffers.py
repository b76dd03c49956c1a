"""Finding the results that only write into a 16-bit array, as a KV cache does."""

from collections.abc import Collection

from mpjax._autocast.uses import Use, find_uses
from mpjax._jaxpr import flow, kinds
from mpjax._jaxpr.graph import Graph, Node, is_float, is_narrow

_Tags = frozenset[int | str]  # The positions of the arguments that a value is a copy of, and:
_NEW, _WRITTEN, _COMPUTED, _MULTIPLIED = "new", "written", "computed", "multiplied"

_WRITES = kinds.names("dynamic_update_slice scatter")
_JOINS = kinds.names("concatenate stack select_n")
_READS = (
    kinds.MOVES
    | kinds.ANNOTATIONS
    | kinds.names("convert_element_type broadcast_in_dim dynamic_slice gather")
)


def find_buffers(graph: Graph, arguments: Collection[int]) -> dict[int, frozenset[int]]:
    """For each such output, the positions of those of `arguments` that it is a copy of.

    One that the function fills with a constant is a copy of none. A buffer that is not written
    counts only beside one that is, or where making buffers is all that the function does.
    """
    seeds = [frozenset({i if i in arguments else _COMPUTED}) for i in range(len(graph.inputs))]
    tags: tuple[_Tags, ...] = flow.forward(graph, seeds, frozenset(), _step).of(graph.outputs)  # type: ignore[arg-type]
    buffers = {position: own for position, own in enumerate(tags) if _is_buffer(own)}
    if buffers and arguments:  # `total.at[i].set(total[i] + x)` does more than write.
        uses = find_uses(graph, arguments).of(graph.outputs)
        buffers = {
            p: t for p, t in buffers.items() if all((i, Use.COMPUTED) not in uses[p] for i in t)
        }
    floats = [own for own, atom in zip(tags, graph.outputs, strict=True) if is_float(atom)]
    if not any(_WRITTEN in own for own in buffers.values()) and any(t - {_NEW} for t in floats):
        return {}
    return {p: frozenset(t for t in own if isinstance(t, int)) for p, own in buffers.items()}


def _is_buffer(tags: _Tags) -> bool:
    return _COMPUTED not in tags and any(isinstance(tag, int) or tag == _NEW for tag in tags)


def _step(node: Node, tags: flow.Facts[_Tags]) -> _Tags:
    if node.name == "broadcast_in_dim" and is_narrow(node.result) and not tags[node.inputs[0]]:
        return frozenset({_NEW})
    if node.name in _READS:
        return tags[node.inputs[0]]
    if node.name in _WRITES and _is_buffer(tags[node.inputs[0]]):
        return tags[node.inputs[0]] | {_WRITTEN}
    if node.name in _JOINS:
        parts = tags.of(node.inputs[1:] if node.name == "select_n" else node.inputs)
        buffers = [part for part in parts if _is_buffer(part)]
        if all(part == {_NEW} for part in buffers) and any(_COMPUTED in part for part in parts):
            buffers = []  # Such as the zeros of a mask.
        # Any other mixture, such as a leaky ReLU, is arithmetic.
        if buffers and all(_is_buffer(part) or _MULTIPLIED in part or not part for part in parts):
            is_written = any(_MULTIPLIED in part for part in parts)
            return frozenset({_WRITTEN} if is_written else ()).union(*buffers)
    joined = tags.union(node.inputs)
    is_multiplied = _MULTIPLIED in joined or node.name in kinds.MATMULS
    return frozenset({_COMPUTED, _MULTIPLIED} if is_multiplied else {_COMPUTED} if joined else ())
