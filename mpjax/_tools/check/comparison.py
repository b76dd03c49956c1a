"""Comparing a computation under a policy with the same in f32."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np


class Outcome(NamedTuple):
    """Relative errors in norm, each of which must lie between `least` and `most`.

    Attributes:
        back_end: What ran it, in words.
        gradients: The worst gradient's error, if any were taken.
        least: A smaller error means that the device has dropped a rounding.
    """

    back_end: str
    values: float
    gradients: float | None
    most: float
    least: float = 0.0

    @property
    def fault(self) -> str | None:
        errors = [each for each in (self.values, self.gradients) if each is not None]
        if not all(each <= self.most for each in errors):
            return "WRONG"
        return "NOT ROUNDED" if min(errors) < self.least else None


def error(actual: Any, expected: Any) -> float:
    """The worst among the leaves. It is NaN if any is."""

    def of_leaf(x: Any, y: Any) -> Any:
        x, y = np.asarray(x, np.float64), np.asarray(y, np.float64)
        return np.linalg.norm((x - y).ravel()) / np.linalg.norm(y.ravel())

    return float(np.max(jax.tree.leaves(jax.tree.map(of_leaf, actual, expected))))


def normal(*shapes: Sequence[int]) -> list[np.ndarray]:
    generator = np.random.default_rng(len(shapes))
    return [generator.standard_normal(shape, np.float32) for shape in shapes]


def both_passes(fn: Callable[..., Any], arrays: Sequence[Any], cotangent: Any) -> tuple[Any, Any]:
    """The result, and the gradients of its sum weighted by `cotangent`."""

    @jax.jit
    def run(cotangent: Any, *arrays: Any) -> tuple[Any, Any]:
        result, pull_back = jax.vjp(fn, *arrays)
        return result, pull_back(cotangent)

    return run(cotangent, *arrays)


def errors(
    ours: Callable[..., Any], reference: Callable[..., Any], arrays: Sequence[Any]
) -> tuple[float, float]:
    """Those of the result and of the gradients."""
    (cotangent,) = normal(jax.eval_shape(reference, *arrays).shape)
    with jax.default_matmul_precision("highest"):
        result, gradients = both_passes(reference, arrays, cotangent)
    our_result, our_gradients = both_passes(ours, arrays, cotangent)
    return error(our_result, result), error(our_gradients, gradients)
