"""Run pretrained distilgpt2 and all-MiniLM-L6-v2 in each quantized format, and compare with f32."""

import argparse
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import mpjax
from benchmarks import bert, flags, report
from examples import finetune, gpt2

LENGTH = 128
BATCH = 4
# The rise in perplexity that each format should keep within.
LIMITS = {"bf16": None, "fp8": 0.01, "fp8-row": 0.01, "int8": 0.01, "mxfp8": 0.01}
LIMITS |= {"mxfp4": 0.2, "nvfp4": 0.12}


def outputs(model: Any, params: Any, name: str | None, kept: Sequence[str] = ()) -> Any:
    """A function from tokens to the model's result, in a format or, for None, without mpjax."""
    rules = dict.fromkeys(kept, "bf16/f32")
    apply = jax.jit((mpjax.wrap(model, f"{name}/f32", rules=rules) if name else model).apply)

    def run(tokens: np.ndarray) -> jax.Array:
        with jax.default_matmul_precision(None if name else "highest"):
            return apply({"params": params}, tokens)

    return run


@jax.jit
def compare_logits(logits: jax.Array, exact: jax.Array, labels: jax.Array) -> jax.Array:
    """For each passage: f32's loss, the rise in loss, and the KL divergence from f32."""
    ours, theirs = jax.nn.log_softmax(logits), jax.nn.log_softmax(exact)
    loss, reference = (
        -jnp.take_along_axis(x, labels[..., None], -1)[..., 0] for x in (ours, theirs)
    )
    divergence = (jnp.exp(theirs) * (theirs - ours)).sum(-1)
    return jnp.stack([reference, loss - reference, divergence], -1).mean(1)


def decoder_rows(
    source: str, names: Sequence[str], batches: int, kept: Sequence[str]
) -> Iterator[list[str]]:
    folder = gpt2.fetch(source)
    model, params = gpt2.load(folder)
    params = jax.device_put(params)
    passages = finetune.load_batches(gpt2.load_tokenizer(folder), LENGTH).reshape(-1, LENGTH + 1)
    exact = outputs(model, params, None)
    runs = [outputs(model, params, name, kept) for name in names]
    figures = []
    for batch in _batches(passages, batches):
        reference = exact(batch[:, :-1])
        figures.append(
            [compare_logits(run(batch[:, :-1]), reference, batch[:, 1:]) for run in runs]
        )
    by_format = np.concatenate(np.asarray(figures, float), axis=1)
    f32 = np.exp(by_format[0, :, 0].mean())
    yield ["f32", f"{f32:.2f}", "", "", "", ""]
    for name, (_, rises, divergences) in zip(names, by_format.mT, strict=True):
        rise, limit = np.expm1(rises.mean()), LIMITS[name]
        spread = (1 + rise) * rises.std(ddof=1) / np.sqrt(len(rises))
        met = "none" if limit is None else f"{limit:.0%}: {report.verdict(rise <= limit)}"
        cells = f"{f32 * (1 + rise):.2f}", f"{rise:+.2%}", f"{spread:.2%}"
        yield [name, *cells, f"{divergences.mean():.4f}", met]


def encoder_rows(source: str, names: Sequence[str], batches: int) -> Iterator[list[str]]:
    folder = gpt2.fetch(source)
    model, params = bert.load(folder)
    params, tokenizer = jax.device_put(params), gpt2.load_tokenizer(folder)
    paragraphs = dict.fromkeys(
        re.sub(r"\s+", " ", p) for p in "\n\n".join(topics.values()).split("\n\n")
    )
    # Each is cut to one length and ends with its separator, so that none needs padding.
    length, pad = LENGTH // 2, 0
    encoded = ([i for i in tokenizer.encode(p).ids if i != pad] for p in paragraphs)
    passages = np.int32([[*ids[: length - 1], ids[-1]] for ids in encoded if len(ids) >= length])
    chosen = _batches(np.random.default_rng(0).permutation(passages), batches)

    def features(name: str | None) -> np.ndarray:
        return np.concatenate(list(map(outputs(model, params, name), chosen)), dtype=float)

    exact = features(None)
    for name in names:
        found = features(name)
        ours, theirs = (
            x.mean(1) / np.linalg.norm(x.mean(1), axis=-1)[:, None] for x in (found, exact)
        )
        cosines = (ours * theirs).sum(-1)
        error = np.linalg.norm(found - exact) / np.linalg.norm(exact)
        yield [name, f"{error:.1%}", f"{cosines.mean():.4f}", f"{cosines.min():.4f}"]


def _batches(passages: np.ndarray, count: int) -> np.ndarray:
    if count * BATCH > len(passages):
        raise SystemExit(f"The text has only {len(passages) // BATCH} batches. Lower --batches.")
    return passages[: count * BATCH].reshape(count, BATCH, -1)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    models, source = ["decoder", "encoder"], "a name on Hugging Face, or a folder"
    parser.add_argument(
        "--models", type=flags.some_of(models), default=",".join(models), help="to run"
    )
    parser.add_argument(
        "--formats", type=flags.some_of(LIMITS), default=",".join(LIMITS), help="to run"
    )
    parser.add_argument("--batches", type=flags.positive, default=10, help=f"of {BATCH} passages")
    parser.add_argument("--keep", nargs="*", default=[], help="decoder modules to keep in bf16")
    parser.add_argument("--decoder", default="distilbert/distilgpt2", help=source)
    parser.add_argument("--encoder", default="sentence-transformers/all-MiniLM-L6-v2", help=source)
    args = parser.parse_args(argv)

    print(report.machine())
    status = 0
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".* matmuls are emulated")
        if "decoder" in args.models:
            header = [args.decoder, "perplexity", "from f32", "standard error", "KL", "target"]
            rows = decoder_rows(args.decoder, args.formats, args.batches, args.keep)
            status = report.show("", report.table(header, rows))
        if "encoder" in args.models:
            header = [args.encoder, "features' error", "embeddings' mean cosine", "lowest"]
            rows = encoder_rows(args.encoder, args.formats, args.batches)
            print("", report.table(header, rows), sep="\n")
    return status


if __name__ == "__main__":
    sys.exit(main())
