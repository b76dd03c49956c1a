"""Reading and rewriting an Orbax pytree, or a manager's step with several, in batches."""

import asyncio
import concurrent.futures
import dataclasses
import functools
import json
import pathlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from mpjax._tools.weights.conversion import Conversion
from mpjax._tools.weights.tensors import (
    Change,
    Name,
    Read,
    Spec,
    Tensors,
    WeightFileError,
    leaves_by_name,
    with_subtrees,
)

_CHUNK_BYTES = 1 << 26  # So that a sharded restore need not read each tensor whole.


def read(source: pathlib.Path) -> Tensors:
    return _tensors(_items(source))


def rewrite(source: pathlib.Path, target: pathlib.Path, conversion: Conversion) -> None:
    """Writes the pytrees alone. `target` does not exist yet."""
    items = _items(source)
    tensors = _tensors(items)
    new = {
        change.name: change.subtree([_Output(change, i) for i in range(len(change.outputs))])
        for change in conversion.plan(tensors.specs)
    }
    writer = _Writer(functools.partial(conversion.in_batches, fetch=tensors.fetch))
    for key, item in items.items():
        item.write(with_subtrees(item.tree, new, item.prefix), target / key, writer)


def _items(source: pathlib.Path) -> dict[str, "_Item"]:
    if (source / "_METADATA").exists():
        return {"": _Item(source, ())}
    folders = [file.parent for file in sorted(source.glob("*/_METADATA"))]
    # As with Orbax's own layouts, a lone item's name is no part of its tensors'.
    return {each.name: _Item(each, (each.name,) if folders[1:] else ()) for each in folders}


def _tensors(items: dict[str, "_Item"]) -> Tensors:
    places = {name: place for item in items.values() for name, place in item.places.items()}

    def fetch(names: Collection[Name]) -> Read:
        """On the host, whatever devices wrote them."""
        reading = ocp.type_handlers.NumpyHandler().deserialize([places[name] for name in names])
        with concurrent.futures.ThreadPoolExecutor(1) as thread:  # This one may have a loop.
            values = _ask(thread.submit(asyncio.run, reading).result)
        return dict(zip(names, map(np.asarray, values), strict=True)).__getitem__

    specs = {name: spec for item in items.values() for name, spec in item.specs.items()}
    return Tensors(specs, fetch, [name for item in items.values() for name in item.others])


@dataclasses.dataclass(frozen=True)
class _Output:
    """Stands in a pytree for one output of a change, which is computed when it is written."""

    change: Change
    index: int


class _Writer(ocp.type_handlers.NumpyHandler):
    """Orbax hands over all the leaves at once. This computes a batch when the last is on disk."""

    def __init__(self, in_batches: Callable[[list[Change]], Iterator[dict]]) -> None:
        super().__init__(deepcopy_host_arrays=False)
        self._in_batches = in_batches

    async def serialize(self, values: Any, infos: Any, args: Any = None) -> Sequence[Any]:
        places = dict(zip(values, infos, strict=True))
        batches = self._in_batches(list(dict.fromkeys(each.change for each in values)))
        while batch := await asyncio.to_thread(lambda: next(batches, None)):
            arrays = [np.asarray(array) for outputs in batch.values() for array in outputs]
            own = [places[_Output(each, i)] for each in batch for i in range(len(each.outputs))]
            options = [ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES)] * len(own)
            for write in await super().serialize(arrays, own, options):
                write.result()
            del arrays, batch
        return []


class _Locator(ocp.type_handlers.NumpyHandler):
    """Notes where each tensor is, and reads none. Each restore reads the whole tree's metadata."""

    def __init__(self) -> None:
        super().__init__()
        self.places: dict[str, Any] = {}

    async def deserialize(self, infos: Any, args: Any = None) -> Sequence[np.ndarray]:
        self.places.update((info.name, info) for info in infos)
        return [np.zeros(()) for _ in infos]


class _Item:
    """One saved pytree. Its leaves' names start with `prefix`.

    Attributes:
        tree: Its structure. Numbers, strings and PRNG keys are read, and tensors are not.
        others: The names of the former.
        specs: The tensors.
        places: Where Orbax finds each.
    """

    def __init__(self, folder: pathlib.Path, prefix: Name) -> None:
        self.prefix, folder, locator = prefix, folder.absolute(), _Locator()
        handler = _handler(np.ndarray, locator)
        self._metadata = _ask(lambda: handler.metadata(folder))
        keys = _ask(lambda: _names_of_keys(folder))
        leaves = {
            name: leaf
            for name, leaf in leaves_by_name(self._metadata.tree, prefix)
            if isinstance(leaf, ocp.metadata.value.Metadata)
        }
        self.specs = {
            name: Spec(tuple(leaf.shape), np.dtype(leaf.dtype))
            for name, leaf in leaves.items()
            if type(leaf) is ocp.metadata.ArrayMetadata and leaf.name not in keys
        }
        self.others = [name for name in leaves if name not in self.specs]

        def how(name: Name) -> Any:
            if leaves[name].name in keys:
                host = jax.device_put(0, jax.local_devices()[0]).sharding
                return ocp.ArrayRestoreArgs(sharding=host)
            return ocp.RestoreArgs(restore_type=np.ndarray if name in self.specs else None)

        item, options = (
            with_subtrees(self._metadata.tree, {name: of(name) for name in leaves}, prefix)
            for of in (lambda _: 0, how)
        )
        args = ocp.args.PyTreeRestore(item, options, partial_restore=True)
        found = dict(leaves_by_name(_ask(lambda: handler.restore(folder, args=args)), prefix))
        self.tree = with_subtrees(self._metadata.tree, {n: found[n] for n in self.others}, prefix)
        self.places = {name: locator.places[leaves[name].name] for name in self.specs}

    def write(self, tree: Any, target: pathlib.Path, writer: _Writer) -> None:
        args = ocp.args.PyTreeSave(tree, custom_metadata=self._metadata.custom_metadata)
        with ocp.Checkpointer(_handler(_Output, writer)) as saver:
            saver.save(target.absolute(), args=args)
        (target / "_CHECKPOINT_METADATA").unlink(missing_ok=True)  # The old one is copied.


def _handler(kind: type, own: Any) -> Any:
    """Orbax's handler of pytrees, with `own` for the leaves of one kind."""
    handlers = ocp.type_handlers
    usual = ((each, handlers.get_type_handler(each)) for each in (int, float, str, jax.Array))
    registry = handlers.create_type_handler_registry((kind, own), *usual)
    return ocp.PyTreeCheckpointHandler(type_handler_registry=registry)


def _names_of_keys(folder: pathlib.Path) -> set[str]:
    """Orbax's metadata shows a PRNG key as the integers that it is made of."""
    files = sorted((folder / "array_metadatas").glob("process_*"))[:1]
    arrays = [each for f in files for each in json.loads(f.read_bytes())["array_metadatas"]]
    entries = (each["array_metadata"] for each in arrays)
    return {e["param_name"] for e in entries if "random_key_impl" in (e.get("ext_metadata") or ())}


def _ask(question: Callable[[], Any]) -> Any:
    try:
        return question()
    except MemoryError:
        raise
    except Exception as error:  # Damage can surface as any error, of Orbax or TensorStore.
        raise WeightFileError(f"Orbax cannot read it: {str(error)[:200]}") from None
