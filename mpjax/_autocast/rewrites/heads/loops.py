"""Turning a head's region into loops over chunks of its rows.

One loop does for a loss that is a weighted sum over tokens, as it knows each token's weight
beforehand. Where the gradient needs the whole loss first, a second loop computes the logits again.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Generator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from mpjax._autocast.rewrites.heads.leftovers import whole_operand
from mpjax._autocast.rewrites.heads.region import Followed, Region, follow, is_complete
from mpjax._jaxpr import kinds
from mpjax._jaxpr.axes import dot_numbers
from mpjax._jaxpr.graph import (
    Atom,
    Graph,
    Lifted,
    Node,
    Op,
    Var,
    dtype_of,
    like,
    shape_of,
    variables,
)
from mpjax._jaxpr.matching import depth_first
from mpjax._jaxpr.record import Finding
from mpjax._jaxpr.replay import bind
from mpjax._jaxpr.tracing import trace_in_place_of
from mpjax._ops.chunked.primitive import Chunked, Loop, Total
from mpjax._ops.chunked.rows import Rows
from mpjax._ops.dot_axes import sides_of
from mpjax._ops.identities import with_gradient_of
from mpjax._ops.matmul import (
    RESULT,
    Matmul,
    encode_weight,
    f16_layer,
    product_and_scale,
    scalable_layer,
)
from mpjax._ops.xla_workarounds import MANY_CLASSES

_TRUE = core.Literal(np.True_, jax.typeof(np.True_))
_Key = tuple[int, Rows | None]  # An atom's `id`, with the rows by which it is read.
Step = Callable[..., Sequence[jax.Array]]


def in_loops(region: Region, findings: tuple[Finding, ...], made: Collection[Var]) -> Graph:
    """The region's graph, with a loop in place of the members of each stage.

    `made` has the graph's inputs that the step computes.
    """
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
    loops = {stage: _loop(region, results) for stage, results in wanted.items()}
    refusal = next(filter(None, (whole_operand(region, x, made) for x in loops.values())), None)
    findings = tuple(finding._replace(refusal=refusal) for finding in findings)
    nodes = []
    for stage in range(max(stages.values()) + 1):
        nodes += before[stage]
        if stage in loops:
            nodes.append(loops[stage].noting(findings=findings))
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
    given = region.operands_of_heads()
    operands: dict[_Key, Atom] = {}
    steps: list[tuple[Step, list[_Key], list[_Key]]] = []

    def visit(atom: Atom, rows: Rows | None) -> Generator[Any, Any, Any]:
        if (key := (id(atom), rows)) in known:
            return key
        node = region.graph.producer(atom)
        if (
            node is None
            or atom in given
            or (followed := _how_to_compute(region, node, atom, rows)) is None
        ):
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
        steps.append((_on_one_row(node, followed), read, written))
        known.update(written)
        return key

    results = {var: region.rows[var] for var in wanted if var in region.rows}
    summed = [var for var in wanted if var not in results]
    outputs, totals = [depth_first(visit, *each) for each in results.items()], []
    for var in summed:
        node: Any = region.graph.producer(var)
        rows: Any = region.members[node][:-1]
        outputs += (depth_first(visit, *each) for each in zip(node.inputs, rows, strict=True))
        totals.append(Total(functools.partial(_add_up, node), tuple(rows), _in_f16(node)))
    loop = Loop(
        functools.partial(_run, list(operands), steps, outputs),
        region.base,
        sum(head.width for head in region.heads),
        region.heads[0].tokens,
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
    if not (rows and is_complete(rows)) or node.bodies:
        return None
    # Such as one-hot labels, a cotangent that is spread over the classes, or a sum of those.
    followed = follow(node, len(node.inputs) + node.outputs.index(atom), rows, region.views)
    numbers = dot_numbers(node)
    if followed is None or (numbers and numbers[0][0] and not all(followed)):  # It has a weight.
        return None
    if region.is_like_logits(atom, rows):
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


def _on_one_row(node: Node, followed: Followed) -> Step:
    """`node` as a function of one row of each operand. Each value keeps its rank.

    A pad takes last whether its operand has this row.
    """
    if isinstance(node.op, Op) and not isinstance(node.op, Lifted):
        return node.op
    result: Any = followed[-1]
    first: Any = followed[0]
    shape, params = result.of_one(shape_of(node.outputs[-1])), node.params

    def on_rows(name: str, value: Any) -> tuple[Any, ...]:
        axes = first.axes if first else ()
        return tuple(value if axis in axes else old for axis, old in enumerate(params[name]))

    changes = _unsharded(node)
    match node.name:
        case "reshard":
            return lambda x: [x]
        case "round_cotangent" if math.prod(shape) >= MANY_CLASSES:
            # Left free, a GPU sums the bias's gradient in the kernel that writes such a cotangent.
            return functools.partial(
                lax.platform_dependent, tpu=lambda x: bind(node, [x]), default=lambda x: [x]
            )
        case "sharding_constraint":
            return functools.partial(_constrained, params["sharding"], result.axes)
        case "pad":
            return functools.partial(_padded, on_rows("padding_config", (0, 0, 0)))
        case "broadcast_in_dim" | "iota":
            changes["shape"] = shape
        case "reshape":
            changes["new_sizes"] = shape
        case "gather" | "dynamic_slice":
            changes["slice_sizes"] = on_rows("slice_sizes", 1)
        case "slice":
            changes["start_indices"] = on_rows("start_indices", 0)
            changes["limit_indices"] = on_rows("limit_indices", 1)
    return lambda *operands: bind(node, operands, **changes)


def _add_up(node: Node, dtype: Any, *operands: jax.Array) -> jax.Array:
    """`node`, a sum over the rows of a chunk, with a result of `dtype`."""
    changes = _unsharded(node)
    if node.name == "reduce_sum":
        operands = (operands[0].astype(dtype),)
    elif node.name == "dot_general":
        changes["preferred_element_type"] = dtype
    else:
        changes["spec"] = dataclasses.replace(changes["spec"], out_dtype=dtype)
    return bind(node, operands, **changes)[0]


def _in_f16(node: Node) -> Callable[..., Any] | None:
    """`node` as a product of codes and a scale, if it is the gradient of an f16 layer's weight."""
    spec = f16_layer(node)
    if spec is None or spec.weight != RESULT or spec.has_batch_axes:
        return None
    return functools.partial(product_and_scale, _unsharded(node)["spec"])


def _unsharded(node: Node) -> dict[str, Any]:
    """The parameters that describe the shardings of whole values, without those."""
    names = ("sharding", "out_sharding")
    changes: dict[str, Any] = {name: None for name in names if name in node.params}
    if spec := kinds.matmul_spec(node):
        params = tuple((name, None if name in names else old) for name, old in spec.base_params)
        changes["spec"] = dataclasses.replace(spec, base_params=params)
    return changes


def _padded(config: Any, x: jax.Array, fill: jax.Array, has_row: jax.Array) -> list[jax.Array]:
    return [lax.pad(jnp.where(has_row, x, fill), fill, config)]


def _constrained(sharding: Any, rows: tuple[int, ...], x: jax.Array) -> list[jax.Array]:
    """A vocabulary stays sharded as its author asked. The rows follow the head's input."""
    if not isinstance(sharding, jax.NamedSharding):
        return [x]
    spec = [None if axis in rows else names for axis, names in enumerate(sharding.spec)]
    return [lax.with_sharding_constraint(x, sharding.update(spec=jax.P(*spec)))]


@dataclasses.dataclass(frozen=True)
class _EncodeWeight(Op):
    """Gives a weight's f16 codes, and their scale as a scalar."""

    side: Any
    name = "encode_weight"

    def __call__(self, *operands: Any) -> Sequence[Any]:
        codes, scale = encode_weight(lax.stop_gradient(operands[0]), self.side)
        return [with_gradient_of(codes, operands[0] / scale, is_opaque=True), scale.reshape(())]


def with_rounded_weights(graph: Graph, region: Region) -> Region:
    """`region` as it is in `graph`, with its weights rounded outside it and not in each round."""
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
