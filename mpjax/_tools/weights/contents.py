"""Listing and copying what a model's folder holds, through its links."""

import collections
import dataclasses
import os
import pathlib
import shutil
from collections.abc import Callable

from mpjax._tools.weights.tensors import WeightFileError


@dataclasses.dataclass
class Contents:
    """Paths relative to one folder.

    Attributes:
        folders: Its folders and linked folders, each after its parent.
        files: Its files and linked files.
        links: The text of those links that stay links: to a folder in `folders`, or to nothing.
        left_out: Hidden folders such as `.git`, and sockets, pipes and devices.
    """

    folders: list[pathlib.Path] = dataclasses.field(default_factory=list)
    files: list[pathlib.Path] = dataclasses.field(default_factory=list)
    links: dict[pathlib.Path, str] = dataclasses.field(default_factory=dict)
    left_out: list[pathlib.Path] = dataclasses.field(default_factory=list)

    def without(self, is_dropped: Callable[[pathlib.Path], bool]) -> "Contents":
        return Contents(
            [path for path in self.folders if not is_dropped(path)],
            [path for path in self.files if not is_dropped(path)],
            {path: text for path, text in self.links.items() if not is_dropped(path)},
            self.left_out,
        )

    def copy(self, source: pathlib.Path, target: pathlib.Path) -> None:
        for path in self.folders:
            (target / path).mkdir(exist_ok=True)
        for path in self.files:
            shutil.copyfile(source / path, target / path)
        for path, text in self.links.items():
            (target / path).symlink_to(text)


def list_contents(root: pathlib.Path) -> Contents:
    """Enters each folder once, under its own name if it has one in `root`, so links may loop."""
    contents, real_root = Contents(), root.resolve()
    entered: dict[pathlib.Path, pathlib.Path] = {}
    waiting = collections.deque([pathlib.Path()])
    while waiting:
        folder = waiting.popleft()
        real = (root / folder).resolve()
        if real in entered:
            contents.links[folder] = os.path.relpath(root / entered[real], root / folder.parent)
            continue
        if real in real_root.parents:
            raise WeightFileError(f"its link {folder} leads to a folder that holds it. Remove it.")
        entered[real] = folder
        contents.folders += [folder] if folder.parts else []
        for entry in sorted((root / folder).iterdir()):
            path = folder / entry.name
            if entry.is_file():
                contents.files.append(path)
            elif not entry.exists():
                contents.links[path] = os.readlink(entry)
            elif not entry.is_dir() or entry.name.startswith("."):
                contents.left_out.append(path)
            else:
                (waiting.append if entry.is_symlink() else waiting.appendleft)(path)
    return contents
