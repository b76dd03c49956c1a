"""Fine-tune SmolLM2, export it in bf16 and fp8, and compare its loss in transformers with ours."""

import argparse
import functools
import json
import pathlib
import shutil
import subprocess
import sys
import tempfile

import jax
import numpy as np
import optax

import mpjax
from benchmarks import report
from examples import gpt2, llama, smollm
from mpjax._tools import cli

POLICY = "bf16/bf16"
LIMITS = {"bf16": 0.005, "fp8": 0.02}
LOADER = pathlib.Path(__file__).with_name("export_loader.py")


def finetune(model, pretrained, training, held_out):
    """The held-out loss before and after, and the weights with their compensation folded in."""
    model, tx, params, opt_state = smollm.all_weights(model, pretrained, training, POLICY)

    @jax.jit
    def loss_fn(params, passages):
        logits = model.apply({"params": params}, passages[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, passages[:, 1:]).mean()

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params, opt_state, passages):
        updates, opt_state = tx.update(
            mpjax.grad(loss_fn, opt_state)(params, passages), opt_state, params
        )
        return optax.apply_updates(params, updates), opt_state

    before = float(loss_fn(params, held_out))
    for passages in training:
        params, opt_state = step(params, opt_state, passages)
    return before, float(loss_fn(params, held_out)), mpjax.master_weights(params, opt_state)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="of an environment with transformers and no mpjax")
    smollm.add_flags(parser)
    parser.set_defaults(model="HuggingFaceTB/SmolLM2-135M", steps=4, held_out=4)
    args = parser.parse_args(argv)
    model, pretrained, training, held_out = smollm.load(parser, args)
    held_out = np.concatenate(held_out)
    before, ours, weights = finetune(model, pretrained, training, held_out)

    with tempfile.TemporaryDirectory() as name:
        folder = pathlib.Path(name)
        (trained := folder / "trained").mkdir()
        llama.save(jax.device_get(weights), trained)
        shutil.copyfile(gpt2.fetch(args.model) / "config.json", trained / "config.json")
        np.save(folder / "passages.npy", held_out)
        for storage in LIMITS:
            if cli.main(["convert", str(trained), str(folder / storage), "--precision", storage]):
                return 1
        # With -I, this folder and PYTHONPATH are not searched, so mpjax is out of reach.
        subprocess.run([args.python, "-I", LOADER, folder, *LIMITS], check=True)
        loaded = json.loads((folder / "results.json").read_text())

    rows = []
    for storage, limit in LIMITS.items():
        loss, faults = loaded[storage]["loss"], loaded[storage]["faults"]
        distance = abs(loss / ours - 1)
        verdict = report.verdict(distance <= limit and not faults)
        rows.append(
            [storage, f"{loss:.4f}", f"{distance:.2%}", f"{limit:.1%}", str(len(faults)), verdict]
        )
    header = ["export", "loss in transformers", "from ours", "limit", "missing or unused", ""]
    return report.show(
        f"\n{report.machine()}\n{loaded['versions']}\n",
        f"{args.model}, {args.steps} steps under {POLICY}: loss {before:.4f}, then {ours:.4f}\n",
        report.table(header, rows),
    )


if __name__ == "__main__":
    sys.exit(main())
