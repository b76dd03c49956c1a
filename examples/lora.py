"""Fine-tune LoRA adapters on distilgpt2, with its weights frozen in bf16, int8 and nf4."""

import functools
from typing import NamedTuple

import flax.linen as nn
import jax
import numpy as np
import optax

import mpjax
from examples import finetune, harness, sweep

POLICIES = ["bf16/bf16", "bf16/int8", "bf16/nf4"]
RANK = 8


class Adapted(nn.Module):
    """`base`, unedited, with an adapter beside each of its dense layers."""

    base: nn.Module

    @nn.compact
    def __call__(self, tokens):
        def add_adapter(call, args, kwargs, context):
            y = call(*args, **kwargs)
            if not (isinstance(context.module, nn.Dense) and context.method_name == "__call__"):
                return y
            (x,), name = args, "_".join(context.module.path)
            a = self.param(f"lora_a_{name}", nn.initializers.lecun_normal(), (x.shape[-1], RANK))
            b = self.param(f"lora_b_{name}", nn.initializers.zeros, (RANK, y.shape[-1]))
            return y + x @ a @ b

        with nn.intercept_methods(add_adapter):
            return self.base(tokens)


class Outcome(NamedTuple):
    before: float  # Held-out perplexity.
    after: float
    step_seconds: float
    base_bytes: int
    peak_bytes: int


def adapt(model, pretrained, training, held_out, precision, seed=0, quantize_head=False):
    rules = {"lora_*": "bf16/f32"}
    if quantize_head:  # The embedding is also the head, so only a rule freezes it.
        rules["base/wte/embedding"] = precision
    model = mpjax.wrap(Adapted(model), precision, rules)

    def init():
        adapters = model.init(jax.random.key(seed), training[0, :, :-1])["params"]
        return adapters.pop("base"), adapters

    adapters = jax.jit(lambda: init()[1])()  # Under jit, the unused random base is never made.
    base, _ = mpjax.convert(pretrained, jax.eval_shape(init)[0])  # A matrix at a time.
    schedule = optax.cosine_decay_schedule(2e-3, len(training))
    adamw = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule))
    tx = mpjax.optimizer(adamw, precision)
    opt_state = tx.init(adapters)

    @jax.jit
    def loss_fn(adapters, base, passages):
        logits = model.apply({"params": {"base": base, **adapters}}, passages[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, passages[:, 1:]).mean()

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(adapters, opt_state, base, passages):
        loss, grads = mpjax.value_and_grad(loss_fn, opt_state)(adapters, base, passages)
        updates, opt_state = tx.update(grads, opt_state, adapters)
        return optax.apply_updates(adapters, updates), opt_state, loss

    def mean_loss(adapters):
        return np.mean([loss_fn(adapters, base, passages) for passages in held_out], dtype=float)

    before = mean_loss(adapters)
    compiled = step.lower(adapters, opt_state, base, training[0]).compile()
    log = harness.Log(precision)
    for passages in log.track(training):
        adapters, opt_state, loss = compiled(adapters, opt_state, base, passages)
        log.record(loss)
    result = log.result(mean_loss(adapters), base, opt_state)
    return Outcome(
        before=np.exp(before),
        after=np.exp(result.loss),
        step_seconds=result.step_seconds,
        base_bytes=result.weight_bytes,
        peak_bytes=harness.peak_bytes(compiled),
    )


def main(argv=None):
    parser = harness.parser(__doc__, precision=None, trains_all=False)
    finetune.add_flags(parser, steps=128)
    parser.add_argument("--seed", type=int, default=0, help="seeds the adapters")
    parser.add_argument(
        "--quantize-head", action="store_true", help="store the tied embedding in int8 or nf4 too"
    )
    args = parser.parse_args(argv)
    model, pretrained, _, training, held_out = finetune.load(parser, args, steps=128)
    outcomes = {}
    for precision in [args.precision] if args.precision else POLICIES:
        with sweep.x64_if_needed(precision):
            outcomes[str(precision)] = adapt(
                model, pretrained, training, held_out, precision, args.seed, args.quantize_head
            )
    sweep.show(
        outcomes,
        {
            "perplexity before": lambda outcome: f"{outcome.before:.3f}",
            "perplexity after": lambda outcome: f"{outcome.after:.3f}",
            "base, MiB": lambda outcome: f"{outcome.base_bytes / 2**20:.0f}",
            "peak, MiB": lambda outcome: f"{outcome.peak_bytes / 2**20:.0f}",
            "step, s": lambda outcome: f"{outcome.step_seconds:.2f}",
        },
    )
    return outcomes


if __name__ == "__main__":
    main()
