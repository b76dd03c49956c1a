"""What a cross-entropy reads from each row of logits, in one pass over them where that pays."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from mpjax._jaxpr.graph import Op


@dataclasses.dataclass(frozen=True)
class RowStatistics(Op):
    """Along the last axis: the maximum, the sum of exponentials less it, and each label's logit.

    Takes the logits, and perhaps the indices of a gather that picks one from each row.

    Attributes:
        fill: What is picked by a label that is out of bounds. With none, it is clipped.
    """

    fill: float | None = None
    name = "row_statistics"

    def __call__(self, *operands: Any) -> list[jax.Array]:
        logits, *indices = operands
        for x in indices:
            _pick(logits, x)  # Only `checkify` reads this: it has the labels before the clip.
        labels = [x.reshape(logits.shape[:-1]).clip(0, logits.shape[-1] - 1) for x in indices]
        peak, total, *picked = lax.platform_dependent(
            logits, *labels, cuda=_at_once, rocm=_at_once, default=_in_turn
        )
        if picked and self.fill is not None:
            is_within = labels[0] == indices[0].reshape(peak.shape)
            picked = [jnp.where(is_within, picked[0], self.fill)]
        return [peak, total, *(x.reshape(indices[0].shape[:-1]) for x in picked)]


@dataclasses.dataclass(frozen=True)
class ShiftedSum(Op):
    """The sum of exponentials less any shift, from the maximum, the sum less it, and the shift."""

    name = "shifted_sum"

    def __call__(self, *operands: Any) -> list[jax.Array]:
        peak, total, shift = operands
        return [total * jnp.exp(peak - lax.squeeze(shift, [-1]))]


def _pick(logits: jax.Array, labels: jax.Array) -> jax.Array:
    labels = labels.reshape(*logits.shape[:-1], 1)
    return jnp.take_along_axis(logits, labels, -1, "clip", wrap_negative_indices=False)[..., 0]


def _finite(peak: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(peak), peak, 0)


def _in_turn(logits: jax.Array, *labels: jax.Array) -> list[jax.Array]:
    peak = logits.max(-1)
    total = jnp.exp(logits - _finite(peak)[..., None]).sum(-1)
    return [peak, total, *(_pick(logits, y) for y in labels)]


@jax.custom_jvp
def _at_once(logits: jax.Array, *labels: jax.Array) -> list[jax.Array]:
    """A GPU waits on memory, so a running maximum beats a second pass."""

    def join(left: Any, right: Any) -> Any:
        peak = jnp.maximum(left[0], right[0])
        terms = [total * jnp.exp(own - _finite(peak)) for own, total, *_ in (left, right)]
        return [peak, terms[0] + terms[1], *map(jnp.add, left[2:], right[2:])]

    last = logits.ndim - 1
    classes = lax.broadcasted_iota(jnp.int32, logits.shape, last)
    picked = [jnp.where(classes == y[..., None], logits, 0) for y in labels]
    start = [jnp.array(x, logits.dtype) for x in (-jnp.inf, 0, *[0] * len(labels))]
    return lax.reduce([logits, jnp.ones_like(logits), *picked], start, join, [last])


# JAX cannot differentiate a reduction of which one operand is constant.
_at_once.defjvp(lambda primals, tangents: jax.jvp(_in_turn, primals, tangents))
