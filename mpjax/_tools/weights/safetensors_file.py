"""Rewriting a safetensors file, or shards with their index, as a stream.

The safetensors package reads and checks each header. It gives NumPy no fp8 tensor, and writes only
tensors that are all in memory, so their bytes are copied here, a piece at a time.
"""

import functools
import json
import math
import pathlib
import re
from collections.abc import Mapping, Sequence
from typing import BinaryIO, NamedTuple

import ml_dtypes
import numpy as np

from mpjax._tools.weights.conversion import Conversion
from mpjax._tools.weights.source import read_index, recognise
from mpjax._tools.weights.tensors import Change, Name, Spec, WeightFileError, blaming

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


def rewrite(source: pathlib.Path, target: pathlib.Path, conversion: Conversion) -> None:
    _rewrite({target: _read_header(source)}, conversion)


def rewrite_shards(source: pathlib.Path, target: pathlib.Path, conversion: Conversion) -> None:
    """Both are indices. Each tensor stays in the shard of the same name."""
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
    written = _rewrite({target.with_name(name): file for name, file in shards.items()}, conversion)
    homes = {label: path.name for path, entries in written.items() for label in entries}
    size = sum(entry.spec.nbytes for entries in written.values() for entry in entries.values())
    metadata = index.get("metadata")
    metadata = {**(metadata if isinstance(metadata, dict) else {}), "total_size": size}
    index |= {"metadata": metadata, "weight_map": dict(sorted(homes.items()))}
    target.write_text(json.dumps(index, indent=2) + "\n")


def _rewrite(
    files: Mapping[pathlib.Path, _File], conversion: Conversion
) -> dict[pathlib.Path, dict[str, _Entry]]:
    """Converts each file of one checkpoint into its key, and returns what each now holds."""
    separator = "/" if any("/" in label for f in files.values() for label in f.tensors) else "."
    places, specs = {}, {}
    for path, tensors, _ in files.values():
        offset = path.stat().st_size - sum(entry.spec.nbytes for entry in tensors.values())
        for label, entry in tensors.items():
            name = tuple(label.split(separator))
            places[name], specs[name] = (path, offset), entry.spec
            offset += entry.spec.nbytes

    def read_piece(name: Name, start: int, size: int) -> np.ndarray:
        path, offset = places[name]
        data = np.fromfile(path, np.uint8, size, offset=offset + start)
        if len(data) != size:
            raise WeightFileError("it was truncated while it was being read.")
        return data.view(specs[name].dtype)

    def read(name: Name) -> np.ndarray:
        return read_piece(name, 0, specs[name].nbytes).reshape(specs[name].shape)

    def write(change: Change, starts: list[int], writer: BinaryIO) -> None:
        if not change.is_piecewise:
            for start, values in zip(starts, conversion.apply(change, read), strict=True):
                writer.seek(start)
                writer.write(values.reshape(-1).view(np.uint8).data)
            return
        writer.seek(starts[0])
        size = specs[change.inputs[0]].nbytes
        for start in range(0, size, PIECE_BYTES):
            count = min(PIECE_BYTES, size - start)
            (piece,) = change.compute(functools.partial(read_piece, start=start, size=count))
            writer.write(piece.tobytes())
            conversion.advance(count)

    changes = {separator.join(each.inputs[0]): each for each in conversion.plan(specs, separator)}
    written = {}
    for target, (_, tensors, metadata) in files.items():
        own = [changes[label] for label in tensors if label in changes]
        written[target] = entries = {
            # What keeps its spec keeps its entry, whose dtype NumPy may lack.
            (label := separator.join(name)): tensors[label]
            if specs.get(name) == spec
            else _Entry(_CODES[spec.dtype], spec.shape)
            for change in own
            for name, spec in change.outputs.items()
        }
        with target.open("wb") as writer:
            starts = _write_header(writer, entries, metadata)
            for change in own:
                write(change, [starts[separator.join(name)] for name in change.outputs], writer)
    return written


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
