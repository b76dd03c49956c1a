"""Rewriting a safetensors file as a stream.

The safetensors package writes only from tensors that are all in memory, so this reads and writes
the format itself: the header's length in 8 bytes, a JSON header, then the tensors with no gaps.
"""

import json
import math
import os
from collections.abc import Sequence
from typing import Any, BinaryIO, NamedTuple

import ml_dtypes
import numpy as np

from mpjax._tools.weights.conversion import Conversion
from mpjax._tools.weights.tensors import Change, Name, Spec, WeightFileError

PIECE_BYTES = 1 << 24
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
# Those that a conversion reads or writes, and bool. All others are copied as bytes.
_DTYPES = {
    "F64": np.dtype("<f8"),
    "F32": np.dtype("<f4"),
    "F16": np.dtype("<f2"),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "I16": np.dtype("<i2"),
    "I8": np.dtype("i1"),
    "U8": np.dtype("u1"),
    "BOOL": np.dtype(bool),
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_BITS = {
    **dict.fromkeys(("F64", "I64", "U64", "C64"), 64),
    **dict.fromkeys(("F32", "I32", "U32"), 32),
    **dict.fromkeys(("F16", "BF16", "I16", "U16"), 16),
    **dict.fromkeys(("BOOL", "I8", "U8", "F8_E4M3", "F8_E5M2", "F8_E8M0"), 8),
    **dict.fromkeys(("F8_E4M3FNUZ", "F8_E5M2FNUZ"), 8),
    **dict.fromkeys(("F6_E2M3", "F6_E3M2"), 6),
    "F4": 4,
}


class _Tensor(NamedTuple):
    start: int
    end: int
    name: str
    code: str
    shape: list[int]

    @property
    def spec(self) -> Spec:
        if self.code in _DTYPES:
            return Spec(tuple(self.shape), _DTYPES[self.code])
        size = max(_BITS[self.code] // 8, 1)
        return Spec(((self.end - self.start) // size,), np.dtype(f"u{size}"))


class File(NamedTuple):
    """An open file whose header is read and checked."""

    reader: BinaryIO
    data_start: int
    tensors: list[_Tensor]
    metadata: Any


def rewrite(source: BinaryIO, target: BinaryIO, conversion: Conversion) -> None:
    file = read_header(source)
    Rewriter([file], conversion).write(file, target)


class Rewriter:
    """Converts the files of one checkpoint. It casts and copies a piece of a tensor at a time."""

    def __init__(self, files: Sequence[File], conversion: Conversion) -> None:
        self._conversion = conversion
        self._separator = "/" if any("/" in t.name for f in files for t in f.tensors) else "."
        self._places = {self._name(t): (file, t) for file in files for t in file.tensors}
        specs = {name: tensor.spec for name, (_, tensor) in self._places.items()}
        changes = conversion.plan(specs, self._separator)
        self._changes = {name: change for change in changes for name in change.inputs}

    def write(self, file: File, target: BinaryIO) -> dict[str, int]:
        """Returns the size of each tensor that it wrote."""
        jobs: list[tuple[Name, Change | None]] = []
        entries = {}
        for tensor in file.tensors:
            name = self._name(tensor)
            if (change := self._changes.get(name)) is None:
                entries[tensor.name] = tensor.code, tensor.shape
            elif name == change.inputs[0]:
                for output, spec in change.outputs.items():
                    entries[self._separator.join(output)] = _CODES[spec.dtype], list(spec.shape)
            else:
                continue
            jobs.append((name, change))
        spans = _write_header(target, entries, file.metadata)
        for name, change in jobs:
            starts = [
                spans[self._separator.join(n)].start for n in (change.outputs if change else [name])
            ]
            if change is None or change.is_cast:
                target.seek(starts[0])
                self._stream(name, target, is_cast=change is not None)
                continue
            for start, values in zip(starts, change.compute(self._read), strict=True):
                target.seek(start)
                target.write(values.reshape(-1).view(np.uint8).data)
            self._conversion.advance(sum(self._places[n][1].spec.nbytes for n in change.inputs))
        return {name: len(span) for name, span in spans.items()}

    def _name(self, tensor: _Tensor) -> Name:
        return tuple(tensor.name.split(self._separator))

    def _stream(self, name: Name, target: BinaryIO, *, is_cast: bool) -> None:
        file, tensor = self._places[name]
        for start in range(tensor.start, tensor.end, PIECE_BYTES):
            end = min(start + PIECE_BYTES, tensor.end)
            piece = _read_bytes(file, tensor._replace(start=start, end=end))
            if is_cast:
                piece = self._conversion.cast(
                    name, np.frombuffer(piece, tensor.spec.dtype)
                ).tobytes()
            target.write(piece)
            self._conversion.advance(end - start)

    def _read(self, name: Name) -> np.ndarray:
        file, tensor = self._places[name]
        return np.frombuffer(_read_bytes(file, tensor), tensor.spec.dtype).reshape(tensor.shape)


def _read_bytes(file: File, tensor: _Tensor) -> bytes:
    file.reader.seek(file.data_start + tensor.start)
    data = file.reader.read(tensor.end - tensor.start)
    if len(data) != tensor.end - tensor.start:
        raise WeightFileError(f"it was truncated while {tensor.name!r} was being read.")
    return data


def read_header(source: BinaryIO) -> File:
    size = source.seek(0, os.SEEK_END)
    source.seek(0)
    length = int.from_bytes(source.read(8), "little")
    if length > _MAX_HEADER_BYTES:
        raise WeightFileError(f"its header claims an absurd size, {length:,} bytes.")
    if 8 + length > size:
        raise WeightFileError(f"it is truncated: {size:,} bytes, within a header of {length:,}.")
    try:
        header = json.loads(source.read(length).decode(), object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError):
        raise WeightFileError("its safetensors header is damaged: it is not JSON.") from None
    if not isinstance(header, dict):
        raise WeightFileError("its safetensors header is damaged: it lists no tensors.")
    metadata = header.pop("__metadata__", None)
    tensors = sorted(_read_entry(name, entry) for name, entry in header.items())
    end = 0
    for tensor in tensors:
        if tensor.start != end:
            raise WeightFileError(f"its header leaves a gap or an overlap at {tensor.name!r}.")
        end = tensor.end
    held = size - 8 - length
    if end != held:
        fault = "it is truncated" if end > held else "it has bytes after its last tensor"
        raise WeightFileError(f"{fault}: the header claims {end:,} bytes of data, of {held:,}.")
    return File(source, 8 + length, tensors, metadata)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        raise WeightFileError("its header holds one name twice.")
    return mapping


def _read_entry(name: str, entry: Any) -> _Tensor:
    match entry:
        case {"dtype": str(code), "shape": list(shape), "data_offsets": [start, end]} if all(
            type(number) is int and 0 <= number < 2**64 for number in (*shape, start, end)
        ):
            if code not in _BITS:
                raise WeightFileError(f"{name!r} has the unknown dtype {code!r}.")
            if len(shape) > 64 or math.prod(shape) * _BITS[code] != 8 * (end - start):
                raise WeightFileError(
                    f"its header claims a size for {name!r}, {code} of shape {shape[:64]}, "
                    f"that is not the {end - start:,} bytes given to it."
                )
            return _Tensor(start, end, name, code, shape)
    raise WeightFileError(f"its header has no valid dtype, shape and offsets for {name!r}.")


def _write_header(
    target: BinaryIO, entries: dict[str, tuple[str, list[int]]], metadata: Any
) -> dict[str, range]:
    """Returns the place of each tensor in the file."""
    header = {} if metadata is None else {"__metadata__": metadata}
    start, spans = 0, {}
    # Widest first, so that a reader which maps the file finds every tensor aligned.
    for name, (code, shape) in sorted(entries.items(), key=lambda entry: -_BITS[entry[1][0]]):
        end = start + math.prod(shape) * _BITS[code] // 8
        header[name] = {"dtype": code, "shape": shape, "data_offsets": [start, end]}
        start, spans[name] = end, (start, end)
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)
    offset = target.write(len(encoded).to_bytes(8, "little") + encoded)
    return {name: range(offset + start, offset + end) for name, (start, end) in spans.items()}
