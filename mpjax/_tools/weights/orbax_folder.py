"""Rewriting an Orbax pytree, or a manager's step with several, a tensor at a time."""

import asyncio
import functools
import json
import pathlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from mpjax._tools.weights.conversion import Conversion
from mpjax._tools.weights.tensors import Name, Spec, WeightFileError, leaves_by_name, with_subtrees

_CHUNK_BYTES = 1 << 26  # So that a sharded restore need not read each tensor whole.


def rewrite(source: pathlib.Path, target: pathlib.Path, conversion: Conversion) -> None:
    """Writes the pytrees alone. `target` does not exist yet."""
    folders = {file.parent.name: file.parent for file in source.glob("*/_METADATA")}
    is_step = not (source / "_METADATA").exists()
    items = {key: _Item(folder) for key, folder in (folders if is_step else {"": source}).items()}
    # As with Orbax's own layouts, a lone item's name is no part of its tensors'.
    prefixes = {key: (key,) if len(items) > 1 else () for key in items}
    places = {(*prefixes[key], *name): (x, name) for key, x in items.items() for name in x.specs}

    def read(name: Name) -> np.ndarray:
        item, inner = places[name]
        return item.read(inner)

    # A change's outputs are written one after another.
    computed = functools.lru_cache(maxsize=1)(lambda change: conversion.apply(change, read))
    new = {}
    for change in conversion.plan({name: x.specs[inner] for name, (x, inner) in places.items()}):
        load = functools.partial(lambda change, index: computed(change)[index], change)
        loads = [functools.partial(load, index) for index in range(len(change.outputs))]
        new[change.name] = change.subtree(loads)
    for key, item in items.items():
        item.write(with_subtrees(item.tree, new, prefixes[key]), target / key)


class _LazyHandler(ocp.type_handlers.NumpyHandler):
    """Orbax hands over all the leaves at once. This calls each when the last one is on disk."""

    async def serialize(self, values: Any, infos: Any, args: Any = None) -> Sequence[Any]:
        for load, info in zip(values, infos, strict=True):
            arrays = [np.asarray(await asyncio.to_thread(load))]
            options = [ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES)]
            for write in await super().serialize(arrays, [info], options):
                write.result()
            del arrays
        return []


class _Item:
    """One saved pytree.

    Attributes:
        tree: Its structure. Numbers, strings and PRNG keys are read, and tensors are not.
        specs: Those tensors.
    """

    def __init__(self, folder: pathlib.Path) -> None:
        self._folder, self._handler = folder.absolute(), ocp.PyTreeCheckpointHandler()
        self._metadata = self._ask(lambda: self._handler.metadata(self._folder))
        self.specs: dict[Name, Spec] = {}
        keys, small = self._ask(self._names_of_keys), {}
        for name, leaf in leaves_by_name(self._metadata.tree):
            if not isinstance(leaf, ocp.metadata.value.Metadata):
                continue
            if leaf.name in keys:
                host = jax.sharding.SingleDeviceSharding(jax.local_devices()[0])
                small[name] = self._restore(name, ocp.ArrayRestoreArgs(sharding=host))
            elif type(leaf) is ocp.metadata.ArrayMetadata:
                self.specs[name] = Spec(tuple(leaf.shape), np.dtype(leaf.dtype))
            else:
                small[name] = self._restore(name, ocp.RestoreArgs())
        self.tree = with_subtrees(self._metadata.tree, small)

    def read(self, name: Name) -> np.ndarray:
        """On the host, whatever devices wrote it."""
        return np.asarray(self._restore(name, ocp.RestoreArgs(restore_type=np.ndarray)))

    def write(self, tree: Any, target: pathlib.Path) -> None:
        handlers = ocp.type_handlers
        registry = handlers.create_type_handler_registry(
            (functools.partial, _LazyHandler(deepcopy_host_arrays=False)),
            *((kind, handlers.get_type_handler(kind)) for kind in (int, float, str, jax.Array)),
        )
        args = ocp.args.PyTreeSave(tree, custom_metadata=self._metadata.custom_metadata)
        with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(type_handler_registry=registry)) as saver:
            saver.save(target.absolute(), args=args)
        (target / "_CHECKPOINT_METADATA").unlink(missing_ok=True)  # The old one is copied.

    def _names_of_keys(self) -> set[str]:
        """Orbax's metadata shows a PRNG key as the integers that it is made of."""
        files = sorted((self._folder / "array_metadatas").glob("process_*"))[:1]
        arrays = [each for f in files for each in json.loads(f.read_bytes())["array_metadatas"]]
        entries = (each["array_metadata"] for each in arrays)
        return {
            e["param_name"] for e in entries if "random_key_impl" in (e.get("ext_metadata") or ())
        }

    def _restore(self, name: Name, how: Any) -> Any:
        item, options = (_only(self._metadata.tree, name, leaf) for leaf in (0, how))
        args = ocp.args.PyTreeRestore(item, options, partial_restore=True)
        tree = self._ask(lambda: self._handler.restore(self._folder, args=args))
        return dict(leaves_by_name(tree))[name]

    def _ask(self, question: Callable[[], Any]) -> Any:
        try:
            return question()
        except MemoryError:
            raise
        except Exception as error:  # Damage can surface as any error, of Orbax or TensorStore.
            raise WeightFileError(f"Orbax cannot read it: {str(error)[:200]}") from None


def _only(tree: Any, name: Name, leaf: Any) -> Any:
    """`tree` with only `leaf` in it, at `name`."""
    if not name:
        return leaf
    if isinstance(tree, dict):
        return {name[0]: _only(tree[name[0]], name[1:], leaf)}
    return [_only(x, name[1:], leaf) if str(i) == name[0] else None for i, x in enumerate(tree)]
