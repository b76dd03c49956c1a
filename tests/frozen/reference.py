"""A NumPy reader of frozen matrices that follows docs/stored-formats.md and uses no mpjax."""

import statistics
from collections.abc import Mapping

import jax
import numpy as np


def nf4_levels():
    """As the QLoRA paper builds them: 7 quantiles below zero and 8 above."""
    quantile, edge = statistics.NormalDist().inv_cdf, 1 - (1 / 30 + 1 / 32) / 2
    above, below = (np.array([quantile(p) for p in np.linspace(edge, 0.5, n)[:-1]]) for n in (9, 8))
    return np.sort([*-below, 0, *above]) / above[0]


def is_frozen(node):
    return isinstance(node, Mapping) and any(str(name).endswith("_v1_codes") for name in node)


def decode(matrix):
    codes, scales = (np.asarray(jax.tree.leaves(matrix[name])[0]) for name in sorted(matrix))
    values = codes.astype(np.float64)
    if "nf4_v1_codes" in matrix:
        values = nf4_levels()[np.stack([codes & 15, codes >> 4], -1).reshape(*codes.shape[:-1], -1)]
        if scales.shape[-1] > codes.shape[-1]:
            values = values[..., : scales.shape[-1]]
    for axis, length in enumerate(values.shape):
        scales = np.repeat(scales, length // scales.shape[axis], axis)
    return (values * scales).astype(np.float32)


def decoded(tree):
    """The tree in f32."""

    def widen(node):
        return decode(node) if is_frozen(node) else np.asarray(node, np.float32)

    return jax.tree.map(widen, tree, is_leaf=is_frozen)


def size(tree):
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
