"""Making scales wait for another array on a CPU, whose compiler may drop a barrier."""

from typing import Any

import jax
import jax.numpy as jnp


def has_a_first_element(aval: Any) -> bool:
    """One that every device can read by its index."""
    mesh = aval.sharding.mesh
    is_filled = isinstance(aval.size, int) and aval.size > 0
    return is_filled and not (mesh.explicit_axes or mesh.manual_axes)


def first_element(x: jax.Array) -> jax.Array:
    return x[(0,) * x.ndim]


def after_reading(scales: jax.Array, awaited: jax.Array) -> jax.Array:
    """The same scales, but the compiler cannot know that none is negative."""
    return jnp.where(jnp.isnan(first_element(awaited)), jnp.abs(scales), scales)
