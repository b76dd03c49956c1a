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

    `is_of_one_array` says that both derive from the same arguments of a plain function, so that
    neither is a weight, as in `x.T @ x`.
    """
    has_table = not all(origin & CONTENTS for origin in operands)
    # Only a known parameter shows that its product with a table is a layer, and no transform.
    may_be_layer = context.knows_parameters or not (has_table or is_of_one_array)
    if may_be_layer and any(map(context.is_weight, operands)):
        return Form.LAYER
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
    if origin & (Origin.SCORES | Origin.ATTENTION):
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


def is_table(array: Any) -> bool:
    """Whether `array` is sparse, repetitive or smooth, as a stencil or a transform is.

    Learned weights look like noise. So does, for this purpose, whatever cannot be read. A vector
    is taken for a window.
    """
    if array.ndim == 1 and array.size <= _LONGEST_WINDOW:
        return True
    is_at_hand = isinstance(array, np.ndarray) or (
        not isinstance(array, jax.core.Tracer | jax.Ref)
        and getattr(array, "is_fully_addressable", True)
        and array.size <= _LARGEST_FETCHED
    )
    if not (is_at_hand and array.size and jnp.issubdtype(array.dtype, jnp.number)):
        return False
    values = np.asarray(array)
    corner = values.reshape(-1, values.shape[-1])[:_SAMPLED_SIDE, :_SAMPLED_SIDE]
    corner = corner.real.astype(np.float32)
    if (corner == corner[0, 0]).all():  # Weights may start as one constant.
        return bool((values != values.flat[0]).any())
    return _is_sparse(corner) or _is_repetitive(corner) or _is_smooth(corner)


def _is_sparse(values: np.ndarray) -> bool:
    return bool(4 * np.count_nonzero(values) <= values.size)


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
        with np.errstate(invalid="ignore"):
            signs = np.sign(lines - np.median(lines, axis=1, keepdims=True))
        agreement = signs[:, 1:] * signs[:, :-1]
        if agreement.size >= _FEWEST_NEIGHBOURS and abs(agreement.mean()) > 0.5:
            return True
    return False
