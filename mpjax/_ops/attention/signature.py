"""Which axis of the scores each axis of an operand or result runs along, for cutting them alike."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# For each axis of an array, that of the scores. None for the keys' positions, depth and size 1.
Axes = tuple[int | None, ...]
Compute = Callable[..., Sequence[jax.Array]]


class Signature(NamedTuple):
    """Results that lack an axis are gradients, and are summed over it."""

    operands: tuple[Axes, ...]
    results: tuple[Axes, ...]

    @classmethod
    def of(cls, arrays: Sequence[Any], moving: Sequence[int] | None) -> "Signature":
        """That of the forward pass, or with `moving`, of the backward pass."""
        rows = tuple(range(arrays[0].ndim - 1))
        queries, keys = (*rows, None), (*range(arrays[1].ndim - 2), None, None)
        extras = (
            tuple(None if size == 1 else axis for axis, size in zip(queries, x.shape, strict=True))
            for x in arrays[3:]
        )
        own = (queries, keys, keys, *extras)
        copies = len(jax.tree.leaves(arrays[0]))  # Codes are followed by their scales.
        leaves = tuple(axes for i, axes in enumerate(own) for _ in range(copies if i < 3 else 1))
        results = (*[queries] * copies, rows)
        if moving is None:
            return cls(leaves, results)
        return cls((*leaves, *results, queries), tuple(own[i] for i in moving))


def in_pieces(
    compute: Compute, signature: Signature, groups: Sequence[range], most: int, *operands: jax.Array
) -> Sequence[jax.Array]:
    """`compute(*operands)`, by calls in which no group of axes holds more than `most` entries."""
    shape = operands[0].shape
    sizes = {group: math.prod(shape[axis] for axis in group) for group in groups}
    group = max(groups, key=sizes.__getitem__)
    if sizes[group] <= most:
        return compute(*operands)
    axis = max(group, key=shape.__getitem__)
    step, pieces = -(-shape[axis] // -(-sizes[group] // most)), []
    for start in range(0, shape[axis], step):
        stop = min(start + step, shape[axis])
        parts = (
            lax.slice_in_dim(x, start, stop, axis=axis) if axis in axes else x
            for x, axes in zip(operands, signature.operands, strict=True)
        )
        pieces.append(in_pieces(compute, signature, groups, most, *parts))
    return [
        jnp.concatenate(parts, axis)
        if axis in axes
        else jnp.stack(parts).sum(0, np.float32).astype(parts[0].dtype)
        for parts, axes in zip(zip(*pieces, strict=True), signature.results, strict=True)
    ]
