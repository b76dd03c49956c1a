"""Finding a sink: one more logit in each row, which takes weight from the keys and has no value."""

from collections.abc import Collection, Sequence

import jax
import numpy as np
from jax.extend import core

from mpjax._jaxpr.graph import Atom, Node, shape_of


def find(path: Sequence[Node], softmax: Node, unchanged: Collection[str]) -> Atom | None:
    """The sink of `softmax`, if it has one and nothing else on `path` changes the keys' number.

    It is a term of the denominator, or a column that is put beside the scores just before the
    softmax and cut off just after it.
    """
    steps = [node for node in path if node.name not in unchanged]
    resizing = [node for node in steps if node.name in ("concatenate", "pad", "slice")]
    if (sink := softmax.op.sink) is not None:
        if resizing:
            return None
        if isinstance(sink, int):
            return softmax.inputs[sink]
        return core.Literal(np.float32(sink), jax.core.ShapedArray((), np.float32))
    place = steps.index(softmax)
    join, cut = steps[place - 1], steps[place + 1]
    if resizing != [join, cut] or cut.name != "slice" or len(softmax.op.axes) != 1:
        return None
    scores, (axis,) = path[path.index(join) - 1].result, softmax.op.axes
    shape = shape_of(scores)
    if len(join.inputs) != 2 or shape_of(cut.result) != shape:
        return None
    if shape_of(join.result) != (*shape[:axis], shape[axis] + 1, *shape[axis + 1 :]):
        return None
    if join.name == "concatenate":
        start = join.inputs.index(scores)
    else:
        config = join.params["padding_config"]
        if sorted(n for widths in config for n in widths if n) != [1]:
            return None
        start = config[axis][0]
    is_undone = cut.params["start_indices"][axis] == start and set(
        cut.params["strides"] or [1]
    ) == {1}
    return next(atom for atom in join.inputs if atom is not scores) if is_undone else None
