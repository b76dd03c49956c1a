"""Differentiating a whole loss, under the optimizer's loss scale."""

from mpjax._training.gradients import grad, gradient_dtype, value_and_grad
from mpjax._training.whole_step import rewrite_step, with_checkpointed_tails

__all__ = ["grad", "gradient_dtype", "rewrite_step", "value_and_grad", "with_checkpointed_tails"]
