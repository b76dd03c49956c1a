"""Turning a head's region into loops over chunks of its rows.

One loop does for a loss that is a weighted sum over tokens, as it knows each token's weight
beforehand. Where the gradient needs the whole loss first, a second loop computes the logits again.
"""

import collections
import functools
from collections.abc import Generator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from mpjax._autocast.rewrites.heads.following import Followed, follow, is_complete
from mpjax._autocast.rewrites.heads.one_row import Step, add_up, in_f16, on_one_row
from mpjax._autocast.rewrites.heads.region import Region
from mpjax._jaxpr.axes import dot_numbers
from mpjax._jaxpr.graph import Atom, Graph, Node, Var, variables
from mpjax._jaxpr.matching import depth_first
from mpjax._jaxpr.record import Finding
from mpjax._ops.chunked import Chunked, Loop, Rows, Total

_TRUE = core.Literal(np.True_, jax.typeof(np.True_))
_Key = tuple[int, Rows | None]  # An atom's `id`, with the rows by which it is read.


def in_loops(region: Region, findings: tuple[Finding, ...]) -> Graph:
    """The region's graph, with a loop in place of the members of each stage."""
    graph, members, stages = region.graph, region.members, _stages(region)
    before: dict[int, list[Node]] = collections.defaultdict(list)
    wanted: dict[int, list[Var]] = collections.defaultdict(list)
    for node in graph.nodes:
        if node not in members:
            before[stages[node]].append(node)
            continue
        for var in node.outputs:
            if var not in region.rows or any(user not in members for user in graph.users[var]):
                wanted[stages[node]].append(var)
    nodes = []
    for stage in range(max(stages.values()) + 1):
        nodes += before[stage]
        if wanted[stage]:
            nodes.append(_loop(region, wanted[stage]).noting(findings=findings))
    return graph.replace(nodes=tuple(nodes)).pruned()


def _stages(region: Region) -> dict[Any, int]:
    """How many loops must have ended before each node can run."""
    stages: dict[Node, int] = {}
    of_last_effect = 0
    for node in region.graph.nodes:
        stage = of_last_effect if node.has_effects else 0
        for var in variables(node.inputs):
            if maker := region.graph.producer(var):
                is_passed_on = node in region.members and var in region.rows
                stage = max(stage, stages[maker] + (maker in region.members and not is_passed_on))
        stages[node] = stage
        of_last_effect = stage if node.has_effects else of_last_effect
    return stages


def _loop(region: Region, wanted: Sequence[Var]) -> Node:
    """Works back from a loop's results. It computes what it can, and reads the rest."""
    known: set[_Key] = set()
    operands: dict[_Key, Atom] = {}
    steps: list[tuple[Step, list[_Key], list[_Key]]] = []

    def visit(atom: Atom, rows: Rows | None) -> Generator[Any, Any, _Key]:
        if (key := (id(atom), rows)) in known:
            return key
        node = region.graph.producer(atom)
        if node is None or (followed := _how_to_compute(region, node, atom, rows)) is None:
            operands[key] = atom
            known.add(key)
            return key
        read = []
        for operand in zip(node.inputs, followed, strict=False):
            read.append((yield operand))
        if node.name == "pad":
            view: Any = followed[0] and followed[0].view
            read.append((yield _TRUE, Rows(view, (None,) * len(view.shape))))
        written = list(zip(map(id, node.outputs), followed[len(node.inputs) :], strict=True))
        steps.append((on_one_row(node, followed), read, written))
        known.update(written)
        return key

    results = {var: region.rows[var] for var in wanted if var in region.rows}
    summed = [var for var in wanted if var not in results]
    outputs, totals = [depth_first(visit, *each) for each in results.items()], []
    for var in summed:
        node: Any = region.graph.producer(var)
        rows: Any = region.members[node][:-1]
        outputs += (depth_first(visit, *each) for each in zip(node.inputs, rows, strict=True))
        totals.append(Total(functools.partial(add_up, node), tuple(rows), in_f16(node)))
    loop = Loop(
        functools.partial(_run, list(operands), steps, outputs),
        region.base,
        sum(head.width for head in region.heads),
        tuple(rows for _, rows in operands),
        tuple(results.values()),
        tuple(totals),
        tuple(var.aval for var in (*results, *summed)),
    )
    return region.heads[0].node.beside(Chunked(loop), operands.values(), [*results, *summed])


def _how_to_compute(
    region: Region, node: Node, atom: Any, rows: Rows | None, depth: int = 6
) -> Followed | None:
    """The rows of the values of `node`, if the loop is to compute `atom` for itself."""
    if node in region.members:
        return region.members[node] if region.rows.get(atom, ()) == rows else None
    if not (rows and is_complete(rows)) or dot_numbers(node) or node.bodies:
        return None
    # Such as one-hot labels, a cotangent that is spread over the classes, or a sum of those.
    followed = follow(node, len(node.inputs) + node.outputs.index(atom), rows, region.views)
    if followed is None or region.is_large(atom, rows):
        return followed
    for operand, own in zip(node.inputs if depth else (), followed, strict=False):
        maker = region.graph.producer(operand)
        is_outside = maker is not None and maker not in region.members
        if maker and is_outside and _how_to_compute(region, maker, operand, own, depth - 1):
            return followed
    return None


def _run(inputs: list[_Key], steps: list[Any], outputs: list[_Key], *operands: Any) -> list[Any]:
    values = dict(zip(inputs, operands, strict=True))
    for step, read, written in steps:
        values.update(zip(written, step(*(values[key] for key in read)), strict=True))
    return [values[key] for key in outputs]
