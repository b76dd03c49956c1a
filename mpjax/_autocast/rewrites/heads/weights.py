"""Rounding a head's weight before its loop. A matmul would do that again in each round."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jax import lax

from mpjax._autocast.rewrites.heads.region import Region
from mpjax._jaxpr import kinds
from mpjax._jaxpr.graph import Graph, Node, Op, Var, dtype_of, like, shape_of
from mpjax._jaxpr.tracing import trace_in_place_of
from mpjax._ops.dot_axes import sides_of
from mpjax._ops.identities import with_gradient_of
from mpjax._ops.matmul import Matmul, encode_weight, scalable_layer


@dataclasses.dataclass(frozen=True)
class _EncodeWeight(Op):
    """Gives a weight's f16 codes, and their scale as a scalar."""

    side: Any
    name = "encode_weight"

    def __call__(self, *operands: Any) -> Sequence[Any]:
        codes, scale = encode_weight(lax.stop_gradient(operands[0]), self.side)
        return [with_gradient_of(codes, operands[0] / scale, is_opaque=True), scale.reshape(())]


def with_rounded_weights(graph: Graph, region: Region) -> Region:
    """`region` as it is in `graph`, with its weights rounded outside it."""
    replaced = {head.node: _with_casts(head.node) for head in region.heads}
    for node, followed in region.members.items():
        spec: Any = scalable_layer(node)
        is_plain = spec and not (spec.has_batch_axes or spec.amaxes)
        if is_plain and spec.weight in (0, 1) and followed[spec.weight] is None:
            replaced[node] = _on_codes(node, spec.weight)
    heads = [
        head._replace(node=next(n for n in replaced[head.node] if n.name in kinds.MATMULS))
        for head in region.heads
    ]
    nodes = tuple(new for node in graph.nodes for new in replaced.get(node, [node]))
    return Region(graph.replace(nodes=nodes), heads)


def _with_casts(node: Node) -> list[Node]:
    operands, casts = list(node.inputs), []
    for i, atom in enumerate(operands if node.name == "matmul" else ()):
        if dtype_of(atom).itemsize > (dtype := node.op.spec.operand_dtype).itemsize:
            operands[i] = cast = like(atom, dtype)
            casts.append(node.cast(atom, cast))
    return [*casts, node.replace(inputs=tuple(operands))]


def _on_codes(node: Node, weight: int) -> list[Node]:
    """An f16 matmul on its weight's codes, whose result is then multiplied by their scale."""
    spec, values = node.op.spec, node.inputs[weight]
    side = sides_of(spec.params, *(len(shape_of(atom)) for atom in node.inputs))[weight]
    encoding = node.beside(_EncodeWeight(side), [values], [])
    codes, scale = (Var(x.aval) for x in trace_in_place_of(encoding, encoding.op).outputs)
    matmul = node.replace(
        op=Matmul(dataclasses.replace(spec, weight_fits=True), adds_check=False),
        inputs=(codes, node.inputs[1]) if weight == 0 else (node.inputs[0], codes),
        outputs=(Var(node.result.aval),),
    )
    scaling = node.beside(lax.mul_p, [matmul.result, scale], node.outputs)
    params = trace_in_place_of(scaling, lax.mul).nodes[-1].params
    return [encoding.replace(outputs=(codes, scale)), matmul, scaling.replace(params=params)]
