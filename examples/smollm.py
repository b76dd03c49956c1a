"""Fine-tune SmolLM2-135M on Python's reference manual: all of it, or adapters on a frozen base."""

import functools
from typing import NamedTuple

import flax.linen as nn
import jax
import numpy as np
import optax
from flax import traverse_util

import mpjax
from examples import finetune, gpt2, harness, llama, sweep

RANK = 8


class AdaptedDense(nn.Dense):
    """A dense layer with a low-rank adapter beside it."""

    @nn.compact
    def __call__(self, x):
        a = self.param("lora_a", nn.initializers.lecun_normal(), (x.shape[-1], RANK))
        b = self.param("lora_b", nn.initializers.zeros, (RANK, self.features))
        return super().__call__(x) + x @ a @ b


class Outcome(NamedTuple):
    before: float  # Held-out loss.
    after: float
    skipped: int
    peak_bytes: int


def adamw(rate, steps):
    schedule = optax.warmup_cosine_decay_schedule(0.0, rate, steps // 10, steps)
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule))


def all_weights(model, pretrained, batches, precision):
    model = mpjax.wrap(model, precision)  # 1. Wrap the model.
    tx = mpjax.optimizer(adamw(1e-4, len(batches)), precision)  # 2. Wrap the optimizer.
    return model, tx, *mpjax.convert(pretrained, precision, tx)  # In place of the two inits.


def adapters_only(model, pretrained, batches, precision):
    model = model.clone(dense=AdaptedDense)
    wrapped = mpjax.wrap(model, precision, rules={"**/lora_*": "bf16/f32"})
    is_adapter = functools.partial(traverse_util.path_aware_map, lambda p, _: "lora_" in p[-1])
    tx = mpjax.optimizer(adamw(1e-3, len(batches)), precision, trainable=is_adapter)
    key, tokens = jax.random.key(0), batches[0, :, :-1]

    @jax.jit  # Under jit, the unused random base is never made.
    def new_adapters():
        params = traverse_util.flatten_dict(model.init(key, tokens)["params"])
        return {path: value for path, value in params.items() if path[-1].startswith("lora_")}

    params = traverse_util.unflatten_dict(traverse_util.flatten_dict(pretrained) | new_adapters())
    like = jax.eval_shape(wrapped.init, key, tokens)["params"]
    return wrapped, tx, *mpjax.convert(params, like, tx)


def train(model, pretrained, training, held_out, precision):
    storage = mpjax.get_policy(precision).store_precision
    is_frozen = storage in (mpjax.Precision.INT8, mpjax.Precision.NF4)
    prepare = adapters_only if is_frozen else all_weights
    model, tx, params, opt_state = prepare(model, pretrained, training, precision)

    @jax.jit
    def loss_fn(params, passages):
        logits = model.apply({"params": params}, passages[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, passages[:, 1:]).mean()

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params, opt_state, passages):
        differentiate = mpjax.value_and_grad(loss_fn, opt_state)  # 3. Scale the loss.
        loss, grads = differentiate(params, passages)
        updates, opt_state = tx.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, loss

    def held_out_loss(params):
        return float(np.mean([float(loss_fn(params, passages)) for passages in held_out]))

    before = held_out_loss(params)
    compiled = step.lower(params, opt_state, training[0]).compile()
    log = harness.Log(precision)
    for passages in log.track(training):
        params, opt_state, loss = compiled(params, opt_state, passages)
        log.record(loss)
    skipped = int(mpjax.stats(opt_state).skipped_total)
    return Outcome(before, held_out_loss(params), skipped, harness.peak_bytes(compiled))


def add_flags(parser):
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder"
    )
    parser.add_argument("--steps", type=sweep.count, default=100, help="of two passages each")
    parser.add_argument("--length", type=sweep.count, default=32, help="tokens in a passage")
    parser.add_argument("--held-out", type=sweep.count, default=32, help="pairs of passages")


def load(parser, args):
    """The model, its parameters, and the batches to train on and to hold out."""
    try:
        folder = gpt2.fetch(args.model)
        model, pretrained = llama.load(folder)
    except (OSError, ValueError) as error:
        parser.error(f"Cannot load {args.model}: {error}")
    batches = finetune.load_batches(gpt2.load_tokenizer(folder), args.length)
    if args.steps + args.held_out > len(batches):
        parser.error(f"The text has {len(batches)} batches for --steps and --held-out together.")
    return model, pretrained, batches[: args.steps], batches[-args.held_out :]


def main(argv=None):
    parser = harness.parser(__doc__, precision="bf16/f32", trains_all=False)
    add_flags(parser)
    if parser.parse_args(argv).quick:
        parser.set_defaults(steps=4, held_out=2)
    args = parser.parse_args(argv)
    with sweep.x64_if_needed(args.precision):
        outcome = train(*load(parser, args), args.precision)
    sweep.show(
        {str(args.precision): outcome},
        {
            "loss before": lambda outcome: f"{outcome.before:.4f}",
            "loss after": lambda outcome: f"{outcome.after:.4f}",
            "skipped steps": lambda outcome: f"{outcome.skipped}",
            "peak, MiB": lambda outcome: f"{outcome.peak_bytes / 2**20:.0f}",
        },
    )
    return outcome


if __name__ == "__main__":
    main()
