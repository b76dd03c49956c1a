"""What a conversion's input is: its kind, the files of its tensors, and the files beside them."""

import collections
import json
import os
import pathlib
import re
import reprlib
import shutil
from typing import Any

from mpjax._tools.weights.tensors import WeightFileError, blaming

SUFFIXES = (".safetensors", ".msgpack")
ORBAX_MARKS = ("_METADATA", "_CHECKPOINT_METADATA")
_OF_ORBAX = re.compile(
    r"_METADATA|_sharding|_strings\.json|array_metadatas|checkpoint|d|manifest\.ocdbt|ocdbt\..*"
)
_INDEX = ".index.json"
_MAX_FILE_NAME = 255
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


class Source:
    """The checkpoint at `path`. What a folder holds is listed through its links, relative to it.

    Attributes:
        weights: The weights file, the index or the Orbax checkpoint.
        kind: What `recognise` says of that.
        parts: The files that hold its tensors. An index comes last.
        folders: Its folders and linked folders, each after its parent.
        files: Its files and linked files.
        links: The text of those links that stay links: to a folder in `folders`, or to nothing.
        left_out: Hidden folders such as `.git`, and sockets, pipes and devices.
        paths: All that was found, which must never be written to.
    """

    def __init__(self, path: pathlib.Path) -> None:
        self.path = self.weights = path
        self.folders: list[pathlib.Path] = []
        self.files: list[pathlib.Path] = []
        self.links: dict[pathlib.Path, str] = {}
        self.left_out: list[pathlib.Path] = []
        with blaming(path):
            if path.is_dir():
                self.weights = _weights_in(path)
                self._list(path)
        with blaming(self.weights):
            self.kind = recognise(self.weights)
            shards = read_index(self.weights)[1] if self.kind == ".json" else []
        rival = rival_of(self.weights.name)
        if self.kind == "orbax":
            self.parts = [path / file for file in self.files if self.is_rewritten(file)]
        elif pathlib.Path(rival) in self.files and rival not in shards:
            raise WeightFileError(
                f"{path}: it holds both {rival} and the shards of {self.weights.name}, and loaders "
                "differ on which to take. Move the stale one away, or name the one to convert."
            )
        else:
            self.parts = [*map(self.weights.with_name, shards), self.weights]
        inner = (*self.folders, *self.files, *self.left_out)
        self.paths = [path, *self.parts, *(path / each for each in inner)]

    def is_rewritten(self, path: pathlib.Path) -> bool:
        if self.kind == "orbax":
            return _is_written_by_orbax(self.path, path)
        return self.weights.parent / path in self.parts

    def copy_others(self, target: pathlib.Path) -> list[pathlib.Path]:
        """Copies what is not rewritten, and returns the files and links among it."""
        folders, files, links = (
            [path for path in paths if not self.is_rewritten(path)]
            for paths in (self.folders, self.files, self.links)
        )
        for path in folders:
            (target / path).mkdir(exist_ok=True)
        for path in files:
            shutil.copyfile(self.path / path, target / path)
        for path in links:
            (target / path).symlink_to(self.links[path])
        return files + links

    def _list(self, root: pathlib.Path) -> None:
        """Enters each folder once, under its own name if it has one here, so links may loop."""
        entered: dict[pathlib.Path, pathlib.Path] = {}
        waiting = collections.deque([pathlib.Path()])
        while waiting:
            folder = waiting.popleft()
            real = (root / folder).resolve()
            if real in entered:
                self.links[folder] = os.path.relpath(root / entered[real], root / folder.parent)
                continue
            if real in root.resolve().parents:
                raise WeightFileError(
                    f"its link {folder} leads to a folder that holds it. Remove it."
                )
            entered[real] = folder
            self.folders += [folder] if folder.parts else []
            for entry in sorted((root / folder).iterdir()):
                path = folder / entry.name
                if entry.is_file():
                    self.files.append(path)
                elif not entry.exists():
                    self.links[path] = os.readlink(entry)
                elif not entry.is_dir() or entry.name.startswith("."):
                    self.left_out.append(path)
                else:
                    (waiting.append if entry.is_symlink() else waiting.appendleft)(path)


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


def read_index(path: pathlib.Path) -> tuple[dict[str, Any], list[str]]:
    """A safetensors index, as Hugging Face's libraries write it, and the names of its shards."""
    try:
        index = json.loads(path.read_bytes())
        names = list(index["weight_map"].values())
    except (ValueError, RecursionError, KeyError, TypeError, AttributeError):
        raise WeightFileError("it is not a safetensors index, with a weight_map.") from None
    for name in names:
        is_name = isinstance(name, str) and 0 < len(name) <= _MAX_FILE_NAME and name.isprintable()
        if not is_name or pathlib.Path(name).name != name or name == "..":
            shown = reprlib.repr(name)
            raise WeightFileError(f"its shard {shown} is not the name of a file beside it.")
    if not names:
        raise WeightFileError("it lists no tensors.")
    return index, sorted(set(names))


def rival_of(name: str) -> str:
    """The index that stands for the same model as a weights file, or the file for an index."""
    return name.removesuffix(_INDEX) if name.endswith(_INDEX) else name + _INDEX


def _is_written_by_orbax(checkpoint: pathlib.Path, path: pathlib.Path) -> bool:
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
    if is_mark or _is_written_by_orbax(checkpoint, pathlib.Path(name)):
        return True
    is_step = not (checkpoint / "_METADATA").exists()
    held = {path.name for path in (checkpoint / name).glob("*")} - {"commit_success.txt"}
    is_pytree = "_METADATA" in held and "_CHECKPOINT_METADATA" not in held
    return is_step and (is_pytree or held in ({"metadata"}, {"metrics"}))


def _weights_in(folder: pathlib.Path) -> pathlib.Path:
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
