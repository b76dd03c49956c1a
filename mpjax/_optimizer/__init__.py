"""Loss scaling and lossless updates: the layer that knows optax."""

from mpjax._optimizer.gradients import grad, value_and_grad
from mpjax._optimizer.scale import LossScale
from mpjax._optimizer.stats import stats
from mpjax._optimizer.transform import loss_scaling, optimizer

__all__ = ["LossScale", "grad", "loss_scaling", "optimizer", "stats", "value_and_grad"]
