"""Fine-tune distilgpt2 on Python's reference manual under five policies, and compare them."""

import functools
import re
from pydoc_data.topics import topics
from typing import NamedTuple

import jax
import numpy as np
import optax

import mpjax
from examples import gpt2, harness, sweep

SETTINGS = ["f32/f32", "bf16/f32", "f16/f32", "f32/f16", "bf16/bf16,state=int8"]
BATCH = 2
PROMPT = "The for statement is used to"


class Outcome(NamedTuple):
    before: float  # Held-out perplexity.
    after: float
    skipped: int
    step_seconds: float
    bytes_held: int
    temporary_bytes: int


def load_batches(tokenizer, length):
    """Batches of shuffled passages, each of `length + 1` tokens."""
    # Topics repeat one another's paragraphs, which would leak into the held-out passages.
    paragraphs = dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))
    text = "\n".join(re.sub(r"\s+", " ", paragraph).strip() for paragraph in paragraphs)
    tokens = np.array(tokenizer.encode(text).ids, np.int32)
    passages = tokens[: len(tokens) - len(tokens) % (BATCH * (length + 1))].reshape(-1, length + 1)
    return np.random.default_rng(0).permutation(passages).reshape(-1, BATCH, length + 1)


def finetune(model, pretrained, training, held_out, precision, **options):
    model = mpjax.wrap(model, precision)  # 1. Wrap the model.
    adamw = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-4))
    tx = mpjax.optimizer(adamw, precision, **options)  # 2. Wrap the optimizer.
    # In place of tx.init: what 16 bits cannot hold of the f32 weights goes into the residual.
    params, opt_state = mpjax.convert(pretrained, precision, tx)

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

    def mean_loss(params):
        return np.mean([loss_fn(params, passages) for passages in held_out], dtype=float)

    before = mean_loss(params)
    compiled = step.lower(params, opt_state, training[0]).compile()
    log = harness.Log(precision)
    for passages in log.track(training):
        params, opt_state, loss = compiled(params, opt_state, passages)
        log.record(loss)
    result = log.result(mean_loss(params), params, opt_state)
    return Outcome(
        before=np.exp(before),
        after=np.exp(result.loss),
        skipped=int(mpjax.stats(opt_state).skipped_total),
        step_seconds=result.step_seconds,
        bytes_held=result.weight_bytes + result.optimizer_bytes,
        temporary_bytes=compiled.memory_analysis().temp_size_in_bytes,
    )


def add_flags(parser, steps):
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--steps", type=sweep.count, help=f"{steps}, or 4 with --quick")
    parser.add_argument("--held-out", type=sweep.count, help="batches: 16, or 2 with --quick")


def load(parser, args, steps):
    """The model, its parameters and tokenizer, and the batches to train on and to hold out."""
    length, steps, held_out = (32, 4, 2) if args.quick else (128, steps, 16)
    steps, held_out = args.steps or steps, args.held_out or held_out
    try:
        folder = gpt2.fetch(args.model)
        model, pretrained = gpt2.load(folder)
    except (OSError, ValueError) as error:
        parser.error(f"Cannot load {args.model}: {error}")
    tokenizer = gpt2.load_tokenizer(folder)
    batches = load_batches(tokenizer, length)
    if steps + held_out > len(batches):
        parser.error(f"The text has {len(batches)} batches for --steps and --held-out together.")
    return model, pretrained, tokenizer, batches[:steps], batches[-held_out:]


def main(argv=None):
    parser = harness.parser(__doc__, precision=None)
    add_flags(parser, steps=16)
    args = parser.parse_args(argv)
    if args.state != "policy" and not args.precision:
        parser.error("--state needs --precision, such as --precision bf16/bf16.")
    model, pretrained, tokenizer, training, held_out = load(parser, args, steps=16)

    predict = functools.partial(jax.jit(model.apply), {"params": pretrained})
    continuation = gpt2.continue_greedily(predict, tokenizer.encode(PROMPT).ids, 7)
    print(f"Pretrained, it continues {PROMPT!r} with {tokenizer.decode(continuation)!r}.")

    run = functools.partial(finetune, model, pretrained, training, held_out)
    outcomes = {}
    for precision in [args.precision] if args.precision else SETTINGS:
        with sweep.x64_if_needed(precision):
            outcomes[str(precision)] = run(precision, state=args.state, rounding=args.rounding)
    sweep.show(
        outcomes,
        {
            "perplexity before": lambda outcome: f"{outcome.before:.3f}",
            "perplexity after": lambda outcome: f"{outcome.after:.3f}",
            "skipped steps": lambda outcome: f"{outcome.skipped}",
            "step, s": lambda outcome: f"{outcome.step_seconds:.2f}",
            "held, MiB": lambda outcome: f"{outcome.bytes_held / 2**20:.0f}",
            "scratch, MiB": lambda outcome: f"{outcome.temporary_bytes / 2**20:.0f}",
        },
    )
    return outcomes


if __name__ == "__main__":
    main()
