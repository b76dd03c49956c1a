"""Rewriting safetensors shards with their index, as Hugging Face's libraries write them."""

import json
import pathlib
import reprlib
from typing import Any

from mpjax._tools.weights import safetensors_file
from mpjax._tools.weights.conversion import Conversion
from mpjax._tools.weights.kinds import recognise
from mpjax._tools.weights.tensors import WeightFileError, blaming

_MAX_FILE_NAME = 255


def read_index(path: pathlib.Path) -> dict[str, Any]:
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
    return index


def shards_of(index: dict[str, Any]) -> list[str]:
    return sorted(set(index["weight_map"].values()))


def rewrite(source: pathlib.Path, target: pathlib.Path, conversion: Conversion) -> None:
    """Both are indices. Each tensor stays in the shard of the same name."""
    index = read_index(source)
    shards = {}
    for name in shards_of(index):
        with blaming(f"its shard {name}"):
            if recognise(source.with_name(name)) != ".safetensors":
                raise WeightFileError("it is not a safetensors file.")
            shards[name] = safetensors_file.read_header(source.with_name(name))
    held = {(tensor, name) for name, shard in shards.items() for tensor in shard.tensors}
    if faults := held ^ set(index["weight_map"].items()):
        tensor, name = min(faults)
        raise WeightFileError(
            f"it and its shard {name} disagree on whether that holds {tensor[:200]!r}."
        )
    rewriter = safetensors_file.Rewriter(list(shards.values()), conversion)
    homes, size = {}, 0
    for name, shard in shards.items():
        sizes = rewriter.write(shard, target.with_name(name))
        homes.update(dict.fromkeys(sizes, name))
        size += sum(sizes.values())
    metadata = index.get("metadata")
    metadata = {**(metadata if isinstance(metadata, dict) else {}), "total_size": size}
    index |= {"metadata": metadata, "weight_map": dict(sorted(homes.items()))}
    target.write_text(json.dumps(index, indent=2) + "\n")
