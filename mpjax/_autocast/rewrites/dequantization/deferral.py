"""Replays a graph with its frozen matrices left as codes, up to the matmuls that read them.

They pass through slices, loops, branches and checkpoints as they are. So a scanned stack is
dequantized a layer at a time, and an embedding only in the rows that are looked up.
"""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from mpjax._autocast.context import Context
from mpjax._autocast.normalize import Finished
from mpjax._formats import Precision, matrix_codes
from mpjax._jaxpr import kinds
from mpjax._jaxpr.axes import same_axes
from mpjax._jaxpr.compat import scan_layout
from mpjax._jaxpr.graph import Graph, Node, Op, Var, dtype_of, is_float, shape_of, size
from mpjax._jaxpr.inlining import is_plain_call
from mpjax._jaxpr.record import BLANK
from mpjax._jaxpr.reentry import can_reenter, reenter
from mpjax._jaxpr.replay import apply, bind, replay
from mpjax._ops.dot_axes import operand_axes, spread_over_result
from mpjax._ops.frozen_linear import dequantize, frozen_linear, matrix_type
from mpjax._ops.matmul import matmul_p

# It stands for the matrix in a trace, and the pass removes it.
placeholder_p = core.Primitive("mpjax_frozen_matrix")
placeholder_p.def_abstract_eval(matrix_type)
placeholder = placeholder_p.bind  # Of codes and scales, in a function that `run_under` traces.

_CASTS = kinds.names("convert_element_type copy name stop_gradient")
_HINTS = kinds.names("sharding_constraint layout_constraint")
_PICKS = kinds.LOOKUPS | kinds.names("slice split unstack squeeze transpose")
_STEPS = kinds.MOVES | kinds.ANNOTATIONS | _CASTS | kinds.BROADCASTS


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Matrix:
    """A frozen matrix as codes and scales, with the casts and moves that are to follow."""

    codes: Any
    scales: Any
    steps: tuple[Node, ...] = dataclasses.field(default=(), metadata={"static": True})

    @property
    def shape(self) -> matrix_codes.Shape:
        return matrix_codes.matrix_shape(self.codes, self.scales)

    def wide(self) -> jax.Array:
        value = dequantize(self.codes, self.scales)
        for step in self.steps:
            (value,) = bind(step, [value])
        return value

    def then(self, node: Node, indices: Sequence[Any]) -> list["Matrix"] | None:
        """The results of `node` on this and `indices`, if it only picks, moves or casts values."""
        if node.name in _PICKS and (picked := self._picked(node, indices)):
            return picked
        is_step = node.name in _STEPS and len(node.outputs) == 1 and is_float(node.result)
        if is_step and not indices:
            return [dataclasses.replace(self, steps=(*self.steps, node))]
        return None

    def along(self, axes: Sequence[int]) -> "Matrix | None":
        """The same matrix with a scale for each place on `axes`, so that it can be cut there."""
        shape, is_packed = self.shape, self.codes.dtype != jnp.int8
        steps = tuple(step for step in self.steps if step.name not in _HINTS)
        if any(step.name not in _CASTS for step in steps) or (is_packed and len(shape) - 1 in axes):
            return None
        grid = tuple(shape[i] if i in axes else n for i, n in enumerate(self.scales.shape))
        scales = (
            self.scales if grid == self.scales.shape else matrix_codes.refine(self.scales, grid)
        )
        return Matrix(self.codes, scales, steps)

    def _picked(self, node: Node, indices: Sequence[Any]) -> list["Matrix"] | None:
        """Does to the codes and the scales what `node` does to the matrix."""
        if shape_of(node.inputs[0]) != tuple(self.shape):  # Its steps have moved its axes.
            return None
        places: Any = same_axes(node, 0)
        kept, shape, last = places[-1], self.shape, len(shape_of(node.result)) - 1
        axes = [axis for axis, length in enumerate(shape) if kept[axis] is None and length != 1]
        if node.name == "gather":  # Only whole rows, and NaN for an index out of range.
            axes += node.params["dimension_numbers"].operand_batching_dims
            if (fill := node.params["fill_value"]) is not None and fill == fill:
                return None
        if node.name in ("gather", "transpose") and (kept[-1] != last or len(shape) - 1 in axes):
            return None
        if last < 0 or size(node.result) == 0 or (matrix := self.along(axes)) is None:
            return None

        def pick(part: jax.Array) -> list[Any]:
            changes = {
                name: tuple(
                    n if axis in axes else part.shape[axis]
                    for axis, n in enumerate(node.params[name])
                )
                for name in {"slice_sizes", "limit_indices"} & node.params.keys()
            }
            if node.name == "gather" and part is matrix.codes:
                changes["fill_value"] = 0  # type: ignore[assignment]  # The scale makes it NaN.
            return bind(node, [part, *indices], **changes)

        return [
            Matrix(codes, scales, matrix.steps)
            for codes, scales in zip(pick(matrix.codes), pick(matrix.scales), strict=True)
        ]


def _multiply(node: Node, operands: list[Any], side: int) -> jax.Array:
    """A matmul with a `Matrix` on one `side`."""
    matrix, spec = operands[side], kinds.matmul_spec(node)
    steps = matrix.steps  # A derivative rule outlives the trace, and must not hold `matrix`.

    def ordered(x: Any, weight: Any) -> tuple[Any, Any]:
        return (x, weight) if side else (weight, x)

    def dequantizing(x: Any, codes: Any, scales: Any, *rest: Any) -> jax.Array:
        return apply(node, [*ordered(x, Matrix(codes, scales, steps).wide()), *rest])[0]

    def in_int8(x: Any, codes: Any, scales: Any) -> jax.Array:
        codes, scales = _moved(codes, steps), _moved(scales, steps)
        lhs, rhs = ordered(x, codes)
        exact = dataclasses.replace(spec, out_dtype=jnp.dtype(jnp.float32))
        axes = operand_axes(lhs.ndim, rhs.ndim, spec.params["dimension_numbers"])
        factors = spread_over_result(*ordered(jnp.ones((1,) * x.ndim), scales), *axes)
        result = matmul_p.bind(lhs, rhs, spec=exact) * factors[side].astype(jnp.float32)
        return result.astype(dtype_of(node.result))

    fn: Any = in_int8 if _takes_codes(spec, operands, side) else dequantizing
    return frozen_linear(
        fn, jnp.asarray(operands[1 - side]), matrix.codes, matrix.scales, *operands[2:]
    )


def _takes_codes(spec: Any, operands: list[Any], side: int) -> bool:
    """Whether it is an int8 matmul, in which each sum runs over codes that share one scale."""
    matrix = operands[side]
    if spec is None or spec.precision is not Precision.INT8 or matrix.codes.dtype != jnp.int8:
        return False
    if "dimension_numbers" not in spec.params:  # A ragged dot.
        return False
    if any(step.name not in _CASTS | _HINTS | {"transpose", "pvary"} for step in matrix.steps):
        return False
    if any(dtype_of(step.result).itemsize < 2 for step in matrix.steps):  # Its author's rounding.
        return False
    grid = jax.eval_shape(lambda scales: _moved(scales, matrix.steps), matrix.scales).shape
    shape = jax.eval_shape(lambda codes: _moved(codes, matrix.steps), matrix.codes).shape
    summed = spec.params["dimension_numbers"][0][side]
    return all(n == (1 if axis in summed else shape[axis]) for axis, n in enumerate(grid))


def _moved(part: jax.Array, steps: Sequence[Node]) -> jax.Array:
    for step in steps:
        if step.name in ("transpose", "pvary"):
            (part,) = bind(step, [part])
    return part


def defer_dequantization(graph: Graph, context: Context) -> Graph:
    """Closes the graph into one node, which no other pass can read. So it comes last."""
    first = next((node for node in graph.nodes if node.op is placeholder_p), None)
    if first is None:
        return graph
    inputs = tuple(Var(var.aval) for var in graph.inputs)
    outputs = tuple(Var(atom.aval) for atom in graph.outputs)
    node = first.beside(_Deferred(graph), inputs, outputs).replace(
        record=BLANK,
        bodies=(graph,),
        has_effects=any(each.has_effects for each in graph.nodes),
    )
    return Graph(inputs, (node,), outputs)


@dataclasses.dataclass(frozen=True)
class _Deferred(Op):
    graph: Graph
    name = "deferred"

    def __call__(self, *operands: Any) -> Sequence[Any]:
        return _run_wide(self.graph, *operands[1:])


def _run(graph: Graph, *args: Any) -> list[Any]:
    return replay(graph, args, _apply)


def _run_wide(graph: Graph, *args: Any) -> list[Any]:
    return _wide(_run(graph, *args))


def _wide(values: Sequence[Any]) -> list[Any]:
    return [value.wide() if isinstance(value, Matrix) else value for value in values]


def _apply(node: Node, operands: list[Any]) -> Sequence[Any]:
    if node.op is placeholder_p:
        return [Matrix(operands[0], lax.stop_gradient(operands[1]))]
    places = [i for i, operand in enumerate(operands) if isinstance(operand, Matrix)]
    if not places:
        return apply(node, operands)
    if isinstance(node.op, Finished):  # The matrix belongs to a model that was wrapped by itself.
        node = node.op.node
    if node.name == "with_gradient_of":
        return operands[:1]
    if places == [0] and (results := operands[0].then(node, operands[1:])):
        return results
    if node.name in kinds.MATMULS and len(places) == 1 and is_float(node.inputs[1 - places[0]]):
        return [_multiply(node, operands, places[0])]
    if is_plain_call(node) or node.name == "remat2":
        return reenter(node, operands, _run)
    if node.name == "scan":
        start, count = scan_layout(node.params, node.inputs)
        carry, layers = operands[start : start + count], operands[start + count :]
        operands = [*operands[:start], *_wide(carry), *map(_by_layer, layers)]
    elif node.name == "while":
        start = len(operands) - len(node.outputs)
        operands = [*operands[:start], *_wide(operands[start:])]
    elif not (node.name == "cond" and can_reenter(node)):
        return apply(node, _wide(operands))
    return reenter(node, operands, _run_wide)


def _by_layer(stack: Any) -> Any:
    if not isinstance(stack, Matrix):
        return stack
    if (layers := stack.along([0])) is not None:
        return layers
    warnings.warn(
        f"A frozen stack of shape {stack.shape} is reshaped before a scan, or scanned along its "
        "last axis, so all its layers are dequantized at once. Stack them on the first axis.",
        stacklevel=2,
    )
    return stack.wide()
