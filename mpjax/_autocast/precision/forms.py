"""Whether a matmul has the form of a layer or of attention, by what its operands hold."""

import enum
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mpjax._autocast.context import Context
from mpjax._autocast.precision.facts import CONTENTS, VECTORS, Origin

_LARGEST_FETCHED = 2**24  # Elements that are worth copying from a device to look at.
_SAMPLED_SIDE = 256
_FEW_VALUES = 32
_LONGEST_WINDOW = 4096  # A longer vector may be all of a model's weights.
_FEWEST_NEIGHBOURS = 256  # Among fewer, noise can look smooth by chance.


class Form(enum.Enum):
    """What a matmul multiplies."""

    LAYER = enum.auto()  # A weight, and anything else.
    SIMILARITY = enum.auto()  # Two sets of vectors, as queries and keys are.
    MIXING = enum.auto()  # Vectors, and the scores or exponentials that weigh them.
    OTHER = enum.auto()


def form_of(operands: Sequence[Origin], context: Context, is_of_one_array: bool) -> Form:
    """Returns the form of a matmul whose operands have these origins.

    `is_of_one_array` says that both derive from the same arrays, so that neither is the other's
    weight, as in `x.T @ x`.
    """
    has_table = not all(origin & CONTENTS for origin in operands)
    # Only a known parameter shows that its product with a table is a layer, and no transform.
    is_transform = has_table and not context.knows_parameters
    if any(Origin.STENCIL in origin and not origin & CONTENTS for origin in operands):
        return Form.OTHER
    if any(map(context.is_weight, operands)):
        if not (is_transform or is_of_one_array):
            return Form.LAYER
        if context.knows_parameters:
            return Form.OTHER
    if has_table:
        return Form.OTHER
    vectors = sum(map(holds_vectors, operands))
    if vectors:
        return Form.SIMILARITY if vectors == 2 else Form.MIXING
    # The state of a linear attention is a sum of scores, which exponentials decay.
    is_decay = {origin & (Origin.SCORES | Origin.EXPONENTIAL) for origin in operands}
    return Form.MIXING if is_decay == {Origin.SCORES, Origin.EXPONENTIAL} else Form.OTHER


def holds_vectors(origin: Origin) -> bool:
    """Whether it holds data or features, and not the weights that attention gives them."""
    if Origin.SCORES in origin:
        return False
    return bool(origin & (Origin.FEATURES if Origin.EXPONENTIAL in origin else VECTORS))


def contents_of_product(form: Form, operands: Sequence[Origin]) -> Origin:
    """Returns what the result holds. A table or a weighting only recombines the other operand."""
    if form is Form.LAYER:
        return Origin.FEATURES
    if form is Form.SIMILARITY:
        return Origin.SCORES
    vectors = [origin & VECTORS for origin in operands if holds_vectors(origin)]
    lhs, rhs = operands
    return vectors[0] if vectors else (lhs | rhs) & Origin.SCORES | lhs & rhs & Origin.EXPONENTIAL


def contents_of_constant(array: Any, *, may_be_weight: bool) -> Origin:
    """Returns what a closed-over array holds: a stencil, another table, or perhaps a weight.

    Tables are sparse, repetitive or smooth, and a vector is a window. Learned weights look like
    noise. So does, for this purpose, whatever cannot be read.
    """
    unknown = Origin.DATA if may_be_weight else Origin.CONSTANT
    if array.ndim == 1 and array.size <= _LONGEST_WINDOW:
        return Origin.CONSTANT
    is_at_hand = isinstance(array, np.ndarray) or (
        not isinstance(array, jax.core.Tracer | jax.Ref)
        and getattr(array, "is_fully_addressable", True)
        and array.size <= _LARGEST_FETCHED
    )
    is_of_interest = (may_be_weight or array.ndim == 2) and jnp.issubdtype(array.dtype, jnp.number)
    if not (is_at_hand and is_of_interest and array.size):
        return unknown
    values = np.asarray(array)
    with np.errstate(all="ignore"):
        rows = values.reshape(-1, values.shape[-1])[:_SAMPLED_SIDE].real.astype(np.float32)
        corner = rows[:, :_SAMPLED_SIDE]
        if (corner == corner[0, 0]).all():  # Weights may start as one constant.
            return Origin.CONSTANT if (values != values.flat[0]).any() else unknown
        if _is_stencil(rows):
            return Origin.STENCIL
        is_table = not may_be_weight or _is_repetitive(corner) or _is_smooth(corner)
    return Origin.CONSTANT if is_table else unknown


def _is_stencil(rows: np.ndarray) -> bool:
    """Whether its rows sum to zero, or have few entries. A pruned weight has more, anywhere."""
    corner = rows[:, :_SAMPLED_SIDE]
    i, j = np.nonzero(corner)
    is_sparse = 16 * len(i) <= corner.size or 4 * len(np.unique(j - i)) <= sum(corner.shape)
    return bool(is_sparse or np.median(abs(rows.sum(1)) - 1e-5 * abs(rows).sum(1)) < 0)


def _is_repetitive(values: np.ndarray) -> bool:
    distinct = np.unique(np.abs(values))
    # Weights that were once rounded to 16 bits repeat too.
    is_rounded = not (distinct.view(np.uint32) & 0x1FFF).any() and len(distinct) > _FEW_VALUES
    return bool(2 * np.count_nonzero(distinct) <= np.count_nonzero(values) + 1 and not is_rounded)


def _is_smooth(values: np.ndarray) -> bool:
    """Whether neighbours along an axis mostly lie on one side of the median, or mostly alternate.

    Each line has its own median, since the rows or columns of a weight may differ in offset.
    """
    for lines in (values, values.T):
        signs = np.sign(lines - np.median(lines, axis=1, keepdims=True))
        agreement = signs[:, 1:] * signs[:, :-1]
        if agreement.size >= _FEWEST_NEIGHBOURS and abs(agreement.mean()) > 0.5:
            return True
    return False
