"""Finding attention by what it computes: a matmul, a softmax over one of its axes, and a matmul
that sums over that axis, with only elementwise steps and moves between them."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from mpjax._autocast.context import Context, saved_dtype
from mpjax._autocast.misses import refused
from mpjax._autocast.precision.patterns import Softmax
from mpjax._autocast.rewrites.attention import layouts
from mpjax._autocast.rewrites.attention.layouts import MOVES, Layout, Rearrangement, flat
from mpjax._autocast.rewrites.attention.positions import Scope
from mpjax._autocast.rewrites.attention.steps import UNCHANGED, StepReader, find_sink
from mpjax._formats.devices import with_auto_axes
from mpjax._jaxpr import kinds
from mpjax._jaxpr.graph import Atom, Graph, Node, Op, Var, dtype_of, is_float, like, shape_of
from mpjax._jaxpr.inlining import in_place
from mpjax._jaxpr.matching import reached
from mpjax._jaxpr.record import Role
from mpjax._jaxpr.tracing import trace_in_place_of
from mpjax._ops import thresholds
from mpjax._ops.attention import attention
from mpjax._ops.attention.spec import AttentionSpec, Scale, Step
from mpjax._ops.matmul import Matmul, checkable
from mpjax._policy import PrecisionPolicy

_SINK_COLUMN = kinds.names("concatenate pad")
_STEPS = kinds.names("add sub mul div tanh select_n")
_MATMULS = ("matmul", "dot_general")
_LONGEST_PATH = 25


class _NotFused(Exception):
    """Says why an attention stays as it is."""


@dataclasses.dataclass(frozen=True)
class Attention(Op):
    """`attention`, on operands and with a result in the author's own layouts.

    Attributes:
        operands: What brings each operand into the layout of `attention`.
        batch: The sizes of the axes that the keys and values must have in full.
        tests: For each mask, whether it is true where it is zero. None for any other operand.
        result: What brings the result into its author's. With none, it is the array that is saved.
        sharding: That of the result.
    """

    spec: AttentionSpec
    operands: tuple[Rearrangement, ...]
    batch: tuple[Any, ...]
    tests: tuple[bool | None, ...]
    result: Rearrangement | None
    sharding: Any
    name = "attention"

    def __call__(self, *operands: Any) -> Sequence[Any]:
        return [with_auto_axes(self._run, self.sharding)(*map(jnp.asarray, operands))]

    def _run(self, *operands: jax.Array) -> jax.Array:
        arrays = [
            arrange(x if test is None else (x == 0) if test else x.astype(bool))
            for x, arrange, test in zip(operands, self.operands, self.tests, strict=True)
        ]
        arrays[1:3] = (jnp.broadcast_to(x, (*self.batch, *x.shape[-2:])) for x in arrays[1:3])
        if self.result is None:
            return attention(self.spec, *arrays, is_checked=False)
        return self.result(attention(self.spec, *arrays))

    def __str__(self) -> str:
        return f"attention[{self.spec!r}]"


def apart_from_layout(node: Node) -> list[Node] | None:
    """Returns a bf16 attention as one that gives the array which it saves, and the steps after it.

    A scan then stacks that array once, and not a second time for the layer that reads it.
    """
    op = node.op
    is_saved = isinstance(op, Attention) and op.spec.out_dtype == op.spec.dtype == jnp.bfloat16
    if not is_saved or op.sharding.mesh.explicit_axes:
        return None
    bare = node.replace(op=dataclasses.replace(op, result=None))
    bare = bare.replace(outputs=(Var(trace_in_place_of(bare, bare.op).outputs[0].aval),))
    after = trace_in_place_of(node.replace(inputs=bare.outputs), lambda x: op.result(checkable(x)))
    return [bare, *in_place(after, bare.outputs, node.beside(None, (), node.outputs))]


def fuse_attention(graph: Graph, context: Context) -> Graph:
    """Replaces each attention by one node. One that stays has the reason on its record."""
    return _fused(Scope(graph), context.rewritten_nodes(graph))


def _fused(scope: Scope, narrow: Mapping[Node, PrecisionPolicy]) -> Graph:
    graph, replaced = scope.graph, {}
    for node in graph.nodes:
        if node.bodies:
            bodies = tuple(_fused(scope.inside(node, body), narrow) for body in node.bodies)
            replaced[node] = [node.replace(bodies=bodies)]
        elif isinstance(node.op, Softmax) and (before := _path_from_matmul(graph, node)):
            try:
                if narrow[node].options.get("fuse") == "off":
                    raise _NotFused("the policy has fuse=off")
                path = [*before, *_path_to_matmul(graph, node)]
                if any(_is_narrow_attention(path[end]) for end in (0, -1)):
                    replaced[path[-1]] = list(_Match(scope, path).nodes(narrow[node]))
                elif not all(isinstance(path[end].op, Matmul) for end in (0, -1)):
                    raise _NotFused("its matmuls are wide")
            except _NotFused as reason:
                replaced[before[0]] = [refused(before[0], str(reason))]
    nodes = tuple(new for node in graph.nodes for new in replaced.get(node, [node]))
    return graph.replace(nodes=nodes).pruned()


def _is_narrow_attention(matmul: Node) -> bool:
    decision = matmul.record.decision
    return isinstance(matmul.op, Matmul) and bool(decision and decision.role is Role.ATTENTION)


def _path_from_matmul(graph: Graph, softmax: Node) -> list[Node] | None:
    """The nodes from a matmul to `softmax`, if there are only a few steps and moves between."""
    pending, seen = [(softmax.inputs[0], [softmax])], set()
    while pending:
        atom, path = pending.pop()
        node = graph.producer(atom, *_MATMULS, *MOVES, *UNCHANGED, *_STEPS, *_SINK_COLUMN)
        if node is None or node in seen or len(path) > _LONGEST_PATH:
            continue
        if node.name in _MATMULS:
            return [node, *path]
        seen.add(node)
        operands = [x for x in node.inputs if node.name in MOVES or shape_of(x) == shape_of(atom)]
        if node.name in _SINK_COLUMN:
            operands = [max(node.inputs, key=_known_size)]
        pending += ((x, [node, *path]) for x in reversed(operands) if is_float(x))
    return None


def _known_size(atom: Atom) -> int:
    return math.prod(size for size in shape_of(atom) if isinstance(size, int))


def _path_to_matmul(graph: Graph, node: Node) -> Iterator[Node]:
    while node.name not in _MATMULS:
        user, *others = graph.users[node.result]
        if user is None or others:
            raise _NotFused("its weights are read elsewhere too")
        if user.name not in (*_MATMULS, *MOVES, *UNCHANGED, *_STEPS, "slice"):
            raise _NotFused(f"its weights pass through `{user.name}`")
        yield (node := user)


class _Match:
    """One path from the matmul of the scores, through a softmax, to the matmul of the values."""

    def __init__(self, scope: Scope, path: list[Node]) -> None:
        self._scope, self._path = scope, path
        specs = [kinds.matmul_spec(node) for node in (path[0], path[-1])]
        if not all(spec and spec.base.name == "dot_general" for spec in specs):
            raise _NotFused("one of its matmuls is wide")
        if specs[0].precision is not specs[1].precision or specs[0].precision.is_scaled:
            raise _NotFused("its matmuls differ in precision, or are quantized")
        self._precision = specs[0].precision
        self._softmax = next(node for node in path if isinstance(node.op, Softmax))
        for node, following in itertools.pairwise(path[: path.index(self._softmax) + 1]):
            others = list(scope.graph.users[node.result])
            others.remove(following)
            if not self._only_shift(others):
                raise _NotFused("its scores are read elsewhere too")
        self._sink = find_sink(path, self._softmax)
        if self._sink is None and any(node.name in (*_SINK_COLUMN, "slice") for node in path):
            raise _NotFused("its scores are joined to others, or its weights are sliced")
        self._sizes: dict[int, Any] = {}
        self._layouts = self._follow()

    def _only_shift(self, users: list[Node | None]) -> bool:
        """Whether all that `users` lead to is the softmax's shift, as under `vmap`."""

        def after(node: Node) -> list[Node | None]:
            return [] if node is self._softmax else self._scope.graph.readers(node)

        steps = (node for node in reached(users, after) if node is not self._softmax)
        return None not in users and all(
            kinds.is_cheap(node) and node not in self._path and None not in after(node)
            for node in steps
        )

    def _follow(self) -> list[Layout]:
        """The layout of the result of each node but the last."""
        found = [self._with_new_labels(self._path[0], -1, {})[0]]
        for node, previous in zip(self._path[1:-1], self._path, strict=False):
            layout: Layout | None = found[-1]
            if node.name in MOVES:
                layout = layouts.moved(node, found[-1], self._sizes, -1)
            may_resize = node.name in (*MOVES, *_SINK_COLUMN, "slice")
            is_spread = not may_resize and shape_of(node.result) != shape_of(previous.result)
            if layout is None or is_spread:
                raise _NotFused("its scores are broadcast, or reshaped across their axes")
            found.append(layout)
        return found

    def nodes(self, policy: PrecisionPolicy) -> Iterator[Node]:
        first, last = self._path[0], self._path[-1]
        at_softmax = self._layouts[self._path.index(self._softmax)]
        columns = [label for axis in self._softmax.op.axes for label in at_softmax[axis]]
        (queries, of_queries), (keys, of_keys), depth = self._operands_of_scores(columns)
        (column,) = columns  # The label of the keys' positions.
        values, of_values, of_result, width = self._operand_of_result(column)
        labels = flat(self._layouts[0])
        shared = {*flat(of_keys), *flat(of_values)}
        batch = [label for label in labels if label in shared and label != column]
        own = [label for label in labels if label not in shared]
        lengths = {label: size for label in own if isinstance(size := self._sizes[label], int)}
        row = max(lengths, key=lengths.__getitem__, default=None)
        if not isinstance(self._sizes[column], int) or (row is None and own):
            raise _NotFused("its length is symbolic")
        if row is None or min(self._sizes[row], self._sizes[column]) < thresholds.ATTENTION_LENGTH:
            raise _NotFused(f"it has fewer than {thresholds.ATTENTION_LENGTH} queries or keys")

        reader = StepReader(self._scope, self._sizes, row, column)
        before, after = self._steps(reader)
        queries, scale = self._unscaled(queries, reader)
        sink = None if self._sink is None else reader.sink(self._sink, at_softmax)
        if sink is not None and column in flat(reader.extras[sink].layout):
            raise _NotFused("its sink is not one logit for each row")
        spec = AttentionSpec(self._precision, dtype_of(last.result), scale + before, after, sink)
        if spec.is_wide and saved_dtype(policy).itemsize < spec.dtype.itemsize:
            spec = dataclasses.replace(spec, saved_dtype=saved_dtype(policy))
        leading = tuple((label,) for label in batch)
        rows = (*leading, *((label,) for label in own if label != row), (row,))
        pairs = [
            (of_queries, (*rows, depth)),
            (of_keys, (*leading, (column,), depth)),
            (of_values, (*leading, (column,), width)),
            *((extra.layout, (*rows, (column,))) for extra in reader.extras),
        ]
        between = functools.partial(Rearrangement.between, sizes=self._sizes)
        op = Attention(
            spec,
            tuple(between(source, target) for source, target in pairs),
            tuple(self._sizes[label] for label in batch),
            (None, None, None, *(extra.is_true_at_zero for extra in reader.extras)),
            between((*rows, width), of_result),
            last.result.aval.sharding,  # type: ignore[attr-defined]
        )
        operands = []
        for atom in (queries, keys, values):
            if dtype_of(atom) != spec.operand_dtype:
                yield (cast := first.cast(atom, like(atom, spec.operand_dtype)))
                atom = cast.result
            operands.append(atom)
        yield last.beside(op, [*operands, *(extra.atom for extra in reader.extras)], last.outputs)

    def _unscaled(self, queries: Atom, reader: StepReader) -> tuple[Atom, tuple[Step, ...]]:
        """Moves a scale from the queries to the scores, where it is free, if no bit changes."""
        cast = self._scope.graph.producer(queries, "convert_element_type")
        scaled = cast.inputs[0] if cast else queries
        unscaled, factor = reader.factored(scaled)
        if unscaled is scaled or math.frexp(factor)[0] != 0.5 or unscaled.aval != scaled.aval:
            return queries, ()
        return unscaled, (Scale(factor),)

    def _operands_of_scores(self, columns: list[int]) -> tuple[Any, Any, tuple[int, ...]]:
        """The queries and the keys, each with its layout, and the labels that they sum over."""
        first, of_scores = self._path[0], self._layouts[0]
        left, depth = self._with_new_labels(first, 0, {-1: of_scores})
        right, _ = self._with_new_labels(first, 1, {-1: of_scores, 0: left})
        operands = list(zip(first.inputs, (left, right), strict=True))
        for queries, keys in (operands, operands[::-1]):
            if len(columns) == 1 and {*flat(keys[1])} - {*flat(queries[1])} == {*columns}:
                return queries, keys, depth
        raise _NotFused("its softmax is not over one axis of the keys")

    def _operand_of_result(self, column: int) -> tuple[Atom, Layout, Layout, tuple[int, ...]]:
        """The values, their layout, the result's layout, and the labels that only those have."""
        last, of_weights = self._path[-1], self._layouts[-1]
        side = last.inputs.index(self._path[-2].result)
        of_values, width = self._with_new_labels(last, 1 - side, {side: of_weights})
        of_result, _ = self._with_new_labels(last, -1, {side: of_weights, 1 - side: of_values})
        if {*flat(of_weights)} - {*flat(of_result)} != {column}:
            raise _NotFused("its second matmul does not sum over the softmax's axis")
        return last.inputs[1 - side], of_values, of_result, width

    def _with_new_labels(
        self, matmul: Node, position: int, known: Mapping[int, Layout]
    ) -> tuple[Layout, tuple[int, ...]]:
        """The layout of an operand or result, and the labels of its axes that `known` lack."""
        layout, start = layouts.of_value(matmul, position, known), len(self._sizes)
        shape = shape_of((*matmul.inputs, matmul.result)[position])
        labelled = layouts.with_new_labels(layout, shape, self._sizes)
        return labelled, tuple(range(start, len(self._sizes)))

    def _steps(self, reader: StepReader) -> tuple[tuple[Step, ...], tuple[Step, ...]]:
        """Those before the softmax, and those after it."""
        found: list[list[Step]] = [[]]
        for node, previous, layout in zip(
            self._path[1:-1], self._path, self._layouts, strict=False
        ):
            if isinstance(node.op, Softmax):
                found.append([])
            elif node.name in _STEPS:
                steps = reader.read(node, previous.result, layout, is_weights=len(found) > 1)
                if steps is None:
                    raise _NotFused(f"it has a `{node.name}` that is no scale, bias or mask")
                found[-1] += steps
            elif dtype_of(node.result) not in (self._precision.jax_dtype, jnp.float32):
                raise _NotFused(f"its scores or weights are {dtype_of(node.result)}")
        return tuple(found[0]), tuple(found[1])
