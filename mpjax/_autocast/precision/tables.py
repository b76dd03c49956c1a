"""Telling a fixed table from a learned weight, among the arrays that a function closes over."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_LARGEST_FETCHED = 2**24  # Elements that are worth copying from a device to look at.
_SAMPLED_SIDE = 256
_FEW_VALUES = 32
_FEWEST_NEIGHBOURS = 256  # Among fewer, noise can look smooth by chance.


def is_table(array: Any) -> bool:
    """Whether `array` is sparse, repetitive or smooth, as a stencil or a transform is.

    Learned weights look like noise. So does, for this purpose, whatever cannot be read.
    """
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
    return 4 * np.count_nonzero(values) <= values.size


def _is_repetitive(values: np.ndarray) -> bool:
    distinct = np.unique(np.abs(values))
    # Weights that were once rounded to 16 bits repeat too.
    is_rounded = not (distinct.view(np.uint32) & 0x1FFF).any() and len(distinct) > _FEW_VALUES
    return 2 * np.count_nonzero(distinct) <= np.count_nonzero(values) + 1 and not is_rounded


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
