"""How one weight is widened for the inner optimizer, and how its update is rounded."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from mpjax._optimizer import grid, noise
from mpjax._optimizer.state import ABSENT, Tree, is_absent
from mpjax._policy.leaves import is_float_array

ROUNDINGS = ("compensated", "stochastic", "nearest")


class Rounded(NamedTuple):
    """A 16-bit weight's step.

    Attributes:
        update: The wide difference that takes the stored weight to its chosen value.
        residual: What that value leaves out, or `ABSENT`.
    """

    update: jax.Array
    residual: Any


@functools.partial(jax.jit, static_argnames="dtype")
def exact_weight(weight: jax.Array, residual: Any, dtype: Any) -> jax.Array:
    """The weight in the wide `dtype`, with its residual if it has one."""
    return (weight if is_absent(residual) else grid.join(weight, residual)).astype(dtype)


@functools.partial(jax.jit, static_argnames="rounding")
def round_step(
    weight: jax.Array, residual: Any, target: jax.Array, key: jax.Array, rounding: str
) -> Rounded:
    """Chooses the 16-bit value that stands for the wide `target`."""
    position = grid.position_of(target, weight.dtype)
    if rounding == "compensated":
        position, residual = grid.split(position, residual.dtype, key)
    elif rounding == "stochastic":
        position, residual = grid.round_stochastically(position, key), ABSENT
    else:
        position, residual = grid.round_to_even(position), ABSENT
    chosen = grid.value_at(position, weight.dtype).astype(target.dtype)
    # A run that diverged unguarded must show it, as it would in f32, not hide at the range's end.
    chosen = grid.straight_through(jnp.where(jnp.isfinite(target), chosen, target), target)
    # An infinite weight, such as a forbidden transition's, stays so, even under weight decay.
    # With +0.0, a GPU's compiler would read the zeros from memory, where a scan's gradients start.
    update = jnp.where(jnp.isinf(weight), -0.0, chosen - weight.astype(target.dtype))
    return Rounded(update, residual)


@jax.jit
def saturates(weight: jax.Array, update: jax.Array) -> jax.Array:
    """Whether some f16 weight ends its step at the end of the range.

    It reads the new weight as `optax.apply_updates` stores it. A GPU's compiler would otherwise cut
    the update in two around this search, and pass wide values between the halves. A CPU's would
    copy the old weights.
    """
    new = jax.lax.stop_gradient((weight.astype(update.dtype) + update).astype(weight.dtype))
    return (jnp.abs(jax.lax.optimization_barrier(new)) == jnp.finfo(jnp.float16).max).any()


@functools.partial(jax.jit, static_argnums=(1, 2))
def split_weight(value: jax.Array, dtype: Any, residual_dtype: Any) -> tuple[jax.Array, jax.Array]:
    """A wide value as a 16-bit weight and its residual."""
    key = noise.step_key(0, jnp.uint32(0))
    whole, residual = grid.split(grid.position_of(value, dtype), residual_dtype, key)
    return jnp.where(jnp.isfinite(value), grid.value_at(whole, dtype), value).astype(
        dtype
    ), residual


def widen(tree: Tree, at_least: Any) -> Tree:
    """Casts each real floating leaf to the widest of its dtype, f32 and `at_least`."""

    def widen_leaf(leaf: Any) -> Any:
        if not (is_float_array(leaf) or isinstance(leaf, float)):
            return leaf
        dtypes = (jnp.result_type(leaf), jnp.dtype(jnp.float32), jnp.dtype(at_least))
        return jnp.asarray(leaf, max(dtypes, key=lambda dtype: dtype.itemsize))

    return jax.tree.map(widen_leaf, tree)
