"""Rewriting a file that `flax.serialization` saved."""

from collections.abc import Iterator
from typing import Any, BinaryIO

import msgpack
import numpy as np
from flax import serialization

from mpjax._tools.weights.conversion import Conversion, WeightFileError


def rewrite(source: BinaryIO, target: BinaryIO, conversion: Conversion) -> None:
    """Converts `source` into `target`. The format has no index, so it is read whole."""
    try:
        tree = serialization.msgpack_restore(source.read())
        slots = list(_array_slots(tree, ""))
    except msgpack.ExtraData:
        raise WeightFileError("it is neither a safetensors nor a Flax msgpack file.") from None
    except (MemoryError, OSError):
        raise
    except Exception as error:  # Flax checks nothing, so damage can surface as any error.
        raise WeightFileError(_explain(error)) from None
    if not slots:
        raise WeightFileError("it is a msgpack file, but holds no Flax arrays.")
    dtypes = {name: parent[key].dtype for name, parent, key in slots}
    if len(dtypes) < len(slots):
        raise WeightFileError("two of its arrays have the same path.")
    conversion.select(dtypes)
    done, total = 0, sum(parent[key].nbytes for _, parent, key in slots)
    for name, parent, key in slots:
        done += parent[key].nbytes
        if name in conversion.converted:
            parent[key] = conversion.cast(name, parent[key])
        conversion.on_progress(done, total)
    target.write(serialization.msgpack_serialize(tree, in_place=True))


def _array_slots(node: Any, prefix: str) -> Iterator[tuple[str, Any, Any]]:
    """Each array's name, container and key. `jax.tree` would sort the keys, or fail to."""
    if not isinstance(node, (dict, list)):
        return
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        if isinstance(child, (np.ndarray, np.generic)):
            yield f"{prefix}{key}", node, key
        else:
            yield from _array_slots(child, f"{prefix}{key}/")


def _explain(error: Exception) -> str:
    detail = str(error)[:200] or type(error).__name__
    if "incomplete input" in detail or "exceeds max_" in detail:
        return "it is truncated, or claims sizes beyond its own: the msgpack data ends early."
    return f"it is damaged, or not a Flax msgpack file ({detail})."
