"""The digits example's training run in both Flax families, compiled whole so that it is quick."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

import mpjax
from examples import digits

FAMILIES = ("linen", "nnx")
LEARNING_RATES = (1e-3, 1e-4)
SEEDS = (0, 1, 2)


@functools.cache
def final_losses(family: str, policy: str | None, **options: Any) -> dict[float, float]:
    """By Adam's learning rate, the loss on all the images after training, as a mean over seeds.

    With no `policy`, mpjax has no part in the run. `options` go to `mpjax.optimizer`.
    """
    images, labels = digits.load()
    make_model = _linen if family == "linen" else _nnx

    @jax.jit
    def train(key: jax.Array, learning_rate: float, batches: Any, everything: Any) -> jax.Array:
        apply, params = make_model(key, policy)
        tx = optax.adam(learning_rate)
        if policy:
            tx = mpjax.optimizer(tx, policy, **options)

        def loss_fn(params: Any, batch: Any) -> jax.Array:
            logits = apply(params, batch[0])
            return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()

        def step(carry: Any, batch: Any) -> tuple[Any, None]:
            params, opt_state = carry
            grad = mpjax.grad(loss_fn, opt_state) if policy else jax.grad(loss_fn)
            updates, opt_state = tx.update(grad(params, batch), opt_state, params)
            return (optax.apply_updates(params, updates), opt_state), None

        (params, _), _ = jax.lax.scan(step, (params, tx.init(params)), batches)
        return loss_fn(params, everything)

    def run(seed: int, rate: float) -> float:
        rows = np.random.default_rng(seed).integers(len(images), size=(digits.STEPS, 32))
        key = jax.random.key(seed)
        return float(train(key, rate, (images[rows], labels[rows]), (images, labels)))

    return {rate: float(np.mean([run(seed, rate) for seed in SEEDS])) for rate in LEARNING_RATES}


def _linen(key: jax.Array, policy: str | None) -> tuple[Callable, Any]:
    model = mpjax.wrap(digits.Classifier(), policy) if policy else digits.Classifier()
    return model.apply, model.init(key, np.zeros((1, 64), np.float32))


def _nnx(key: jax.Array, policy: str | None) -> tuple[Callable, Any]:
    rngs = nnx.Rngs(key)
    model = nnx.Sequential(nnx.Linear(64, 64, rngs=rngs), nnx.relu, nnx.Linear(64, 10, rngs=rngs))
    graph, params = nnx.split(mpjax.wrap(model, policy) if policy else model)
    return lambda params, images: nnx.merge(graph, params)(images), params
