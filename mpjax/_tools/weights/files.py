"""Recognising a file of weights, and writing its conversion whole or not at all."""

import contextlib
import os
import pathlib
import secrets
from collections.abc import Iterator
from typing import BinaryIO

from mpjax._tools.weights import msgpack_file, safetensors_file
from mpjax._tools.weights.conversion import Conversion, WeightFileError

_REWRITERS = {".safetensors": safetensors_file.rewrite, ".msgpack": msgpack_file.rewrite}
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


def convert_file(source: pathlib.Path, target: pathlib.Path, conversion: Conversion) -> None:
    """Writes `source`, converted, to `target`.

    Raises:
        WeightFileError: With the name of the file at fault and the cause. `target` is untouched.
    """
    with _blaming(source):
        if source.is_dir():
            raise WeightFileError("it is a folder. Name a safetensors or Flax msgpack file.")
        if source.exists() and not source.is_file():
            raise WeightFileError("it is not a regular file. Save it to one first.")
        with source.open("rb") as reader:
            kind = _recognise(reader.read(16), source.suffix.lower())
    with _blaming(target):
        _check_target(source, target, kind)
    # From here an OSError is far more likely to be a full disk than an unreadable input.
    with (
        _blaming(target, OSError),
        source.open("rb") as reader,
        _replacing(target) as writer,
        _blaming(source, (WeightFileError, MemoryError)),
    ):
        _REWRITERS[kind](reader, writer, conversion)


def _recognise(head: bytes, suffix: str) -> str:
    """Goes by content. The first bytes of safetensors are a length, which can mimic any magic."""
    if not head:
        raise WeightFileError("it is empty.")
    opens_json = head[8:9] == b"{"
    if opens_json and head[4:8] == bytes(4):
        return ".safetensors"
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


def _check_target(source: pathlib.Path, target: pathlib.Path, kind: str) -> None:
    if target.exists() and target.samefile(source):
        raise WeightFileError("it is the input, which is never overwritten. Name a new file.")
    if target.exists() and not target.is_file():
        raise WeightFileError("it is not a regular file. Name the file to write.")
    if target.suffix.lower() in _REWRITERS.keys() - {kind}:
        raise WeightFileError(f"the input is a {kind} file and stays one. End the name in {kind}.")


@contextlib.contextmanager
def _replacing(target: pathlib.Path) -> Iterator[BinaryIO]:
    """A new file that takes `target`'s place once it is complete and on disk."""
    target = target.resolve()
    partial = target.with_name(f".mpjax-{secrets.token_hex(6)}.partial")
    try:
        with partial.open("xb") as writer:
            if target.exists():
                partial.chmod(target.stat().st_mode)
            yield writer
            writer.flush()
            os.fsync(writer.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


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
