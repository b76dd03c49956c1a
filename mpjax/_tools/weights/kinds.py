"""Recognising what kind of checkpoint a path holds."""

import pathlib
import re

from mpjax._tools.weights.tensors import WeightFileError

SUFFIXES = (".safetensors", ".msgpack")
ORBAX_MARKS = ("_METADATA", "_CHECKPOINT_METADATA")
_OF_ORBAX = re.compile(
    r"_METADATA|_sharding|_strings\.json|array_metadatas|checkpoint|d|manifest\.ocdbt|ocdbt\..*"
)
_INDEX = ".index.json"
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


def recognise(path: pathlib.Path) -> str:
    """A file's usual suffix, by its content, or "orbax" for a folder."""
    if path.is_dir():
        return "orbax"
    if path.exists() and not path.is_file():
        raise WeightFileError("it is not a regular file. Save it to one first.")
    with path.open("rb") as reader:
        head, suffix = reader.read(16), path.suffix.lower()
    if not head:
        raise WeightFileError("it is empty.")
    # The first bytes of safetensors are a length, which can mimic any magic.
    opens_json = head[8:9] == b"{"
    if opens_json and head[4:8] == bytes(4):
        return ".safetensors"
    if suffix == ".json" and head.lstrip().startswith(b"{"):
        return ".json"
    for magic, description in _FOREIGN.items():
        if head.startswith(magic):
            raise WeightFileError(f"it is {description}, not a safetensors or Flax msgpack file.")
    if head[0] in _MSGPACK_CONTAINERS and not (opens_json and suffix == ".safetensors"):
        return ".msgpack"
    if opens_json:
        return ".safetensors"
    if len(head) <= 8 and suffix in SUFFIXES:
        raise WeightFileError(f"it is truncated: {len(head)} bytes are too few for a header.")
    raise WeightFileError("it is neither a safetensors nor a Flax msgpack file.")


def rival_of(name: str) -> str:
    """The index that stands for the same model as a weights file, or the file for an index."""
    return name.removesuffix(_INDEX) if name.endswith(_INDEX) else name + _INDEX


def is_written_by_orbax(checkpoint: pathlib.Path, path: pathlib.Path) -> bool:
    """Whether `path` in `checkpoint` is part of a saved pytree, and not a file kept beside one."""
    is_step = not (checkpoint / "_METADATA").exists()
    if len(path.parts) <= is_step:
        return False
    entry = checkpoint.joinpath(*path.parts[: 1 + is_step])
    is_array = any((entry / name).exists() for name in (".zarray", "zarr.json"))
    is_named = _OF_ORBAX.fullmatch(entry.name) is not None
    return (is_array or is_named) and (entry.parent / "_METADATA").exists()


def is_orbax_entry(checkpoint: pathlib.Path, name: str) -> bool:
    """Whether Orbax would read `name` in `checkpoint`: as a mark, a pytree's part or an item."""
    is_mark = name in (*ORBAX_MARKS, "commit_success.txt")
    if is_mark or is_written_by_orbax(checkpoint, pathlib.Path(name)):
        return True
    is_step = not (checkpoint / "_METADATA").exists()
    held = {path.name for path in (checkpoint / name).glob("*")} - {"commit_success.txt"}
    is_pytree = "_METADATA" in held and "_CHECKPOINT_METADATA" not in held
    return is_step and (is_pytree or held in ({"metadata"}, {"metrics"}))


def weights_in(folder: pathlib.Path) -> pathlib.Path:
    """The Orbax checkpoint, the index or the weights file that a folder stands for."""
    steps = [file.parent for file in folder.glob("*/_CHECKPOINT_METADATA")]
    is_step = any(folder.glob("*/_METADATA")) and not steps
    if is_step or (folder / "_METADATA").exists():
        return folder
    if steps:
        last = max(steps, key=lambda step: (len(step.name), step.name))
        raise WeightFileError(f"it holds Orbax checkpoints. Name one of them, such as {last}.")
    for pattern in ("*.safetensors.index.json", "*.safetensors", "*.msgpack"):
        files = sorted(folder.glob(pattern))
        if len(files) == 1:
            return files[0]
        if files:
            raise WeightFileError(f"it holds several checkpoints. Name one, such as {files[0]}.")
    if inner := sorted(folder.glob("*/*.safetensors")):
        raise WeightFileError(f"its weights are in folders. Name one, such as {inner[0].parent}.")
    raise WeightFileError("it holds no safetensors file, Flax msgpack file or Orbax checkpoint.")
