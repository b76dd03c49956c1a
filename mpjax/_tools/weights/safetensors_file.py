"""Rewriting safetensors files as a stream.

The safetensors package reads and checks each header. It gives NumPy no fp8 tensor, and writes only
tensors that are all in memory, so their bytes are copied here, a piece at a time.
"""

import json
import math
import pathlib
import re
from collections.abc import Sequence
from typing import BinaryIO, NamedTuple

import ml_dtypes
import numpy as np

from mpjax._tools.weights.conversion import Conversion
from mpjax._tools.weights.tensors import Name, Spec, WeightFileError

PIECE_BYTES = 1 << 24
# Those that a conversion reads, writes or names. All others are copied as bytes.
_DTYPES = {
    "F64": np.dtype("<f8"),
    "F32": np.dtype("<f4"),
    "F16": np.dtype("<f2"),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E4M3FNUZ": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "F8_E5M2FNUZ": np.dtype(ml_dtypes.float8_e5m2fnuz),
    "I16": np.dtype("<i2"),
    "I8": np.dtype("i1"),
    "U8": np.dtype("u1"),
    "BOOL": np.dtype(bool),
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


class _Entry(NamedTuple):
    code: str
    shape: Sequence[int]

    @property
    def bits(self) -> int:
        """The first number in a dtype's code. BOOL has none."""
        return int([*re.findall(r"\d+", self.code), 8][0])

    @property
    def spec(self) -> Spec:
        if self.code in _DTYPES:
            return Spec(tuple(self.shape), _DTYPES[self.code])
        size = max(self.bits // 8, 1)
        return Spec((math.prod(self.shape) * self.bits // (8 * size),), np.dtype(f"u{size}"))


class File(NamedTuple):
    """A checked header. The tensors fill the end of the file, in this order."""

    path: pathlib.Path
    tensors: dict[str, _Entry]
    metadata: dict[str, str] | None


def read_header(path: pathlib.Path) -> File:
    import safetensors  # No other command needs it.

    try:
        with safetensors.safe_open(path, "numpy") as file:
            slices = {name: file.get_slice(name) for name in file.offset_keys()}
            tensors = {name: _Entry(x.get_dtype(), x.get_shape()) for name, x in slices.items()}
            return File(path, tensors, file.metadata())
    except safetensors.SafetensorError as error:
        raise WeightFileError(f"it is truncated or damaged. {str(error)[:200]}") from None


def rewrite(source: pathlib.Path, target: pathlib.Path, conversion: Conversion) -> None:
    file = read_header(source)
    Rewriter([file], conversion).write(file, target)


class Rewriter:
    """Converts the files of one checkpoint."""

    def __init__(self, files: Sequence[File], conversion: Conversion) -> None:
        self._conversion = conversion
        self._separator = "/" if any("/" in name for f in files for name in f.tensors) else "."
        self._places, self._specs = {}, {}
        for path, tensors, _ in files:
            start = path.stat().st_size - sum(entry.spec.nbytes for entry in tensors.values())
            for label, entry in tensors.items():
                name = self._name(label)
                self._places[name], self._specs[name] = (path, start), entry.spec
                start += entry.spec.nbytes
        changes = conversion.plan(self._specs, self._separator)
        self._changes = {name: change for change in changes for name in change.inputs}

    def write(self, file: File, target: pathlib.Path) -> dict[str, int]:
        """Returns the size of each tensor that it wrote."""
        jobs: dict[Name, dict[str, _Entry]] = {}
        for label, entry in file.tensors.items():
            name = self._name(label)
            if (change := self._changes.get(name)) is None:
                jobs[name] = {label: entry}
            elif name == change.inputs[0]:
                jobs[name] = {
                    self._separator.join(output): _Entry(_CODES[spec.dtype], spec.shape)
                    for output, spec in change.outputs.items()
                }
        entries = {label: entry for outputs in jobs.values() for label, entry in outputs.items()}
        with target.open("wb") as writer:
            starts = _write_header(writer, entries, file.metadata)
            for name, outputs in jobs.items():
                self._write_tensors(name, [starts[label] for label in outputs], writer)
        return {label: entry.spec.nbytes for label, entry in entries.items()}

    def _name(self, label: str) -> Name:
        return tuple(label.split(self._separator))

    def _write_tensors(self, name: Name, starts: list[int], writer: BinaryIO) -> None:
        change, spec = self._changes.get(name), self._specs[name]
        if change and not change.is_cast:
            for start, values in zip(starts, change.compute(self._read), strict=True):
                writer.seek(start)
                writer.write(values.reshape(-1).view(np.uint8).data)
            self._conversion.advance(sum(self._specs[each].nbytes for each in change.inputs))
            return
        writer.seek(starts[0])
        for start in range(0, spec.nbytes, PIECE_BYTES):
            piece = self._read_piece(name, start, min(PIECE_BYTES, spec.nbytes - start))
            writer.write((self._conversion.cast(name, piece) if change else piece).tobytes())
            self._conversion.advance(piece.nbytes)

    def _read(self, name: Name) -> np.ndarray:
        return self._read_piece(name, 0, self._specs[name].nbytes).reshape(self._specs[name].shape)

    def _read_piece(self, name: Name, start: int, size: int) -> np.ndarray:
        path, offset = self._places[name]
        data = np.fromfile(path, np.uint8, size, offset=offset + start)
        if len(data) != size:
            raise WeightFileError("it was truncated while it was being read.")
        return data.view(self._specs[name].dtype)


def _write_header(
    writer: BinaryIO, entries: dict[str, _Entry], metadata: dict[str, str] | None
) -> dict[str, int]:
    """Returns where each tensor starts in the file."""
    header: dict = {} if metadata is None else {"__metadata__": dict(sorted(metadata.items()))}
    end, starts = 0, {}
    # Widest first, so that a reader which maps the file finds every tensor aligned.
    for name, entry in sorted(entries.items(), key=lambda item: -item[1].bits):
        starts[name], end = end, end + entry.spec.nbytes
        header[name] = {
            "dtype": entry.code,
            "shape": entry.shape,
            "data_offsets": [starts[name], end],
        }
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)
    offset = writer.write(len(encoded).to_bytes(8, "little") + encoded)
    return {name: offset + start for name, start in starts.items()}
