"""A folder in which output is written, to be moved into place once it is complete."""

import contextlib
import os
import pathlib
import shutil
import sys
import tempfile
from collections.abc import Iterator
from typing import IO, Any

_SUFFIX = ".mpjax-partial"
_LOCK = "lock"


@contextlib.contextmanager
def staging(folder: pathlib.Path, name: str) -> Iterator[pathlib.Path]:
    """An empty folder within `folder`, which is gone afterwards.

    A run that is killed cannot remove its own. So it is in plain sight, and is locked while its run
    lives, and each run removes those that are not.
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


def move_into_place(files: list[pathlib.Path], targets: list[pathlib.Path]) -> None:
    """A link is itself replaced: what it points to may be shared, as in a model cache."""
    for file in files:
        with file.open("r+b") as written:
            os.fsync(written.fileno())
    for file, target in zip(files, targets, strict=True):
        if target.exists() and not target.is_symlink():
            shutil.copymode(target, file)
        target.parent.mkdir(parents=True, exist_ok=True)
        file.replace(target)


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
