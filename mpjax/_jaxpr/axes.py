"""Following an axis through a node, to its other operands and results.

`same_axes` is for an axis that stays whole, `regrouping` for one that a reshape merges or splits,
and `window` for one that is sliced or padded.
"""

import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any

from mpjax._jaxpr import kinds
from mpjax._jaxpr.graph import Node, shape_of

# A label for each axis of a value. None is for an axis along which the node mixes or moves values.
Labels = tuple[Hashable | None, ...]

_SAME_SHAPE = (kinds.ELEMENTWISE | kinds.ANNOTATIONS) - {"device_put", "layout_constraint"} | (
    kinds.names(
        "erf_inv lgamma digamma nextafter reduce_precision psum psum_invariant pmax pmin "
        "mpjax_materialize round_cotangent with_gradient_of"
    )
)
# The parameter that names the axes along which each works.
_ALONG = {
    **dict.fromkeys(kinds.names("cumsum cumprod cummax cummin cumlogsumexp split top_k"), "axis"),
    **dict.fromkeys(kinds.names("concatenate sort"), "dimension"),
    "iota": "dimension",
    "rev": "dimensions",
}


def dot_numbers(node: Node) -> Any:
    """The dimension numbers of a dot of two operands, JAX's or ours. Anything else has none."""
    name, params = kinds.as_jaxs_own(node)
    return params["dimension_numbers"] if name == "dot_general" and len(node.inputs) == 2 else None


def same_axes(node: Node, position: int) -> list[tuple[int | None, ...]] | None:
    """For each operand and then each result, where it has each axis of the one at `position`.

    A place is None if that value lacks the axis, if either has it at size 1, or if the node mixes
    or moves values along it. Returns None if the operation is not a known one.
    """
    shapes = [shape_of(atom) for atom in (*node.inputs, *node.outputs)]
    if (labels := _labels(node, shapes)) is None:
        return None
    places = [
        {label: axis for axis, label in enumerate(own) if label is not None and shape[axis] != 1}
        for own, shape in zip(labels, shapes, strict=True)
    ]
    wanted = [label if label in places[position] else None for label in labels[position]]
    return [tuple(map(own.get, wanted)) for own in places]


def regrouping(old: Sequence[Any], new: Sequence[Any]) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of axes that hold the same elements before and after a reshape.

    An axis of size 1 is in none. From (2, 3, 1, 4) to (6, 4), they are [0, 1], [0] and [3], [1].
    """
    left, right = ([axis for axis, size in enumerate(shape) if size != 1] for shape in (old, new))
    ends = [
        {math.prod(shape[: axis + 1]): end for end, axis in enumerate(axes, 1)}
        for shape, axes in ((old, left), (new, right))
    ]
    cuts = [(0, 0), *((end, ends[1][size]) for size, end in ends[0].items() if size in ends[1])]
    return [(left[a:c], right[b:d]) for (a, b), (c, d) in itertools.pairwise(cuts)]


def window(node: Node) -> list[Any]:
    """For a slice or a pad, where the smaller value starts on each axis of the larger one.

    It is None for an axis with a stride, or with negative or interior padding.
    """
    if node.name == "pad":
        config = node.params["padding_config"]
        return [low if min(low, high) >= 0 and not gap else None for low, high, gap in config]
    starts, strides = node.params["start_indices"], node.params["strides"]
    return [None if strides and strides[axis] != 1 else n for axis, n in enumerate(starts)]


def _labels(node: Node, shapes: Sequence[tuple[Any, ...]]) -> list[Labels] | None:
    """The labels of each operand and then of each result, as an einsum would have them."""
    params = node.params
    own = [tuple(range(len(shape))) for shape in shapes]
    if node.name in _SAME_SHAPE:
        is_local = any(isinstance(axis, int) for axis in params.get("axes", ()))
        return None if is_local or len(node.outputs) != 1 else list(own)
    if node.name in _ALONG:
        along = params.get(_ALONG[node.name], len(shapes[0]) - 1)
        along = along if isinstance(along, tuple) else (along,)
        return [tuple(None if axis in along else axis for axis in each) for each in own]
    if node.name in kinds.REDUCTIONS or node.name == "squeeze":
        gone = params["dimensions" if node.name == "squeeze" else "axes"]
        return [own[0], tuple(axis for axis in own[0] if axis not in gone)]
    if (numbers := dot_numbers(node)) is not None:
        return _of_dot(numbers, own)
    match node.name:
        case "wait" if len(node.inputs) == 1:
            return list(own)
        case "broadcast_in_dim" if len(node.inputs) == 1:
            return [tuple(params["broadcast_dimensions"]), own[1]]
        case "row_statistics" | "shifted_sum":
            rows = len(shapes[len(node.inputs)])
            return [tuple(axis if axis < rows else None for axis in each) for each in own]
        case "transpose":
            return [own[0], tuple(params["permutation"])]
        case "stack":
            return [*[tuple(a for a in own[-1] if a != params["axis"])] * len(node.inputs), own[-1]]
        case "unstack":
            return [own[0], *[tuple(a for a in own[0] if a != params["axis"])] * len(node.outputs)]
        case "reshape" if params["dimensions"] is None:
            runs = regrouping(shapes[0], shapes[-1])
            whole = {new[0]: old[0] for old, new in runs if len(old) == len(new) == 1}
            return [*own[:-1], tuple(map(whole.get, own[-1]))]
        case "slice" | "dynamic_slice":
            return [*own[:-1], tuple(a if shapes[0][a] == shapes[-1][a] else None for a in own[0])]
        case "gather":
            return _of_gather(params["dimension_numbers"], *shapes)
        case "scatter-add" | "scatter":
            numbers = params["dimension_numbers"]
            labels = _of_indexing(
                numbers.update_window_dims,
                numbers.inserted_window_dims,
                numbers.scatter_dims_to_operand_dims,
                dict(zip(*numbers[3:], strict=True)),
                *shapes[:3],
            )
            return [*labels, labels[0]]
    return None


def _of_dot(numbers: Any, own: list[tuple[int, ...]]) -> list[Labels]:
    labels: list[Labels] = []
    result: list[Hashable] = [("batch", i) for i in range(len(numbers[1][0]))]
    for side, (summed, batch) in enumerate(zip(*numbers, strict=True)):
        shared = {axis: ("summed", i) for i, axis in enumerate(summed)}
        shared |= {axis: ("batch", i) for i, axis in enumerate(batch)}
        labels.append(tuple(shared.get(axis, (side, axis)) for axis in own[side]))
        result += [(side, axis) for axis in own[side] if axis not in shared]
    return [*labels, tuple(result)]


def _of_gather(numbers: Any, *shapes: tuple[Any, ...]) -> list[Labels]:
    batch = dict(zip(*numbers[3:], strict=True))
    return _of_indexing(*numbers[:3], batch, *shapes)  # type: ignore[call-arg]


def _of_indexing(
    windows: tuple[int, ...],
    dropped: tuple[int, ...],
    indexed: tuple[int, ...],
    batch: dict[int, int],
    operand: tuple[Any, ...],
    indices: tuple[Any, ...],
    slices: tuple[Any, ...],
) -> list[Labels]:
    """The labels of an array, of indices into it, and of the slices that those stand for."""
    kept = [axis for axis in range(len(operand)) if axis not in (*dropped, *batch)]
    whole = {
        place: axis
        for place, axis in zip(windows, kept, strict=True)
        if axis not in indexed and slices[place] == operand[axis]
    }
    of_operand = {axis: ("whole", axis) for axis in whole.values()}
    of_operand |= {axis: ("index", other) for axis, other in batch.items()}
    of_indices = [("index", axis) for axis in range(len(indices) - 1)]
    remaining = iter(of_indices)
    return [
        tuple(of_operand.get(axis) for axis in range(len(operand))),
        (*of_indices, None),
        tuple(
            of_operand.get(whole.get(place, -1)) if place in windows else next(remaining)
            for place in range(len(slices))
        ),
    ]
