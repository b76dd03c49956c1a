"""A folder in which output is written, to be moved into place once it is complete."""

import contextlib
import os
import pathlib
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any

_SUFFIX = ".mpjax-partial"
_LOCK = "lock"


@contextlib.contextmanager
def staging(folder: pathlib.Path, name: str) -> Iterator[pathlib.Path]:
    """An empty folder within `folder`, which is gone afterwards.

    Only its owner can reach it. A run that is killed cannot remove its own. So it is in plain
    sight, and is locked while its run lives, and each run removes those that are not.
    """
    for left in folder.glob(f"*{_SUFFIX}"):
        with contextlib.suppress(OSError), (left / _LOCK).open("r+") as lock:
            if not left.is_symlink() and lock.read(1) and _take(lock):
                shutil.rmtree(left)
    root = pathlib.Path(tempfile.mkdtemp(_SUFFIX, f"{name.lstrip('.')[:40]}.", folder))
    try:
        with (root / _LOCK).open("w") as lock:
            if _take(lock):  # An empty lock is one that its run does not hold, or not yet.
                print(os.getpid(), file=lock, flush=True)
            (root / "new").mkdir()
            yield root / "new"
    finally:
        shutil.rmtree(root, ignore_errors=True)


def is_staging(path: pathlib.Path) -> bool:
    return path.name.endswith(_SUFFIX)


def flush(folder: pathlib.Path) -> None:
    """Waits until all its files are on disk."""
    for file in folder.rglob("*"):
        if file.is_file() and not file.is_symlink():
            with file.open("r+b") as written:
                os.fsync(written.fileno())


def move_into_place(
    moves: Mapping[pathlib.Path, pathlib.Path], replaced: Sequence[pathlib.Path]
) -> None:
    """Makes all the moves and removes `replaced`, which share a folder, or else changes nothing.

    A link is itself replaced: what it points to may be shared, as in a model cache.
    """
    if len(moves) == 1 and all(path in moves.values() and path.is_file() for path in replaced):
        os.replace(*next(iter(moves.items())))
        return
    # No later run removes this folder: after a kill it may hold the only copy.
    old = pathlib.Path(tempfile.mkdtemp(".mpjax-old", "", next(iter(moves.values())).parent))
    begun = []
    try:
        for start, end in (*((path, old / path.name) for path in replaced), *moves.items()):
            begun.append((start, end))
            os.replace(start, end)
    except BaseException:
        for start, end in reversed(begun):
            if not os.path.lexists(start):
                os.replace(end, start)
        old.rmdir()
        raise
    shutil.rmtree(old, ignore_errors=True)


def _take(lock: IO[Any]) -> bool:
    """False if another process holds it, or where there are no locks."""
    if sys.platform == "win32":
        return False
    import fcntl

    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True
