"""Mixed precision for JAX, Flax and optax from one compute/storage string."""

from mpjax._autocast import *  # noqa: F403
from mpjax._formats import *  # noqa: F403
from mpjax._modules import *  # noqa: F403
from mpjax._optimizer import *  # noqa: F403
from mpjax._policy import *  # noqa: F403
from mpjax._tools import *  # noqa: F403
