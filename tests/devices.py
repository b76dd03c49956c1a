import math

import jax
import pytest


def make_mesh(shape, *args, **kwargs):
    """The tests' CPU is four devices. An accelerator may be one."""
    if math.prod(shape) > jax.device_count():
        pytest.skip(f"it needs {math.prod(shape)} devices")
    return jax.make_mesh(shape, *args, **kwargs)
