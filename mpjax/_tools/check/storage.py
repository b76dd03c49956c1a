"""The checks of what is kept in few bits: saved activations, and weights under small updates."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from mpjax._formats import Precision
from mpjax._modules import autocast
from mpjax._optimizer import optimizer, stats
from mpjax._tools.check.comparison import Outcome, error, errors, normal
from mpjax._tools.master import master_weights
from mpjax._training import grad


def saved_activations() -> Outcome:
    def mlp(x: jax.Array, up: jax.Array, down: jax.Array) -> jax.Array:
        return jax.nn.gelu(x @ up / 16) @ down

    arrays = normal((256, 256), (256, 512), (512, 256))
    return Outcome("8-bit codes", *errors(autocast(mlp, "bf16/f32,saved=int8"), mlp, arrays), 3e-2)


def small_updates(storage: Precision, rounding: str) -> Outcome:
    """Each update is far below a weight's last place, so plain rounding would lose them all."""
    steps, rate = 256, 2.0**-14
    tx = optimizer(optax.sgd(rate), f"f32/{storage},rounding={rounding}", loss_scale=False)

    def step(_: Any, carry: Any) -> Any:
        weights, state = carry
        updates, state = tx.update(-jnp.ones(weights.shape), state, weights)
        return optax.apply_updates(weights, updates), state

    @jax.jit
    def train(weights: jax.Array) -> jax.Array:
        return master_weights(*lax.fori_loop(0, steps, step, (weights, tx.init(weights))))

    moved = np.float64(train(jnp.ones((256, 256), storage.jax_dtype))) - 1
    return Outcome(rounding, error(moved.mean(), steps * rate), None, 2e-2)


def overflow() -> Outcome:
    """A step whose gradient overflows f16 halves the loss scale, and leaves the weights alone."""
    tx = optimizer(optax.sgd(1.0), "f16/f32")

    def layer(x: jax.Array, w: jax.Array) -> jax.Array:
        """A model's own f16, which only the loss scale guards."""
        return (x.astype(jnp.float16) @ w.astype(jnp.float16)).astype(jnp.float32)

    @jax.jit
    def step(x: jax.Array, w: jax.Array) -> tuple[jax.Array, jax.Array]:
        state = tx.init(w)
        gradient = grad(lambda w: 4 * layer(x, w).sum(), state)(w)
        updates, new_state = tx.update(gradient, state, w)
        return optax.apply_updates(w, updates), stats(new_state).scale / stats(state).scale

    x, w = normal((64, 64), (64, 64))
    return Outcome("loss scale", error(step(x, w), (w, 0.5)), None, 0.0)
