"""Reading and writing a safetensors file, or shards with their index, as a stream.

The safetensors package reads and checks each header. It gives NumPy no fp8 tensor, and writes only
tensors that are all in memory, so their bytes are copied here, a piece at a time.
"""

import collections
import functools
import json
import math
import pathlib
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, BinaryIO, NamedTuple

import ml_dtypes
import numpy as np

from mpjax._tools.weights.conversion import Conversion
from mpjax._tools.weights.source import read_index, recognise
from mpjax._tools.weights.tensors import Change, Name, Spec, Tensors, WeightFileError, blaming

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
    **{
        f"{kind}{8 * size}": np.dtype(f"<{kind.lower()}{size}")
        for kind in "IU"
        for size in (1, 2, 4, 8)
    },
    "C64": np.dtype("<c8"),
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


class _File(NamedTuple):
    """A checked header. The tensors fill the end of the file, in this order."""

    path: pathlib.Path
    tensors: dict[str, _Entry]
    metadata: dict[str, str] | None


def _read_header(path: pathlib.Path) -> _File:
    import safetensors  # No other command needs it.

    try:
        with safetensors.safe_open(path, "numpy") as file:
            slices = {name: file.get_slice(name) for name in file.offset_keys()}
            tensors = {name: _Entry(x.get_dtype(), x.get_shape()) for name, x in slices.items()}
            return _File(path, tensors, file.metadata())
    except safetensors.SafetensorError as error:
        raise WeightFileError(f"it is truncated or damaged. {str(error)[:200]}") from None


def read(source: pathlib.Path) -> Tensors:
    """The tensors of a file, or of an index's shards."""
    reader = _Reader(_files_of(source))
    for label, entry in reader.entries.items():
        if entry.code not in _DTYPES:
            raise WeightFileError(f"{label!r} is in {entry.code}, which only safetensors holds.")
    return Tensors(reader.specs, lambda _: reader.read, separator=reader.separator)


def rewrite(source: pathlib.Path, target: pathlib.Path, conversion: Conversion) -> None:
    """Converts a file, or all the shards of an index, into one file."""
    _rewrite({target: _files_of(source)}, conversion)


def save(
    target: pathlib.Path, specs: Mapping[Name, Spec], values: Iterable[tuple[Name, np.ndarray]]
) -> None:
    separator = _separator(key for name in specs for key in name)
    entries: dict[str, _Entry] = {}
    for name, spec in specs.items():
        if (label := separator.join(name)) in entries or label == "__metadata__":
            raise WeightFileError(f"two of its entries would have the name {label!r}.")
        if spec.dtype not in _CODES:
            raise WeightFileError(f"{label!r} is in {spec.dtype}, which safetensors lacks.")
        entries[label] = _Entry(_CODES[spec.dtype], spec.shape)
    with target.open("wb") as writer:
        starts = _write_header(writer, entries, None)
        for name, value in values:
            _write_at(writer, starts[separator.join(name)], value)


def _files_of(source: pathlib.Path) -> list[_File]:
    is_index = recognise(source) == ".json"
    return list(_read_shards(source)[1].values()) if is_index else [_read_header(source)]


def _read_shards(source: pathlib.Path) -> tuple[dict[str, Any], dict[str, _File]]:
    (index, names), shards = read_index(source), {}
    for name in names:
        with blaming(f"its shard {name}"):
            if recognise(source.with_name(name)) != ".safetensors":
                raise WeightFileError("it is not a safetensors file.")
            shards[name] = _read_header(source.with_name(name))
    held = {(tensor, name) for name, shard in shards.items() for tensor in shard.tensors}
    if faults := held ^ set(index["weight_map"].items()):
        tensor, name = min(faults)
        raise WeightFileError(
            f"it and its shard {name} disagree on whether that holds {tensor[:200]!r}."
        )
    return index, shards


def rewrite_shards(source: pathlib.Path, target: pathlib.Path, conversion: Conversion) -> None:
    """Both are indices. Each tensor stays in the shard of the same name."""
    index, shards = _read_shards(source)
    written = _rewrite({target.with_name(name): [x] for name, x in shards.items()}, conversion)
    homes = {label: path.name for path, entries in written.items() for label in entries}
    size = sum(entry.spec.nbytes for entries in written.values() for entry in entries.values())
    metadata = index.get("metadata")
    metadata = {**(metadata if isinstance(metadata, dict) else {}), "total_size": size}
    index |= {"metadata": metadata, "weight_map": dict(sorted(homes.items()))}
    target.write_text(json.dumps(index, indent=2) + "\n")


def _separator(words: Iterable[str]) -> str:
    return "/" if any("/" in word for word in words) else "."


class _Reader:
    """The tensors of one checkpoint's files."""

    def __init__(self, files: Sequence[_File]) -> None:
        self.entries = {label: entry for file in files for label, entry in file.tensors.items()}
        self.separator = _separator(self.entries)
        self.specs: dict[Name, Spec] = {}
        self._places: dict[Name, tuple[pathlib.Path, int]] = {}
        for path, tensors, _ in files:
            offset = path.stat().st_size - sum(entry.spec.nbytes for entry in tensors.values())
            for label, entry in tensors.items():
                name = tuple(label.split(self.separator))
                self._places[name], self.specs[name] = (path, offset), entry.spec
                offset += entry.spec.nbytes

    def read_piece(self, name: Name, start: int, size: int) -> np.ndarray:
        path, offset = self._places[name]
        data = np.fromfile(path, np.uint8, size, offset=offset + start)
        if len(data) != size:
            raise WeightFileError("it was truncated while it was being read.")
        return data.view(self.specs[name].dtype)

    def read(self, name: Name) -> np.ndarray:
        return self.read_piece(name, 0, self.specs[name].nbytes).reshape(self.specs[name].shape)


def _rewrite(
    files: Mapping[pathlib.Path, Sequence[_File]], conversion: Conversion
) -> dict[pathlib.Path, dict[str, _Entry]]:
    """Converts each group of one checkpoint's files into its key, and returns what each holds."""
    reader = _Reader([file for group in files.values() for file in group])
    specs, separator = reader.specs, reader.separator

    def write(change: Change, starts: list[int], writer: BinaryIO) -> None:
        if not change.is_piecewise:
            for start, values in zip(starts, conversion.apply(change, reader.read), strict=True):
                _write_at(writer, start, values)
            return
        writer.seek(starts[0])
        size = specs[change.inputs[0]].nbytes
        for start in range(0, size, PIECE_BYTES):
            count = min(PIECE_BYTES, size - start)
            (piece,) = change.compute(functools.partial(reader.read_piece, start=start, size=count))
            writer.write(piece.tobytes())
            conversion.advance(count)

    changes = {separator.join(each.inputs[0]): each for each in conversion.plan(specs, separator)}
    written = {}
    for target, group in files.items():
        own = [changes[label] for file in group for label in file.tensors if label in changes]
        written[target] = entries = {
            # What keeps its spec keeps its entry, whose dtype NumPy may lack.
            (label := separator.join(name)): reader.entries[label]
            if specs.get(name) == spec
            else _Entry(_CODES[spec.dtype], spec.shape)
            for change in own
            for name, spec in change.outputs.items()
        }
        notes = [file.metadata for file in group if file.metadata is not None]
        metadata = dict(collections.ChainMap(*notes)) if notes else None
        with target.open("wb") as writer:
            starts = _write_header(writer, entries, metadata)
            for change in own:
                write(change, [starts[separator.join(name)] for name in change.outputs], writer)
    return written


def _write_at(writer: BinaryIO, start: int, values: np.ndarray) -> None:
    writer.seek(start)
    writer.write(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)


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
