"""Rewriting a safetensors file as a stream.

The safetensors package writes only from tensors that are all in memory, so this reads and writes
the format itself: the header's length in 8 bytes, a JSON header, then the tensors with no gaps.
"""

import json
import math
import os
from typing import Any, BinaryIO, NamedTuple

import ml_dtypes
import numpy as np

from mpjax._tools.weights.conversion import Conversion, WeightFileError

PIECE_BYTES = 1 << 24
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
_FLOATS = {
    "F64": np.dtype("<f8"),
    "F32": np.dtype("<f4"),
    "F16": np.dtype("<f2"),
    "BF16": np.dtype(ml_dtypes.bfloat16),
}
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


def rewrite(source: BinaryIO, target: BinaryIO, conversion: Conversion) -> None:
    """Converts `source` into `target`, holding no more than a piece of one tensor at a time."""
    tensors, metadata = _read_header(source)
    data_start = source.tell()
    conversion.select({tensor.name: _FLOATS.get(tensor.code) for tensor in tensors})
    new_code = next(code for code, dtype in _FLOATS.items() if dtype == conversion.dtype)
    codes = {t.name: new_code if t.name in conversion.converted else t.code for t in tensors}
    # Widest first, so that a reader which maps the file finds every tensor aligned.
    tensors.sort(key=lambda tensor: -_BITS[codes[tensor.name]])
    _write_header(target, tensors, codes, metadata)

    done, total = 0, sum(tensor.end - tensor.start for tensor in tensors)
    for tensor in tensors:
        source.seek(data_start + tensor.start)
        for offset in range(tensor.start, tensor.end, PIECE_BYTES):
            length = min(PIECE_BYTES, tensor.end - offset)
            piece = source.read(length)
            if len(piece) != length:
                raise WeightFileError(f"it was truncated while {tensor.name!r} was being read.")
            if tensor.name in conversion.converted:
                values = np.frombuffer(piece, _FLOATS[tensor.code])
                piece = conversion.cast(tensor.name, values).tobytes()
            target.write(piece)
            done += length
            conversion.on_progress(done, total)


def _read_header(source: BinaryIO) -> tuple[list[_Tensor], Any]:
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
    return tensors, metadata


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
    target: BinaryIO, tensors: list[_Tensor], codes: dict[str, str], metadata: Any
) -> None:
    header = {} if metadata is None else {"__metadata__": metadata}
    start = 0
    for tensor in tensors:
        code = codes[tensor.name]
        end = start + math.prod(tensor.shape) * _BITS[code] // 8
        header[tensor.name] = {"dtype": code, "shape": tensor.shape, "data_offsets": [start, end]}
        start = end
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)
    target.write(len(encoded).to_bytes(8, "little") + encoded)
