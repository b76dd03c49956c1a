"""Recognising a checkpoint, and writing its conversion whole or not at all."""

import contextlib
import pathlib
from collections.abc import Iterable, Iterator

from mpjax._tools.weights import msgpack_file, safetensors_file, shards
from mpjax._tools.weights.conversion import Conversion
from mpjax._tools.weights.staging import move_into_place, staging
from mpjax._tools.weights.tensors import WeightFileError

_REWRITERS = {".safetensors": safetensors_file.rewrite, ".msgpack": msgpack_file.rewrite}
_OF_THE_INPUT = (WeightFileError, MemoryError)
_MSGPACK_CONTAINERS = {*range(0x80, 0xA0), *range(0xDC, 0xE0)}
_FOREIGN = {
    (b"PK\x03\x04",): "a zip archive, as PyTorch, Keras and .npz files are",
    (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"): "a pickle",
    (b"\x93NUMPY",): "a NumPy .npy file",
    (b"\x89HDF",): "an HDF5 file",
    (b"GGUF",): "a GGUF file",
    (b"\x1f\x8b",): "compressed with gzip",
    (b"version https:",): "a Git LFS pointer (run git lfs pull)",
}


def convert_checkpoint(
    source: pathlib.Path, target: pathlib.Path, conversion: Conversion
) -> tuple[int, int]:
    """Writes `source`, converted, to `target`, and returns their sizes.

    Raises:
        WeightFileError: With the name of the file at fault and the cause. `target` is untouched.
    """
    with _blaming(source):
        if source.is_dir():
            source, kind = _recognise_folder(source)
        elif source.exists() and not source.is_file():
            raise WeightFileError("it is not a regular file. Save it to one first.")
        else:
            with source.open("rb") as reader:
                kind = _recognise(reader.read(16), source.suffix.lower())
    if kind == "orbax":
        return _convert_orbax(source, target, conversion)
    if kind == "index":
        return _convert_shards(source, target, conversion)
    with _blaming(target):
        _check_target(target, [source])
        if target.suffix.lower() in _REWRITERS.keys() - {kind}:
            raise WeightFileError(
                f"the input is a {kind} file and stays one. End the name in {kind}."
            )
    # From here an OSError is far more likely to be a full disk than an unreadable input.
    with _blaming(target, OSError), staging(target.parent, target.name) as folder:
        file = folder / "file"
        with (
            source.open("rb") as reader,
            file.open("wb") as writer,
            _blaming(source, _OF_THE_INPUT),
        ):
            _REWRITERS[kind](reader, writer, conversion)
        move_into_place([file], [target])
    return _size([source]), _size([target])


def _convert_shards(
    source: pathlib.Path, target: pathlib.Path, conversion: Conversion
) -> tuple[int, int]:
    """`target` is the new index, or the folder for it. The index is moved into place last."""
    with _blaming(source):
        names = shards.shards_of(shards.read_index(source))
    index = target if target.suffix.lower() == ".json" else target / source.name
    home, sources = index.parent, [*map(source.with_name, names), source]
    targets = [*map(index.with_name, names), index]
    with _blaming(target):
        if target.suffix.lower() in _REWRITERS or (home.exists() and not home.is_dir()):
            raise WeightFileError("the input has shards, and keeps them. Name a folder for them.")
    for each in targets:
        with _blaming(each):
            _check_target(each, sources)
    with (
        _blaming(target, OSError),
        staging(home if home.exists() else home.parent, home.name) as new,
    ):
        with _blaming(source, _OF_THE_INPUT):
            shards.rewrite(source, new / index.name, conversion)
        home.mkdir(exist_ok=True)
        move_into_place([new / each.name for each in targets], targets)
    return _size(sources), _size(targets)


def _convert_orbax(
    source: pathlib.Path, target: pathlib.Path, conversion: Conversion
) -> tuple[int, int]:
    from mpjax._tools.weights import orbax_folder  # Orbax takes a second to import.

    with _blaming(target):
        is_taken = target.exists() and (not target.is_dir() or any(target.iterdir()))
        if is_taken or target.is_symlink():
            raise WeightFileError("it exists, and a folder is never replaced. Name a new one.")
        if target.resolve().is_relative_to(source.resolve()):
            raise WeightFileError("it is inside the input, which is never written to.")
    # TensorStore reports a full disk as a ValueError.
    with _blaming(target, (OSError, ValueError)), staging(target.parent, target.name) as folder:
        with _blaming(source, _OF_THE_INPUT):
            orbax_folder.rewrite(source, folder / "checkpoint", conversion)
        (folder / "checkpoint").replace(target)
    return _size(source.rglob("*")), _size(target.rglob("*"))


def _size(paths: Iterable[pathlib.Path]) -> int:
    return sum(path.stat().st_size for path in paths if path.is_file())


def _recognise_folder(folder: pathlib.Path) -> tuple[pathlib.Path, str]:
    steps = [file.parent for file in folder.glob("*/_CHECKPOINT_METADATA")]
    is_step = any(folder.glob("*/_METADATA")) and not steps
    if is_step or (folder / "_METADATA").exists():
        return folder, "orbax"
    if steps:
        last = max(steps, key=lambda step: (len(step.name), step.name))
        raise WeightFileError(f"it holds Orbax checkpoints. Name one of them, such as {last}.")
    indices = list(folder.glob(shards.INDEX_PATTERN))
    if len(indices) != 1:
        raise WeightFileError(
            "it is a folder, with no Orbax checkpoint and no single safetensors index. Name a "
            "safetensors file, an index or a Flax msgpack file."
        )
    return indices[0], "index"


def _recognise(head: bytes, suffix: str) -> str:
    """Goes by content. The first bytes of safetensors are a length, which can mimic any magic."""
    if not head:
        raise WeightFileError("it is empty.")
    opens_json = head[8:9] == b"{"
    if opens_json and head[4:8] == bytes(4):
        return ".safetensors"
    if suffix == ".json" and head.lstrip().startswith(b"{"):
        return "index"
    for magic, description in _FOREIGN.items():
        if head.startswith(magic):
            raise WeightFileError(f"it is {description}, not a safetensors or Flax msgpack file.")
    if head[0] in _MSGPACK_CONTAINERS and not (opens_json and suffix == ".safetensors"):
        return ".msgpack"
    if opens_json:
        return ".safetensors"
    if len(head) <= 8 and suffix in _REWRITERS:
        raise WeightFileError(f"it is truncated: {len(head)} bytes are too few for a header.")
    raise WeightFileError("it is neither a safetensors nor a Flax msgpack file.")


def _check_target(target: pathlib.Path, sources: list[pathlib.Path]) -> None:
    if target.exists() and any(source.exists() and target.samefile(source) for source in sources):
        raise WeightFileError("it is the input, which is never overwritten. Name a new file.")
    if target.exists() and not target.is_file():
        raise WeightFileError("it is not a regular file. Name the file to write.")


@contextlib.contextmanager
def _blaming(
    path: pathlib.Path,
    errors: type[Exception] | tuple[type[Exception], ...] = (WeightFileError, OSError),
) -> Iterator[None]:
    try:
        yield
    except errors as error:
        cause = getattr(error, "strerror", None) or str(error) or "it does not fit in memory."
        raise WeightFileError(f"{path}: {cause}") from None
