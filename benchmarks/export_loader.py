"""The half of `benchmarks.export` that runs without mpjax: load each export, and take its loss."""

import importlib.metadata
import importlib.util
import json
import pathlib
import sys

import numpy as np
import torch
import transformers

FAULTS = ("missing_keys", "unexpected_keys", "mismatched_keys")


def evaluate(folder: pathlib.Path, passages: torch.Tensor) -> dict:
    load = transformers.AutoModelForCausalLM.from_pretrained
    model, notes = load(folder, output_loading_info=True, local_files_only=True)
    with torch.no_grad():
        logits = model(passages[:, :-1]).logits.float()
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), passages[:, 1:].flatten())
    return {"loss": loss.item(), "faults": [str(key) for kind in FAULTS for key in notes[kind]]}


def load_all(folder: pathlib.Path, exports: list[str]) -> None:
    if importlib.util.find_spec("mpjax"):
        sys.exit("This environment has mpjax, so it cannot show that an export needs none.")
    passages = torch.from_numpy(np.load(folder / "passages.npy")).long()
    results: dict = {name: evaluate(folder / name, passages) for name in exports}
    packages = ("torch", "transformers", "compressed-tensors")
    results["versions"] = ", ".join(f"{p} {importlib.metadata.version(p)}" for p in packages)
    (folder / "results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    load_all(pathlib.Path(sys.argv[1]), sys.argv[2:])
