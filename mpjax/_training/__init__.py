"""Differentiating a whole loss, under the optimizer's loss scale."""

from mpjax._training.gradients import grad, gradient_dtype, value_and_grad
from mpjax._training.whole_step import has_heads_to_prepare, rewrite_step, with_prepared_heads

__all__ = [
    "grad",
    "gradient_dtype",
    "has_heads_to_prepare",
    "rewrite_step",
    "value_and_grad",
    "with_prepared_heads",
]
