"""Rewriting a file that `flax.serialization` saved."""

import pathlib

import msgpack
import numpy as np
from flax import serialization

from mpjax._policy.non_weights import MAX_NAME_PARTS
from mpjax._tools.weights.conversion import Conversion
from mpjax._tools.weights.tensors import Spec, WeightFileError, leaves_by_name, with_subtrees


def rewrite(source: pathlib.Path, target: pathlib.Path, conversion: Conversion) -> None:
    """Converts `source` into `target`. The format has no index, so it is read whole."""
    try:
        tree = serialization.msgpack_restore(source.read_bytes())
        slots = [
            leaf for leaf in leaves_by_name(tree) if isinstance(leaf[1], np.ndarray | np.generic)
        ]
    except msgpack.ExtraData:
        raise WeightFileError("it is neither a safetensors nor a Flax msgpack file.") from None
    except (MemoryError, OSError, WeightFileError):
        raise
    except Exception as error:  # Flax checks nothing, so damage can surface as any error.
        raise WeightFileError(_explain(error)) from None
    if not slots:
        raise WeightFileError("it is a msgpack file, but holds no Flax arrays.")
    arrays = dict(slots)
    if len(set(map("/".join, arrays))) < len(slots):
        raise WeightFileError("two of its arrays have the same path.")
    changes = conversion.plan({name: Spec(x.shape, x.dtype) for name, x in slots})
    new = {each.name: each.subtree(conversion.apply(each, arrays.__getitem__)) for each in changes}
    tree = with_subtrees(tree, new)
    del slots, arrays  # Serializing makes a copy of its own.
    target.write_bytes(serialization.msgpack_serialize(tree, in_place=True))


def _explain(error: Exception) -> str:
    if isinstance(error, RecursionError | msgpack.StackError):
        return f"it is nested too deep: the limit is {MAX_NAME_PARTS} levels."
    detail = str(error)[:200] or type(error).__name__
    if "incomplete input" in detail or "exceeds max_" in detail:
        return "it is truncated, or claims sizes beyond its own: the msgpack data ends early."
    return f"it is damaged, or not a Flax msgpack file ({detail})."
