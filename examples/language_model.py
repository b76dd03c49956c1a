"""Train a character-level NNX transformer on Python's reference manual, from a YAML config."""

import functools
import re
from pathlib import Path
from pydoc_data.topics import topics

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import mpjax
import mpjax.config
from examples import harness

CONFIG = Path(__file__).with_suffix(".yaml")
VOCABULARY = 128  # ASCII.


class Block(nnx.Module):
    def __init__(self, width, heads, rngs):
        self.attention_norm = nnx.LayerNorm(width, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(heads, width, decode=False, rngs=rngs)
        self.mlp_norm = nnx.LayerNorm(width, rngs=rngs)
        self.up = nnx.Linear(width, 4 * width, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(self, x, mask):
        x = x + self.attention(self.attention_norm(x), mask=mask)
        return x + self.down(nnx.gelu(self.up(self.mlp_norm(x))))


class LanguageModel(nnx.Module):
    def __init__(self, width, heads, depth, length, rngs):
        self.characters = nnx.Embed(VOCABULARY, width, rngs=rngs)
        self.positions = nnx.Embed(length, width, rngs=rngs)
        self.blocks = nnx.List([Block(width, heads, rngs) for _ in range(depth)])
        self.norm = nnx.LayerNorm(width, rngs=rngs)
        self.head = nnx.Linear(width, VOCABULARY, rngs=rngs)

    def __call__(self, tokens):
        x = self.characters(tokens) + self.positions(jnp.arange(tokens.shape[1]))
        for block in self.blocks:
            x = block(x, nnx.make_causal_mask(tokens))
        return self.head(self.norm(x))


def load(length):
    """Passages of `length + 1` characters: nine tenths for training, and the rest to validate."""
    # Topics repeat one another's paragraphs, which would leak into the validation set.
    paragraphs = dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))
    text = "\n".join(re.sub(r"\s+", " ", paragraph).strip() for paragraph in paragraphs)
    tokens = np.frombuffer(text.encode("ascii", "replace"), np.uint8).astype(np.int32)
    passages = tokens[: len(tokens) - len(tokens) % (length + 1)].reshape(-1, length + 1)
    passages = np.random.default_rng(0).permutation(passages)
    held_out = len(passages) // 10
    return passages[held_out:], passages[:held_out]


def loss_fn(model, passages):
    logits = model(passages[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, passages[:, 1:]).mean()


@nnx.jit
def step(model, optimizer, passages):
    loss, grads = mpjax.value_and_grad(loss_fn, optimizer)(model, passages)  # 3. Scale the loss.
    optimizer.update(model, grads)
    return loss


def train(precision, *, config, seed=0, **options):
    steps = config["steps"]
    schedule = optax.warmup_cosine_decay_schedule(0, config["learning_rate"], steps // 10, steps)
    adamw = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule))

    model = LanguageModel(**config["model"], rngs=nnx.Rngs(seed))
    model = mpjax.wrap(model, precision)  # 1. Wrap the model.
    tx = mpjax.optimizer(adamw, precision, seed=seed, **options)  # 2. Wrap the optimizer.
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

    training, validation = load(config["model"]["length"])
    log = harness.Log(precision)
    for passages in log.track(
        np.random.default_rng(seed).choice(training, (steps, config["batch"]))
    ):
        log.record(step(model, optimizer, passages))
    loss = nnx.jit(loss_fn)(model, validation)
    return log.result(loss, nnx.state(model, nnx.Param), nnx.state(optimizer))


def main(argv=None):
    parser = harness.parser(__doc__, precision=None)
    parser.add_argument("--config", type=Path, default=CONFIG, help="YAML over the default's")
    args = parser.parse_args(argv)
    try:
        config = mpjax.config.load(CONFIG) | mpjax.config.load(args.config)
        args.precision = args.precision or mpjax.get_policy(config["precision"])
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if args.quick:
        config["steps"] = 30
    harness.compare_with_f32(functools.partial(train, config=config), args, "validation loss")


if __name__ == "__main__":
    main()
