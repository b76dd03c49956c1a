"""Reading and writing the files of `flax.serialization`."""

import pathlib
from collections.abc import Iterable, Mapping
from typing import Any

import msgpack
import numpy as np
from flax import serialization
from flax.traverse_util import unflatten_dict

from mpjax._policy.non_weights import MAX_NAME_PARTS
from mpjax._tools.weights.conversion import Conversion
from mpjax._tools.weights.tensors import (
    Name,
    Spec,
    Tensors,
    WeightFileError,
    leaves_by_name,
    with_subtrees,
)


def read(source: pathlib.Path) -> Tensors:
    return _read(source)[1]


def rewrite(source: pathlib.Path, target: pathlib.Path, conversion: Conversion) -> None:
    tree, tensors = _read(source)
    read = tensors.fetch(())
    changes = conversion.plan(tensors.specs)
    tree = with_subtrees(tree, {c.name: c.subtree(conversion.apply(c, read)) for c in changes})
    del tensors, read  # Serializing makes a copy of its own.
    target.write_bytes(serialization.msgpack_serialize(tree, in_place=True))


def save(
    target: pathlib.Path, specs: Mapping[Name, Spec], values: Iterable[tuple[Name, np.ndarray]]
) -> None:
    if clashes := specs.keys() & {name[:n] for name in specs for n in range(len(name))}:
        raise WeightFileError(
            f"{'/'.join(min(clashes))!r} names both a tensor and a group of others, which a "
            "msgpack file cannot hold."
        )
    target.write_bytes(serialization.msgpack_serialize(unflatten_dict(dict(values)), in_place=True))


def _read(source: pathlib.Path) -> tuple[Any, Tensors]:
    """The format has no index, so it is read whole."""
    try:
        tree = serialization.msgpack_restore(source.read_bytes())
        leaves = leaves_by_name(tree)
    except msgpack.ExtraData:
        raise WeightFileError("it is neither a safetensors nor a Flax msgpack file.") from None
    except (MemoryError, OSError, WeightFileError):
        raise
    except Exception as error:  # Flax checks nothing, so damage can surface as any error.
        raise WeightFileError(_explain(error)) from None
    slots = [leaf for leaf in leaves if isinstance(leaf[1], np.ndarray | np.generic)]
    if not slots:
        raise WeightFileError("it is a msgpack file, but holds no Flax arrays.")
    arrays = dict(slots)
    if len(set(map("/".join, arrays))) < len(slots):
        raise WeightFileError("two of its arrays have the same path.")
    specs = {name: Spec(x.shape, x.dtype) for name, x in slots}
    others = [name for name, leaf in leaves if name not in arrays and leaf is not None]
    return tree, Tensors(specs, lambda _: arrays.__getitem__, others)


def _explain(error: Exception) -> str:
    if isinstance(error, RecursionError | msgpack.StackError):
        return f"it is nested too deep: the limit is {MAX_NAME_PARTS} levels."
    detail = str(error)[:200] or type(error).__name__
    if "incomplete input" in detail or "exceeds max_" in detail:
        return "it is truncated, or claims sizes beyond its own: the msgpack data ends early."
    return f"it is damaged, or not a Flax msgpack file ({detail})."
