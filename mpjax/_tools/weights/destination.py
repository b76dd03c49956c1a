"""Where a conversion's output goes, whether it may, and who may read it."""

import contextlib
import os
import pathlib
import re
from collections.abc import Collection, Iterable

from mpjax._tools.weights.source import (
    ORBAX_MARKS,
    SUFFIXES,
    Source,
    is_orbax_entry,
    read_index,
    rival_of,
)
from mpjax._tools.weights.staging import STAGING_SUFFIX, Access, restrict
from mpjax._tools.weights.tensors import WeightFileError, blaming

_FORCE = "Name a new one, or replace it with --force."


class Destination:
    """The place of a converted checkpoint.

    Attributes:
        target: OUT, as the user named it.
        kind: What is written, as `recognise` would call it.
        is_folder: Whether that is to be a folder, and not the weights file or index itself.
        main: The name of the weights file or index. Empty for an Orbax checkpoint.
        home: The folder that gets the files.
    """

    def __init__(self, source: Source, target: pathlib.Path) -> None:
        """A file's suffix chooses the kind. With none it is the input's, and a folder stays one."""
        suffix = target.suffix.lower()
        self.kind = kind = suffix if suffix in SUFFIXES else source.kind
        self._source, self.target = source, target
        self.is_folder = suffix != kind and (source.path.is_dir() or kind == ".json")
        self.home = target if self.is_folder else target.parent
        self.main = "" if kind == "orbax" else (source.weights if self.is_folder else target).name

    def entries(self) -> list[pathlib.Path]:
        """What a folder at OUT holds."""
        found = self.target.iterdir() if self.is_folder and self.target.is_dir() else ()
        return [path for path in found if not path.name.endswith(STAGING_SUFFIX)]

    def replaced(self, names: Iterable[str]) -> list[pathlib.Path]:
        """What must go for the entries `names`: those of the same name, and the old checkpoint."""
        paths = {self.home / name for name in (*names, *self._old_checkpoint())}
        return sorted(filter(os.path.lexists, paths))

    def check(self, names: Collection[str], force: bool) -> None:
        """Refuses to touch the input, and without `force`, to replace anything."""
        ours = _identities(self._source.paths)
        with blaming(self.target):
            if _identities([self.target]) & ours:
                raise WeightFileError("it is the input, which is never overwritten. Name another.")
            if _identities(_folders_around(self.target)) & ours:
                raise WeightFileError("it is inside the input, which is never written to.")
            if self.is_folder:
                around = {each for path in self._source.paths for each in _folders_around(path)}
                if _identities([self.target]) & _identities(around):
                    raise WeightFileError(
                        "it holds the input, which is never overwritten. Name another."
                    )
                if os.path.lexists(self.target) and not self.target.is_dir():
                    raise WeightFileError("it is a file, and the input has several. Name a folder.")
            elif os.path.lexists(rival := self.home / rival_of(self.main)):
                raise WeightFileError(
                    f"{rival.name} stands beside it, and loaders would take one for the other. "
                    "Move that away, or choose another name."
                )
            replaced = self.replaced(names)
        for path in replaced:
            with blaming(path):
                if not self.is_folder and path.exists() and not path.is_file():
                    raise WeightFileError("it is not a regular file. Name the file to write.")
                if _identities([path, *(() if path.is_symlink() else path.rglob("*"))]) & ours:
                    raise WeightFileError("it holds part of the input, which is never overwritten.")
                if not (force or self.is_folder):
                    raise WeightFileError(f"it exists. {_FORCE}")
        with blaming(self.target):
            if not force and self.entries():
                raise WeightFileError(f"it is not empty. {_FORCE}")

    def set_permissions(self, new: pathlib.Path, default: int) -> None:
        """Nothing gets more than its original has, or than what it replaces."""
        old = self._source
        root = old.path if old.path.is_dir() else old.path.parent
        # An export and Orbax's new files have no one original, so they go by the strictest.
        of_files = {Access.of(file) for file in old.parts}
        of_folders = {Access.of(root / p) for p in old.folders if old.is_rewritten(p)}
        # The folders around the input keep readers from it, and only some are around the output.
        around = {folder for path in (root, old.weights) for folder in path.resolve().parents}
        home = self.home.resolve()
        shields = set(map(Access.through, around - {root.resolve(), home, *home.parents}))
        is_shielded = root.resolve() in (home, *home.parents)
        # A new folder gets IN's mode.
        if not (is_shielded or (old.path.is_dir() and not home.exists())):
            shields.add(Access.through(root))
        for path in new.rglob("*"):
            name = path.relative_to(new)
            if path.is_symlink():
                continue
            is_new = old.kind == "orbax" and (old.is_rewritten(name) or not (root / name).exists())
            if is_new or self.kind != old.kind:
                limits = set(of_folders if path.is_dir() else of_files)
            else:
                limits = {Access.of(old.weights if str(name) == self.main else root / name)}
            if (there := self.home / name).exists() and there.is_dir() == path.is_dir():
                limits.add(Access.of(there))
            restrict(path, limits | shields, default)
        restrict(new, shields | ({Access.of(old.path)} if old.path.is_dir() else set()), default)

    def _old_checkpoint(self) -> list[str]:
        """The files in a folder at OUT that a loader could take for ours, or mix with ours."""
        names = [path.name for path in self.entries()]
        is_orbax = not set(ORBAX_MARKS).isdisjoint(names)
        old = [name for name in names if is_orbax and is_orbax_entry(self.home, name)]
        if not (names and self.main):
            return old
        whole, index = sorted((self.main, rival_of(self.main)))
        stem, suffix = map(re.escape, os.path.splitext(whole))
        old += [whole, index, *filter(re.compile(rf"{stem}-\d+-of-\d+{suffix}").fullmatch, names)]
        with contextlib.suppress(WeightFileError, OSError):
            old += read_index(self.home / index)[1]
        return old


def _folders_around(path: pathlib.Path) -> set[pathlib.Path]:
    """As it is written, as its folder really lies, and as what it links to really lies."""
    folder = pathlib.Path(os.path.realpath(path.parent))
    forms = os.path.abspath(path), os.path.abspath(folder / path.name), os.path.realpath(path)
    return {parent for form in forms for parent in pathlib.Path(form).parents}


def _identities(paths: Iterable[pathlib.Path]) -> set[tuple[int, int]]:
    """The same through any link, mount or letter case. What does not exist has none."""
    found = (os.stat(path) for path in paths if os.path.exists(path))
    return {(status.st_dev, status.st_ino) for status in found}
