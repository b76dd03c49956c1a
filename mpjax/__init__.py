"""Mixed precision for JAX, Flax and optax from one compute/storage string."""

from mpjax import _versions, config, fields  # noqa: F401  (It comes before Flax is imported.)
from mpjax._autocast import PerformanceWarning
from mpjax._formats import Format, Precision, get_format
from mpjax._modules import autocast, unwrap, wrap
from mpjax._optimizer import LossScale, loss_scaling, optimizer, stats
from mpjax._policy import Field, Fields, PrecisionPolicy, get_policy
from mpjax._tools import convert, fit_memory, inspect, master_weights, tune
from mpjax._training import grad, value_and_grad

__all__ = [
    "Field",
    "Fields",
    "Format",
    "LossScale",
    "PerformanceWarning",
    "Precision",
    "PrecisionPolicy",
    "autocast",
    "config",
    "convert",
    "fields",
    "fit_memory",
    "get_format",
    "get_policy",
    "grad",
    "inspect",
    "loss_scaling",
    "master_weights",
    "optimizer",
    "stats",
    "tune",
    "unwrap",
    "value_and_grad",
    "wrap",
]
