"""Giving what is written no more readers than what it came from."""

import contextlib
import os
import pathlib
import stat
from collections.abc import Collection
from typing import NamedTuple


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
