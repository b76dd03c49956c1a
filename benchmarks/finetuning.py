"""Fine-tune distilgpt2 as f32, hand-tuned and under mpjax: the step's time and the peak memory."""

import argparse
import dataclasses
import functools
import multiprocessing
import resource
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import mpjax
from benchmarks import flags, report, timing
from examples import gpt2

VARIANTS = "f32,hand-bf16,bf16/f32,bf16/f32,saved=int8"


class HandTunedGPT2(gpt2.GPT2):
    """With `dtype=bfloat16` on every layer."""

    def apply(self, *args: Any) -> Any:
        def in_bf16(call: Callable, args: Any, kwargs: Any, context: Any) -> Any:
            if isinstance(context.module, nn.Dense | nn.Embed | nn.LayerNorm):
                object.__setattr__(context.module, "dtype", jnp.bfloat16)
            return call(*args, **kwargs)

        with nn.intercept_methods(in_bf16):
            return super().apply(*args)


def stepper(name: str, variant: str, shape: Sequence[int]) -> Callable[[], jax.Array]:
    model, params = gpt2.load(gpt2.fetch(name))
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-4))
    if variant == "hand-bf16":
        model = HandTunedGPT2(*(getattr(model, f.name) for f in dataclasses.fields(model)[:-2]))
    if is_ours := variant not in ("f32", "hand-bf16"):
        model, tx = mpjax.wrap(model, variant), mpjax.optimizer(tx, variant)
    state = mpjax.convert(params, variant, tx) if is_ours else (params, tx.init(params))

    def loss_fn(params: Any, tokens: jax.Array) -> jax.Array:
        logits = model.apply({"params": params}, tokens[:, :-1]).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state: Any, tokens: jax.Array) -> tuple[Any, jax.Array]:
        params, opt_state = state
        run = mpjax.value_and_grad(loss_fn, opt_state) if is_ours else jax.value_and_grad(loss_fn)
        loss, grads = run(params, tokens)
        updates, opt_state = tx.update(grads, opt_state, params)
        return (optax.apply_updates(params, updates), opt_state), loss

    tokens = jax.random.randint(jax.random.key(0), (shape[0], shape[1] + 1), 0, model.vocab_size)
    return timing.stepper(step, jax.device_put(state), tokens)


def peak_bytes(*arguments: Any) -> int:
    """The resident memory of a whole process that loads, compiles and takes two steps."""
    advance = stepper(*arguments)
    advance(), advance()
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def targets(seconds: dict[str, float], peaks: dict[str, int], has_bf16: bool) -> Iterator[str]:
    for peer in ("f32", "hand-bf16"):
        if {peer, "bf16/f32"} <= peaks.keys():
            yield report.at_most(f"bf16/f32 memory over {peer}", peaks["bf16/f32"] / peaks[peer], 1)
            if has_bf16 or peer != "f32":
                share = seconds["bf16/f32"] / seconds[peer]
                yield report.at_most(f"bf16/f32 time over {peer}", share, 1)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--variants", type=flags.variant_list, default=VARIANTS, help=VARIANTS)
    parser.add_argument("--batch", type=flags.positive, default=4, help="passages")
    parser.add_argument("--length", type=flags.positive, default=512, help="tokens in each")
    parser.add_argument("--rounds", type=flags.positive, default=5, help="timed steps of each")
    args = parser.parse_args(argv)
    if others := set(args.variants) & set(flags.PEERS) - {"f32", "hand-bf16"}:
        parser.error(f"GPT-2 has no variant {others.pop()}. Its peers are f32 and hand-bf16.")
    runs = {v: (args.model, v, (args.batch, args.length)) for v in args.variants}

    # First, since a process inherits its parent's peak.
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        peaks = {v: pool.submit(peak_bytes, *run).result() for v, run in runs.items()}
    times = timing.interleave({v: stepper(*run) for v, run in runs.items()}, args.rounds)
    seconds, first = {v: statistics.median(each) for v, each in times.items()}, args.variants[0]
    rows = [
        [
            variant,
            report.with_ratio(seconds[variant], seconds[first], ".2f"),
            report.with_ratio(peaks[variant] / 2**20, peaks[first] / 2**20),
        ]
        for variant in runs
    ]
    table = report.table([args.model, "median step, s", "peak memory, MiB"], rows)
    return report.show(report.machine(), table, *targets(seconds, peaks, bool(report.cpu()[1])))


if __name__ == "__main__":
    sys.exit(main())
