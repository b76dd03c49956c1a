"""Loss scaling and lossless updates: the layer that knows optax."""

from mpjax._optimizer.scale import LossScale
from mpjax._optimizer.stats import stats
from mpjax._optimizer.transform import loss_scaling, optimizer

__all__ = ["LossScale", "loss_scaling", "optimizer", "stats"]
