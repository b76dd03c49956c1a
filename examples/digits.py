"""Classify scikit-learn's 8x8 digits with a linen model and a TrainState, under any precision."""

import functools

import flax.linen as nn
import jax
import numpy as np
import optax
from flax.training.train_state import TrainState
from sklearn.datasets import load_digits

import mpjax
from examples import harness

STEPS = 1500


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, images):
        return nn.Dense(10)(nn.relu(nn.Dense(64)(images)))


def load():
    """All 1797 images, as rows of 64 pixels between 0 and 1, and their labels."""
    images, labels = load_digits(return_X_y=True)
    return (images / 16).astype(np.float32), labels.astype(np.int32)


def train(precision, *, steps=STEPS, **options):
    model = mpjax.wrap(Classifier(), precision)  # 1. Wrap the model.
    tx = mpjax.optimizer(optax.adam(1e-3), precision, **options)  # 2. Wrap the optimizer.

    def loss_fn(params, images, labels):
        logits = model.apply({"params": params}, images)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    @jax.jit
    def step(state, images, labels):
        differentiate = mpjax.value_and_grad(loss_fn, state.opt_state)  # 3. Scale the loss.
        loss, grads = differentiate(state.params, images, labels)
        return state.apply_gradients(grads=grads), loss

    images, labels = load()
    params = jax.jit(model.init)(jax.random.key(0), images[:1])["params"]
    state = TrainState.create(apply_fn=model.apply, params=params, tx=tx)

    log = harness.Log(precision)
    for rows in log.track(np.random.default_rng(0).integers(len(images), size=(steps, 32))):
        state, loss = step(state, images[rows], labels[rows])
        log.record(loss)
    return log.result(jax.jit(loss_fn)(state.params, images, labels), state.params, state.opt_state)


def main(argv=None):
    args = harness.parser(__doc__, precision="f32/f16").parse_args(argv)
    steps = 100 if args.quick else STEPS
    harness.compare_with_f32(functools.partial(train, steps=steps), args, "training loss")


if __name__ == "__main__":
    main()
