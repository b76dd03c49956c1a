"""Writing a checkpoint's conversion whole or not at all."""

import os
import pathlib
from collections.abc import Iterable
from typing import NamedTuple

from mpjax._tools.weights import kinds, msgpack_file, safetensors_file, shards
from mpjax._tools.weights.contents import Contents, list_contents
from mpjax._tools.weights.conversion import Conversion
from mpjax._tools.weights.destination import Destination
from mpjax._tools.weights.permissions import Access, restrict
from mpjax._tools.weights.staging import flush, move_into_place, staging
from mpjax._tools.weights.tensors import WeightFileError, blaming


class Outcome(NamedTuple):
    """The weights' bytes before and after, and the names of the other files by their fate."""

    before: int
    after: int
    notes: dict[str, list[str]]


class _Checkpoint(NamedTuple):
    """IN, with its weights file or index, and the files that hold its tensors."""

    path: pathlib.Path
    kind: str
    weights: pathlib.Path
    files: list[pathlib.Path]
    contents: Contents

    @property
    def paths(self) -> list[pathlib.Path]:
        inner = (*self.contents.folders, *self.contents.files, *self.contents.left_out)
        return [self.path, *self.files, *(self.path / path for path in inner)]

    def is_rewritten(self, path: pathlib.Path) -> bool:
        if self.kind == "orbax":
            return kinds.is_written_by_orbax(self.path, path)
        return self.weights.parent / path in self.files


def convert_checkpoint(
    source: pathlib.Path, target: pathlib.Path, conversion: Conversion, force: bool = False
) -> Outcome:
    """Writes `source`, converted, to `target`. Only with `force` does it replace anything.

    Raises:
        WeightFileError: With the name of the file at fault and the cause. `target` is untouched.
    """
    old = _read(source)
    with blaming(target):
        place = Destination.choose(source, old.weights, old.kind, target)
    others = old.contents.without(old.is_rewritten) if place.is_folder else Contents()
    names = [*(file.name for file in old.files[:-1]), place.main] if place.main else []
    place.check(names, old.paths, force)
    # From here an OSError is far more likely to be a full disk than an unreadable input.
    beside = target if place.is_folder and target.exists() else target.parent
    with blaming(target, (OSError,)), staging(beside, target.name) as folder:
        new = folder / "checkpoint"
        _rewrite(old, new, place, conversion)
        after = _size(new.rglob("*"))
        others.copy(source, new)
        flush(new)
        # Loaders go by these, so a folder that has them is complete.
        names = sorted(os.listdir(new), key=lambda name: name in (place.main, *kinds.ORBAX_MARKS))
        place.check(names, old.paths, force)  # Hours may have passed.
        _set_permissions(old, new, place, Access.of(folder).mode)
        replaced, present = place.replaced(names), place.entries()
        if place.home.exists():
            move_into_place({new / name: place.home / name for name in names}, replaced)
        else:
            move_into_place({new: target}, [])
    fates: dict[str, Iterable[object]] = {
        "Other files, copied unchanged": [*others.files, *others.links],
        "Not copied, being hidden folders or no regular files": others.left_out,
        "Removed, being of the old checkpoint": [p.name for p in replaced if p.name not in names],
        "There already, and kept": [path.name for path in set(present) - set(replaced)],
    }
    notes = {fate: list(map(str, paths)) for fate, paths in fates.items() if paths}
    return Outcome(_size(old.files), after, notes)


def _read(source: pathlib.Path) -> _Checkpoint:
    with blaming(source):
        weights = kinds.weights_in(source) if source.is_dir() else source
        contents = list_contents(source) if source.is_dir() else Contents()
    with blaming(weights):
        kind = kinds.recognise(weights)
        names = shards.shards_of(shards.read_index(weights)) if kind == ".json" else []
    if kind == "orbax":
        files = [source / f for f in contents.files if kinds.is_written_by_orbax(source, f)]
        return _Checkpoint(source, kind, weights, files, contents)
    rival = kinds.rival_of(weights.name)
    if pathlib.Path(rival) in contents.files and rival not in names:
        raise WeightFileError(
            f"{source}: it holds both {rival} and the shards of {weights.name}, and loaders differ "
            "on which to take. Move the stale one away, or name the one to convert."
        )
    return _Checkpoint(source, kind, weights, [*map(weights.with_name, names), weights], contents)


def _rewrite(
    old: _Checkpoint, new: pathlib.Path, place: Destination, conversion: Conversion
) -> None:
    of_the_input = blaming(old.weights, (WeightFileError, MemoryError))
    if old.kind == "orbax":
        from mpjax._tools.weights import orbax_folder  # Orbax takes a second to import.

        # TensorStore reports a full disk as a ValueError.
        with blaming(place.target, (ValueError,)), of_the_input:
            orbax_folder.rewrite(old.path, new, conversion)
        return
    module = {".safetensors": safetensors_file, ".msgpack": msgpack_file, ".json": shards}[old.kind]
    new.mkdir()
    with of_the_input:
        module.rewrite(old.weights, new / place.main, conversion)


def _set_permissions(old: _Checkpoint, new: pathlib.Path, place: Destination, default: int) -> None:
    """Nothing gets more than its original has, or than what it replaces."""
    root = old.path if old.path.is_dir() else old.path.parent
    # Orbax's new files have no one original, so each goes by the strictest of the old.
    of_files = {Access.of(file) for file in old.files}
    of_folders = {Access.of(root / p) for p in old.contents.folders if old.is_rewritten(p)}
    # The folders around the input keep readers from it, and only some are around the output too.
    around = {folder for path in (root, old.weights) for folder in path.resolve().parents}
    home = place.home.resolve()
    shields = {Access.through(folder) for folder in around - {root.resolve(), home, *home.parents}}
    is_shielded = root.resolve() in (home, *home.parents)
    if not (is_shielded or (old.path.is_dir() and not home.exists())):  # That one gets IN's mode.
        shields.add(Access.through(root))
    for path in new.rglob("*"):
        name = path.relative_to(new)
        if path.is_symlink():
            continue
        if old.kind == "orbax" and (old.is_rewritten(name) or not (root / name).exists()):
            limits = set(of_folders if path.is_dir() else of_files)
        else:
            limits = {Access.of(old.weights if str(name) == place.main else root / name)}
        if (there := place.home / name).exists() and there.is_dir() == path.is_dir():
            limits.add(Access.of(there))
        restrict(path, limits | shields, default)
    restrict(new, shields | ({Access.of(old.path)} if old.path.is_dir() else set()), default)


def _size(paths: Iterable[pathlib.Path]) -> int:
    return sum(path.stat().st_size for path in paths if path.is_file())
