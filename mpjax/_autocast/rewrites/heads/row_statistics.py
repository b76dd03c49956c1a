"""Reading each row's maximum, sum of exponentials and label at one go.

A loss and its gradient each spell these out, which would take four passes over the logits.
"""

import collections
from typing import Any

from jax import lax

from mpjax._autocast.rewrites.heads.region import Region
from mpjax._jaxpr.graph import Graph, Node, Var, is_narrow, shape_of, size
from mpjax._ops.chunked import RowStatistics, ShiftedSum


def share_statistics(region: Region) -> Graph:
    graph, readers = region.graph, collections.defaultdict(list)
    for node in region.members:
        logits = _logits_read_by(graph, node)
        is_wide = logits and region.is_logits(logits) and not is_narrow(logits)
        if is_wide and len(shape_of(logits)) - 1 not in region.rows[logits].axes:
            readers[logits].append(node)
    replaced: dict[Node, list[Node]] = {}
    for logits, own in readers.items():
        if {"reduce_max", "reduce_sum"} <= {node.name for node in own}:
            replaced |= _sharing(graph, logits, own)
    nodes = tuple(new for node in graph.nodes for new in replaced.get(node, [node]))
    return graph.replace(nodes=nodes).pruned()


def _logits_read_by(graph: Graph, node: Node) -> Any:
    """The value of whose last axis `node` takes one of the statistics."""
    if node.name not in ("gather", "reduce_max", "reduce_sum"):
        return None
    rows = shape_of(node.inputs[0])[:-1]
    if node.name == "gather":
        _, dropped, indexed, batch, of_labels = node.params["dimension_numbers"]
        is_pick = dropped == indexed == (len(rows),) and batch == of_labels == (*range(len(rows)),)
        is_one = size(node.result) * shape_of(node.inputs[0])[-1] == size(node.inputs[0])
        return node.inputs[0] if is_pick and is_one else None
    if tuple(node.params["axes"]) != (len(rows),):
        return None
    if node.name == "reduce_max":
        return node.inputs[0]
    shifted = _shifted(graph, node)
    return shifted.inputs[0] if shifted and shape_of(shifted.inputs[1]) == (*rows, 1) else None


def _shifted(graph: Graph, total: Node) -> Any:
    exp = graph.producer(total.inputs[0], "exp")
    return exp and graph.producer(exp.inputs[0], "sub")


def _sharing(graph: Graph, logits: Var, readers: list[Node]) -> dict[Node, list[Node]]:
    """A label is shared if it is picked first, and so is there in time."""
    first, aval = readers[0], next(n.result.aval for n in readers if n.name == "reduce_max")
    peak, total = Var(aval), Var(aval)
    if first.name == "gather":
        is_clipped = first.params["mode"] is not lax.GatherScatterMode.FILL_OR_DROP
        op = RowStatistics(None if is_clipped else float(first.params["fill_value"]))
        shared = first.beside(op, first.inputs, [peak, total, first.result])
    else:
        shared = first.beside(RowStatistics(), [logits], [peak, total])
    replaced: dict[Node, list[Node]] = {first: [shared]}
    for node in readers:
        if node.name == "reduce_max":
            own = node.beside(lax.copy_p, [peak], node.outputs)
        elif node.name == "reduce_sum":
            shift = _shifted(graph, node).inputs[1]
            own = node.beside(ShiftedSum(), [peak, total, shift], node.outputs)
        else:
            continue
        replaced.setdefault(node, []).append(own)
    return replaced
