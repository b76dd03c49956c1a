"""Writing the model in a checkpoint as one file of another kind, without its training state."""

import pathlib
from collections.abc import Callable, Collection, Iterable, Mapping

import numpy as np

from mpjax._policy.leaves import shared_depth
from mpjax._tools.weights.conversion import Conversion
from mpjax._tools.weights.tensors import Name, Spec, Tensors, WeightFileError

# Writes a file of these tensors, whose values come one by one.
Save = Callable[[pathlib.Path, Mapping[Name, Spec], Iterable[tuple[Name, np.ndarray]]], None]


def export(
    tensors: Tensors, target: pathlib.Path, save: Save, conversion: Conversion, is_flat: bool
) -> None:
    """Converts `tensors` into `target`. A flat file names them as other frameworks do."""
    changes = conversion.plan(tensors.specs, tensors.separator, is_export=True)
    if not changes:
        raise WeightFileError("it holds no weights. Name what to write with --keep.")
    conversion.note_all("Left out, being no tensors", tensors.others)
    names = _bare(conversion.outputs) if is_flat else {name: name for name in conversion.outputs}
    conversion.outputs = {names[name]: spec for name, spec in conversion.outputs.items()}
    values = (
        (names[name], value)
        for batch in conversion.in_batches(changes, tensors.fetch)
        for change, outputs in batch.items()
        for name, value in zip(change.outputs, outputs, strict=True)
    )
    save(target, conversion.outputs, values)


def _bare(names: Collection[Name]) -> dict[Name, Name]:
    """Without the `params` that all begin with, or the `value` that NNX ends each with."""
    first = min(names)
    shared = first[: min(min(shared_depth(first, name), len(name) - 1) for name in names)]
    start = max((depth for depth, key in enumerate(shared, 1) if key == "params"), default=0)
    is_boxed = all(name[start + 1 :][-1:] == ("value",) for name in names)
    return {name: name[start : len(name) - is_boxed] for name in names}
