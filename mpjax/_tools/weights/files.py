"""Writing a checkpoint's conversion whole or not at all."""

import os
import pathlib
import shutil
from collections.abc import Iterable

from mpjax._tools.weights import kinds, msgpack_file, safetensors_file, shards
from mpjax._tools.weights.conversion import Conversion
from mpjax._tools.weights.staging import move_into_place, staging
from mpjax._tools.weights.tensors import WeightFileError, blaming

_REWRITERS = {
    ".safetensors": safetensors_file.rewrite,
    ".msgpack": msgpack_file.rewrite,
    ".json": shards.rewrite,
}
_OF_THE_INPUT = (WeightFileError, MemoryError)


def convert_checkpoint(
    source: pathlib.Path, target: pathlib.Path, conversion: Conversion
) -> tuple[int, int]:
    """Writes `source`, converted, to `target`, and returns their sizes.

    Raises:
        WeightFileError: With the name of the file at fault and the cause. `target` is untouched.
    """
    with blaming(source):
        weights = kinds.weights_in(source) if source.is_dir() else source
    with blaming(weights):
        kind = kinds.recognise(weights)
        names = shards.shards_of(shards.read_index(weights)) if kind == ".json" else []
    if kind == "orbax":
        return _convert_orbax(source, target, conversion)
    with blaming(target):
        main = _main_target(weights, target, kind, source.is_dir())
    # An index comes after its shards, and so is moved into place last.
    home, sources = main.parent, [*map(weights.with_name, names), weights]
    targets = [*map(main.with_name, names), main]
    if source.is_dir() and main != target:
        with blaming(source):
            conversion.copied = _other_files(source, sources, home)
    copies = [home / name for name in conversion.copied]
    for each in (*targets, *copies):
        with blaming(each):
            _check_target(each, sources)
    beside = home.parent if (names or main != target) and not home.exists() else home
    # From here an OSError is far more likely to be a full disk than an unreadable input.
    with blaming(target, (OSError,)), staging(beside, target.name) as new:
        with blaming(weights, _OF_THE_INPUT):
            _REWRITERS[kind](weights, new / main.name, conversion)
        for name in conversion.copied:
            (new / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / name, new / name)
        written = [*copies, *targets]
        move_into_place([new / each.relative_to(home) for each in written], written)
    return _size(sources), _size(targets)


def _main_target(
    weights: pathlib.Path, target: pathlib.Path, kind: str, is_folder: bool
) -> pathlib.Path:
    """The new weights file or index. A folder gives a folder, unless `target` names a file."""
    suffix = target.suffix.lower()
    if suffix in kinds.SUFFIXES and suffix != kind:
        if kind == ".json":
            raise WeightFileError("the input has shards, and keeps them. Name a folder for them.")
        raise WeightFileError(f"the input is a {kind} file and stays one. End the name in {kind}.")
    if suffix == kind or not (is_folder or kind == ".json"):
        return target
    if target.is_file():
        raise WeightFileError("it is a file, and the input has several. Name a folder for them.")
    return target / weights.name


def _other_files(
    folder: pathlib.Path, weights: list[pathlib.Path], output: pathlib.Path
) -> list[str]:
    """All but the weights, an output within the folder, and hidden folders such as `.git`."""
    files = []
    for parent, folders, names in os.walk(folder):
        here = pathlib.Path(parent)
        folders[:] = (
            f for f in folders if f[0] != "." and (here / f).resolve() != output.resolve()
        )
        files += [here / name for name in names]
    return [
        str(file.relative_to(folder)) for file in files if file.is_file() and file not in weights
    ]


def _convert_orbax(
    source: pathlib.Path, target: pathlib.Path, conversion: Conversion
) -> tuple[int, int]:
    from mpjax._tools.weights import orbax_folder  # Orbax takes a second to import.

    with blaming(target):
        is_taken = target.exists() and (not target.is_dir() or any(target.iterdir()))
        if is_taken or target.is_symlink():
            raise WeightFileError("it exists, and a folder is never replaced. Name a new one.")
        if target.resolve().is_relative_to(source.resolve()):
            raise WeightFileError("it is inside the input, which is never written to.")
    # TensorStore reports a full disk as a ValueError.
    with blaming(target, (OSError, ValueError)), staging(target.parent, target.name) as folder:
        with blaming(source, _OF_THE_INPUT):
            orbax_folder.rewrite(source, folder / "checkpoint", conversion)
        (folder / "checkpoint").replace(target)
    return _size(source.rglob("*")), _size(target.rglob("*"))


def _size(paths: Iterable[pathlib.Path]) -> int:
    return sum(path.stat().st_size for path in paths if path.is_file())


def _check_target(target: pathlib.Path, sources: list[pathlib.Path]) -> None:
    if target.exists() and any(source.exists() and target.samefile(source) for source in sources):
        raise WeightFileError("it is the input, which is never overwritten. Name a new file.")
    if target.exists() and not target.is_file():
        raise WeightFileError("it is not a regular file. Name the file to write.")
