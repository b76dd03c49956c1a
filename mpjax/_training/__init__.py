"""Differentiating a whole loss, under the optimizer's loss scale."""

from mpjax._training.gradients import grad, gradient_dtype, value_and_grad
from mpjax._training.passes import rewrite_step

__all__ = ["grad", "gradient_dtype", "rewrite_step", "value_and_grad"]
