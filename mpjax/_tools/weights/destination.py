"""Where a conversion's output goes, and whether it may."""

import contextlib
import dataclasses
import os
import pathlib
import re
from collections.abc import Collection, Iterable

from mpjax._tools.weights import kinds, shards
from mpjax._tools.weights.staging import is_staging
from mpjax._tools.weights.tensors import WeightFileError, blaming

_FORCE = "Name a new one, or replace it with --force."


@dataclasses.dataclass(frozen=True)
class Destination:
    """The place of a converted checkpoint.

    Attributes:
        target: OUT, as the user named it.
        is_folder: Whether that is to be a folder, and not the weights file or index itself.
        main: The name of the weights file or index. Empty for an Orbax checkpoint.
    """

    target: pathlib.Path
    is_folder: bool
    main: str

    @classmethod
    def choose(
        cls, source: pathlib.Path, weights: pathlib.Path, kind: str, target: pathlib.Path
    ) -> "Destination":
        """A folder or an index gives a folder, unless `target` names a file of that kind."""
        suffix = target.suffix.lower()
        if suffix in kinds.SUFFIXES and suffix != kind:
            if kind == ".json":
                raise WeightFileError("the input has shards, and keeps them. Name a folder.")
            if kind == "orbax":
                raise WeightFileError("an Orbax checkpoint stays one. Name a folder.")
            raise WeightFileError(
                f"the input is a {kind} file and stays one. End the name in {kind}."
            )
        if suffix == kind or not (source.is_dir() or kind == ".json"):
            return cls(target, False, target.name)
        return cls(target, True, "" if kind == "orbax" else weights.name)

    @property
    def home(self) -> pathlib.Path:
        """The folder that gets the files."""
        return self.target if self.is_folder else self.target.parent

    def entries(self) -> list[pathlib.Path]:
        """What a folder at OUT holds."""
        is_there = self.is_folder and self.target.is_dir()
        return [p for p in self.target.iterdir() if not is_staging(p)] if is_there else []

    def replaced(self, names: Iterable[str]) -> list[pathlib.Path]:
        """What must go for the entries `names`: those of the same name, and the old checkpoint."""
        paths = {self.home / name for name in (*names, *self._old_checkpoint())}
        return sorted(filter(os.path.lexists, paths))

    def check(self, names: Collection[str], inputs: Collection[pathlib.Path], force: bool) -> None:
        """Refuses to touch any of `inputs`, and without `force`, to replace anything."""
        ours = _identities(inputs)
        with blaming(self.target):
            if _identities([self.target]) & ours:
                raise WeightFileError("it is the input, which is never overwritten. Name another.")
            if _identities(_folders_around(self.target)) & ours:
                raise WeightFileError("it is inside the input, which is never written to.")
            if self.is_folder:
                self._check_folder(inputs)
            else:
                self._check_file()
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

    def _check_folder(self, inputs: Collection[pathlib.Path]) -> None:
        around = {folder for path in inputs for folder in _folders_around(path)}
        if _identities([self.target]) & _identities(around):
            raise WeightFileError("it holds the input, which is never overwritten. Name another.")
        if os.path.lexists(self.target) and not self.target.is_dir():
            raise WeightFileError("it is a file, and the input has several. Name a folder.")

    def _check_file(self) -> None:
        if os.path.lexists(rival := self.home / kinds.rival_of(self.main)):
            raise WeightFileError(
                f"{rival.name} stands beside it, and loaders would take one for the other. "
                "Move that away, or choose another name."
            )

    def _old_checkpoint(self) -> list[str]:
        """The files in a folder at OUT that a loader could take for ours, or mix with ours."""
        names = [path.name for path in self.entries()]
        is_orbax = not set(kinds.ORBAX_MARKS).isdisjoint(names)
        old = [name for name in names if is_orbax and kinds.is_orbax_entry(self.home, name)]
        if not (names and self.main):
            return old
        whole, index = sorted((self.main, kinds.rival_of(self.main)))
        stem, suffix = map(re.escape, os.path.splitext(whole))
        old += [whole, index, *filter(re.compile(rf"{stem}-\d+-of-\d+{suffix}").fullmatch, names)]
        with contextlib.suppress(WeightFileError, OSError):
            old += shards.shards_of(shards.read_index(self.home / index))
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
