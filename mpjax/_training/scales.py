"""A step pass that makes the scales of large f16 layers cost less. It changes no value.

It opens each such matmul, so that its search and its last multiplication can be placed apart.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mpjax._jaxpr import kinds
from mpjax._jaxpr.compat import scan_layout
from mpjax._jaxpr.graph import Atom, Graph, Node, Op, Var, map_bodies, renamed, size
from mpjax._jaxpr.inlining import extract, free_variables, is_plain_call
from mpjax._jaxpr.matching import constant
from mpjax._jaxpr.reentry import reenter
from mpjax._jaxpr.replay import replay
from mpjax._ops import thresholds
from mpjax._ops.matmul import RESULT, MatmulSpec, product_and_scale, scalable_layer

_SLOW = kinds.names("logistic tanh erf erfc exp exp2 expm1 log log1p sin cos pow")
_FUSED = (
    kinds.ELEMENTWISE
    | kinds.MOVES
    | kinds.names("broadcast_in_dim with_gradient_of bitcast_convert_type wait")
)
_LONGEST_ACTIVATION = 64  # In nodes.


@dataclasses.dataclass(frozen=True)
class _Opened(Op):
    """A layer's matmul, whose last two operands are searched in place of its first two.

    Attributes:
        gives_scale: Whether its results are the product of the codes, and that product's scale.
    """

    spec: MatmulSpec
    gives_scale: bool
    name = "opened_matmul"

    def __call__(self, *operands: Any) -> Sequence[Any]:
        product, scale = product_and_scale(self.spec, *operands[:-2], searched=operands[-2:])
        return [product, scale.reshape(())] if self.gives_scale else [product * scale]


@dataclasses.dataclass(frozen=True)
class _Scaled(Op):
    """Its first operand times its second, which has the first's leading axes."""

    name = "scaled"

    def __call__(self, *operands: Any) -> Sequence[Any]:
        x, scale = operands
        return [x * jnp.expand_dims(scale, range(scale.ndim, x.ndim))]


@dataclasses.dataclass(frozen=True)
class _Again(Op):
    """The result of `steps`, which the compiler cannot tell to be a value that it has already.

    A GPU's compiler would write an activation out in f32, where both the search and the rounding
    read it. Computing it for each takes less time, and no memory.
    """

    steps: Graph
    name = "again"

    def __call__(self, *operands: Any) -> Sequence[Any]:
        one = lax.optimization_barrier(np.float32(1))
        return replay(self.steps, [x * one if x.dtype == np.float32 else x for x in operands])


@dataclasses.dataclass(frozen=True)
class _Scan(Op):
    """A scan that stacks more results than its parameters say."""

    node: Node
    name = "longer_scan"

    def __call__(self, body: Any, *operands: Any) -> Sequence[Any]:  # type: ignore[override]
        return reenter(self.node, operands, lambda _, *args: body(*args))


def open_f16_layers(graph: Graph) -> Graph:
    """The same graph if it has no such layer. Else one that must not be differentiated."""
    if not any(_is_large_layer(node) for node, _ in graph.walk()):
        return graph
    nodes: list[Node] = []
    searched: dict[Atom, Atom] = {}
    for node in graph.nodes:
        if not _is_large_layer(node):
            is_open = node.name in ("scan", "while", "cond", "remat2", "shard_map", "jit")
            nodes += _with_scales_outside(map_bodies(node, open_f16_layers)) if is_open else [node]
            continue
        for atom in node.inputs[:2]:
            if atom not in searched:
                searched[atom] = _for_the_search(graph, atom, nodes)
        spec, aval = node.op.spec, node.result.aval
        inputs = (*node.inputs, *(searched[atom] for atom in node.inputs[:2]))
        if spec.weight == RESULT and not spec.has_batch_axes:
            parts = Var(aval), _leading(aval, 0)
            nodes.append(node.beside(_Opened(spec, gives_scale=True), inputs, parts))
            nodes.append(node.beside(_Scaled(), parts, node.outputs))
        else:
            nodes.append(node.beside(_Opened(spec, gives_scale=False), inputs, node.outputs))
    return graph.replace(nodes=tuple(nodes), origin=None)


def _is_large_layer(node: Node) -> bool:
    atoms = (*node.inputs[:2], *node.outputs)
    is_layer = scalable_layer(node) is not None and all(isinstance(x, Var) for x in atoms)
    return is_layer and max(map(size, atoms)) >= thresholds.OPENED_ELEMENTS


def _for_the_search(graph: Graph, operand: Any, nodes: list[Node]) -> Atom:
    """`operand`, or the same again if a slow activation makes it. That is added to `nodes`."""
    found: set[Node] = set()
    pending = [operand]
    while pending and len(found) <= _LONGEST_ACTIVATION:
        atom = pending.pop()
        node = graph.producer(atom)
        if node and node not in found and size(atom) == size(operand) and _is_fused(node):
            found.add(node)
            pending += node.inputs
    if pending or not any(kinds.holds(node, _SLOW) for node in found):
        return operand
    steps = sorted(found, key=graph.positions.__getitem__)
    inputs = free_variables(steps)
    again = _Again(extract([step.unnamed() for step in steps], inputs, [operand]))
    nodes.append(steps[-1].beside(again, inputs, [Var(operand.aval)]))
    return nodes[-1].result


def _is_fused(node: Node) -> bool:
    is_call = node.name == "remat2" and node.params["prevent_cse"] is False
    if is_call or node.name == "custom_jvp_call" or is_plain_call(node):
        return all(_is_fused(inner) or inner.name == "reduce_sum" for inner in node.bodies[0].nodes)
    return node.name in _FUSED


def _with_scales_outside(node: Node) -> list[Node]:
    """Scales a weight's gradient after the scan that stacks it, so a matmul writes it in place."""
    if node.name not in ("scan", "remat2") or not node.bodies:
        return [node]
    (body,) = node.bodies
    first = scan_layout(node.params, node.inputs)[1] if node.name == "scan" else 0
    results, scales, after = list(node.outputs), [], []
    unscaled: dict[Var, Atom] = {}
    for position in range(first, len(results)):
        if scaling := _last_scaling(body, body.outputs[position]):
            unscaled[scaling.result], scale = scaling.inputs
            scales.append(scale)
            aval, rank = results[position].aval, scale.aval.ndim + (node.name == "scan")  # type: ignore[attr-defined]
            parts = Var(aval), _leading(aval, rank)
            after.append(node.beside(_Scaled(), parts, [results[position]]))
            results[position] = parts[0]
            results.append(parts[1])
    if not after:
        return [node]
    inner = tuple(each.replace(inputs=renamed(each.inputs, unscaled)) for each in body.nodes)
    body = body.replace(nodes=inner, outputs=(*renamed(body.outputs, unscaled), *scales))
    op = _Scan(node) if node.name == "scan" else node.op
    return [node.replace(op=op, outputs=tuple(results), bodies=(body.pruned(),)), *after]


def _last_scaling(graph: Graph, atom: Any) -> Node | None:
    """The scaling that `atom` is the result of, but for moves, if nothing else reads that."""
    has_moved = False
    while (node := graph.producer(atom)) and len(graph.users[atom]) == len(node.outputs) == 1:
        if isinstance(node.op, _Scaled):
            return None if has_moved and node.inputs[1].aval.ndim else node  # type: ignore[attr-defined]
        is_check = node.name == "mul" and constant(graph, node.inputs[1]) == 1
        if not (is_check or node.name in kinds.MOVES):
            break
        atom, has_moved = node.inputs[0], has_moved or not is_check
    return None


def _leading(aval: Any, rank: int) -> Var:
    """A variable with only the first axes of this type."""
    return Var(aval.update(shape=aval.shape[:rank], sharding=aval.sharding.update(spec=jax.P())))
