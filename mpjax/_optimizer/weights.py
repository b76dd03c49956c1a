"""How one weight is widened for the inner optimizer, and how its update is rounded."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from mpjax._ops.xla_workarounds import computed_once
from mpjax._optimizer import grid, noise
from mpjax._optimizer.state import ABSENT, Tree, is_absent
from mpjax._policy.leaves import is_float_array


@functools.partial(jax.jit, static_argnames="dtype")
def exact_weight(weight: jax.Array, compensation: Any, dtype: Any) -> jax.Array:
    """The weight in the wide `dtype`, with its compensation if it has one."""
    return (weight if is_absent(compensation) else grid.join(weight, compensation)).astype(dtype)


@functools.partial(jax.jit, static_argnames="dtype")
def guessed_compensation(weight: jax.Array, key: jax.Array, dtype: Any) -> jax.Array:
    """A compensation to start from, drawn as what rounding from f32 dropped was spread: evenly.

    From zero, no weight would move until its steps added up to half a last place, and the model
    would lag behind f32. From this, the right share of them moves at each step. Nothing was dropped
    from a zero, nor from a leaf that leaves its last bit unused, such as a norm's ones.
    """
    bits = jax.lax.bitcast_convert_type(jax.lax.stop_gradient(weight), jnp.uint16) & 0x7FFF
    was_rounded = (bits & 1).any() & (bits != 0) & jnp.isfinite(weight)
    # 13 bits are all that an f32 has beyond an f16.
    width = jnp.iinfo(dtype).bits
    count = min(width, 13)
    drawn = (noise.random_bits(key, weight.shape, count) - (1 << count - 1)) << width - count
    return jnp.where(was_rounded, drawn, 0).astype(dtype)


@functools.partial(jax.jit, static_argnames="rounding")
def round_step(
    weight: jax.Array, compensation: Any, target: jax.Array, key: jax.Array, rounding: str
) -> tuple[jax.Array, Any]:
    """Chooses the 16-bit value that stands for the wide `target`.

    Returns the wide update that takes the weight there, and what it leaves out, or `ABSENT`.
    """
    if rounding == "compensated":  # A CPU then overwrites the weight and its compensation in place.
        target = computed_once(target)
    position = grid.position_of(target, weight.dtype)
    if rounding == "compensated":
        position, compensation = grid.split(position, compensation.dtype, key)
    elif rounding == "stochastic":
        position, compensation = grid.round_stochastically(position, key), ABSENT
    else:
        position, compensation = grid.round_to_even(position), ABSENT
    chosen = grid.value_at(position, weight.dtype).astype(target.dtype)
    chosen = grid.straight_through(chosen, target)
    return chosen - weight.astype(target.dtype), compensation


@jax.jit
def sparing_infinite(weight: jax.Array, update: jax.Array) -> jax.Array:
    """Keeps an infinite weight, such as a forbidden transition's, as it is under weight decay."""
    # A constant zero would let a compiler move the update's last product into the choice.
    zeros = 1 / jax.lax.stop_gradient(weight).real.astype(update.dtype)
    return jnp.where(jnp.isinf(weight), zeros, update)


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
def split_weight(
    value: jax.Array, dtype: Any, compensation_dtype: Any
) -> tuple[jax.Array, jax.Array]:
    """A wide value as a 16-bit weight and its compensation."""
    key = noise.step_key(0, jnp.uint32(0))
    whole, compensation = grid.split(grid.position_of(value, dtype), compensation_dtype, key)
    weight = jnp.where(jnp.isfinite(value), grid.value_at(whole, dtype), value)
    return weight.astype(dtype), compensation


def widen(tree: Tree, at_least: Any) -> Tree:
    """Casts each real floating leaf to the widest of its dtype, f32 and `at_least`."""

    def widen_leaf(leaf: Any) -> Any:
        if not (is_float_array(leaf) or isinstance(leaf, float)):
            return leaf
        dtypes = (jnp.result_type(leaf), jnp.dtype(jnp.float32), jnp.dtype(at_least))
        return jnp.asarray(leaf, max(dtypes, key=lambda dtype: dtype.itemsize))

    return jax.tree.map(widen_leaf, tree)
