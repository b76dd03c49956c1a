"""Differentiating a whole loss, under the optimizer's loss scale."""

from mpjax._training.gradients import grad, value_and_grad

__all__ = ["grad", "value_and_grad"]
