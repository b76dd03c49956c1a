"""Train one transformer in f32, in "f32/f16", and in this machine's leanest and fastest strings."""

import argparse
import functools
import time
from typing import NamedTuple

import flax.linen as nn
import jax
import numpy as np
import optax

import mpjax
from examples import gpt2, harness, language_model, sweep

COMPUTES = ("f32", "bf16", "f16")
BATCH, LENGTH, VOCABULARY = 16, 64, language_model.VOCABULARY


class Transformer(nn.Module):
    """Plain Flax, with no dtype argument."""

    width: int
    depth: int

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(VOCABULARY, self.width, embedding_init=nn.initializers.normal(1.0))(tokens)
        x = x + nn.Embed(LENGTH, self.width)(np.arange(LENGTH))
        for _ in range(self.depth):
            x = gpt2.Block(self.width // 64, 1e-5)(x, nn.make_causal_mask(tokens))
        return nn.Dense(VOCABULARY)(nn.LayerNorm()(x))


class Outcome(NamedTuple):
    loss: float  # The mean over the last quarter of the steps.
    step_seconds: float
    bytes_a_parameter: float
    saved_bytes: int  # Of the activations that wait for the backward pass.
    peak_bytes: int


def fastest_compute(width):
    """Times one layer, forward and backward. Which dtype wins depends on the device."""
    x, w = np.ones((BATCH * LENGTH, width), "f4"), np.ones((width, 4 * width), "f4")
    x, w = jax.device_put((x, w))
    steps, seconds = {}, dict.fromkeys(COMPUTES, np.inf)
    for compute in COMPUTES:
        layer = mpjax.autocast(lambda x, w: jax.nn.relu(x @ w).sum(), f"{compute}/f32")
        steps[compute] = jax.jit(jax.grad(layer, (0, 1)))
    for compute in 10 * COMPUTES:  # In turns, so that a busy moment slows all alike.
        start = time.perf_counter()
        jax.block_until_ready(steps[compute](x, w))
        seconds[compute] = min(seconds[compute], time.perf_counter() - start)
    seconds["f32"] *= 0.9  # A smaller gain may be noise.
    return min(COMPUTES, key=seconds.get)


def train(model, initial, training, precision):
    model = mpjax.wrap(model, precision)  # 1. Wrap the model.
    schedule = optax.warmup_cosine_decay_schedule(0, 5e-4, len(training) // 8, 2 * len(training))
    tx = mpjax.optimizer(optax.adamw(schedule), precision)  # 2. Wrap the optimizer.
    params, _ = mpjax.convert(initial, precision)  # Every run starts from the same weights.
    opt_state = jax.jit(tx.init)(params)

    def loss_fn(model, params, passages):
        logits = model.apply({"params": params}, passages[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, passages[:, 1:]).mean()

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params, opt_state, passages):
        # 3. Take the gradient with mpjax.
        differentiate = mpjax.value_and_grad(functools.partial(loss_fn, model), opt_state)
        loss, grads = differentiate(params, passages)
        updates, opt_state = tx.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, loss

    compiled = step.lower(params, opt_state, training[0]).compile()
    log = harness.Log(precision)
    for passages in log.track(training):
        params, opt_state, loss = compiled(params, opt_state, passages)
        log.record(loss)
    result = log.result(np.mean(log.curve[-len(training) // 4 :]), params, opt_state)
    shapes = jax.eval_shape(lambda: params)  # Given shapes, `inspect` runs nothing.
    saved = mpjax.inspect(loss_fn, model, shapes, training[0]).memory.saved
    peak = harness.peak_bytes(compiled)
    return Outcome(result.loss, result.step_seconds, result.bytes_a_parameter, saved, peak)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=sweep.count, default=256, help="a multiple of 64")
    parser.add_argument("--depth", type=sweep.count, default=2)
    parser.add_argument("--steps", type=sweep.count, default=40)
    args = parser.parse_args(argv)
    if args.width % 64:
        parser.error(f"--width must be a multiple of 64, the width of a head, not {args.width}.")

    model = Transformer(args.width, args.depth)
    passages, _ = language_model.load(LENGTH)
    training = np.random.default_rng(0).choice(passages, (args.steps, BATCH))
    initial = jax.jit(model.init)(jax.random.key(0), training[0, :, :-1])["params"]
    initial = jax.device_get(initial)
    print(
        f"Training a character-level transformer of {optax.tree.size(initial):,} parameters "
        f"for {args.steps} steps, on {jax.devices()[0].device_kind}."
    )

    compute = fastest_compute(args.width)
    fastest = f"{compute}/f32"
    leanest = f"{compute}/{'f16' if compute == 'f32' else compute},lean"
    outcomes = {
        precision: train(model, initial, training, precision)
        for precision in dict.fromkeys(["f32/f32", "f32/f16", leanest, fastest])
    }
    sweep.show(
        outcomes,
        {
            "loss": lambda outcome: f"{outcome.loss:.3f}",
            "step, ms": lambda outcome: f"{1000 * outcome.step_seconds:.0f}",
            "bytes each": lambda outcome: f"{outcome.bytes_a_parameter:.1f}",
            "saved, MiB": lambda outcome: f"{outcome.saved_bytes / 2**20:.0f}",
            "peak, MiB": lambda outcome: f"{outcome.peak_bytes / 2**20:.0f}",
        },
    )
    print("Bytes are a parameter's, with Adam's state. Saved activations are counted before the")
    print("compiler fuses any away. The peak is the compiled step's.")
    f32, halved = outcomes["f32/f32"], outcomes["f32/f16"]
    share = halved.peak_bytes / f32.peak_bytes
    print(f"f32/f16 computes in f32 and saves in f16, for {share:.2f} of f32's peak.")
    print(f"Leanest here: {min(outcomes, key=lambda name: outcomes[name].peak_bytes)}")
    print(f"Fastest here: {min(outcomes, key=lambda name: outcomes[name].step_seconds)}")
    return outcomes


if __name__ == "__main__":
    main()
