"""A folder in which output is written and given its permissions, to be moved into place whole."""

import contextlib
import os
import pathlib
import shutil
import stat
import sys
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple

STAGING_SUFFIX = ".mpjax-partial"
_LOCK = "lock"


@contextlib.contextmanager
def staging(folder: pathlib.Path, name: str) -> Iterator[pathlib.Path]:
    """An empty folder within `folder`, which is gone afterwards.

    Only its owner can reach it. A run that is killed cannot remove its own. So it is in plain
    sight, and is locked while its run lives, and each run removes those that are not.
    """
    for left in folder.glob(f"*{STAGING_SUFFIX}"):
        with contextlib.suppress(OSError), (left / _LOCK).open("r+") as lock:
            if not left.is_symlink() and lock.read(1) and _take(lock):
                shutil.rmtree(left)
    root = pathlib.Path(tempfile.mkdtemp(STAGING_SUFFIX, f"{name.lstrip('.')[:40]}.", folder))
    try:
        with (root / _LOCK).open("w") as lock:
            if _take(lock):  # An empty lock is one that its run does not hold, or not yet.
                print(os.getpid(), file=lock, flush=True)
            (root / "new").mkdir()
            yield root / "new"
    finally:
        shutil.rmtree(root, ignore_errors=True)


def flush(folder: pathlib.Path) -> None:
    """Waits until all its files are on disk."""
    for file in folder.rglob("*"):
        if file.is_file() and not file.is_symlink():
            with file.open("r+b") as written:
                os.fsync(written.fileno())


class Access(NamedTuple):
    """A file's permission bits, and the group that they speak of."""

    mode: int
    group: int

    @classmethod
    def of(cls, path: pathlib.Path) -> "Access":
        status = path.stat()
        return cls(status.st_mode & 0o777, status.st_gid)

    @classmethod
    def through(cls, folder: pathlib.Path) -> "Access":
        """Everything for those who may enter `folder`, and nothing for the others."""
        mode, group = cls.of(folder)
        return cls((mode & 0o111) * 0o7, group)

    def mode_in(self, group: int) -> int:
        """Another group gets only what everybody has."""
        return self.mode if group == self.group else self.mode & (0o707 | (self.mode & 0o7) << 3)


def restrict(path: pathlib.Path, limits: Collection[Access], default: int) -> None:
    """Gives `path` the permissions that `default` and all `limits` allow. Its owner may write."""
    for limit in limits:
        if limit.mode_in(path.stat().st_gid) != limit.mode:
            with contextlib.suppress(OSError):  # The user may not be in that group.
                os.chown(path, -1, limit.group)
    status, mode = path.stat(), default
    for limit in limits:
        mode &= limit.mode_in(status.st_gid)
    mode |= (status.st_mode & stat.S_ISGID) | (0o700 if path.is_dir() else 0o600)
    try:
        path.chmod(mode)
    except OSError:
        # FAT, SMB and mounted buckets have no permissions to set. Only a secret is then at stake.
        if status.st_mode & ~mode & stat.S_IROTH:
            raise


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
