"""Which tensors of a file change, the cast itself, and the account of what it cost."""

import dataclasses
import fnmatch
import re
from collections.abc import Callable, Mapping, Sequence

import ml_dtypes
import numpy as np

from mpjax._policy.parts import STORABLE

_STORAGE_DTYPES = tuple(precision.jax_dtype for precision in STORABLE)
_STATE_NAMES = {"batch_stats", "opt_state", "running_mean", "running_var"}
_SEPARATOR = re.compile(r"[/.]")


class WeightFileError(Exception):
    """A file cannot be converted. The message is the cause, in one line."""


@dataclasses.dataclass
class Conversion:
    """One file's conversion to `dtype`.

    Attributes:
        dtype: The new storage dtype.
        keep: Globs over tensor names. A tensor that matches one stays as it is.
        convert_state: Whether to convert what is not a parameter as well.
        on_progress: Called with the bytes read so far, and the bytes in all.
        total: How many tensors the file holds.
        converted: The names of the tensors that change dtype.
        state: The names of the tensors that stay because they are not parameters.
        flushed: How many values were too small for `dtype`, and became zero.
        non_finite: How many values were infinite or NaN already.
    """

    dtype: np.dtype
    keep: Sequence[str] = ()
    convert_state: bool = False
    on_progress: Callable[[int, int], None] = lambda done, total: None
    total: int = 0
    converted: set[str] = dataclasses.field(default_factory=set)
    state: set[str] = dataclasses.field(default_factory=set)
    flushed: int = 0
    non_finite: int = 0

    def select(self, dtypes: Mapping[str, np.dtype | None]) -> None:
        """Chooses the tensors to convert, given each one's name and dtype."""
        # 8-bit and 4-bit floats stay: they mean nothing without the scales stored beside them.
        changing = {
            name
            for name, dtype in dtypes.items()
            if dtype is not None and dtype in _STORAGE_DTYPES and dtype != self.dtype
        }
        for glob in self.keep:
            matches = [name for name in dtypes if name == glob or fnmatch.fnmatchcase(name, glob)]
            if not matches:
                some = ", ".join(map(repr, list(dtypes)[:3]))
                raise WeightFileError(f"--keep {glob!r} matches no tensor. Its names begin {some}.")
            changing.difference_update(matches)
        self.total = len(dtypes)
        self.state = set() if self.convert_state else changing & _find_state(list(dtypes))
        self.converted = changing - self.state

    def cast(self, name: str, values: np.ndarray) -> np.ndarray:
        """Rounds some or all of a tensor to nearest, and refuses to turn a number into infinity."""
        with np.errstate(all="ignore"):
            result = values.astype(self.dtype)
            was_finite = np.isfinite(values)
            overflowed = was_finite & ~np.isfinite(result)
            self.flushed += int(np.count_nonzero((result == 0) & (values != 0)))
        if overflowed.any():
            largest = float(np.abs(values[overflowed].astype(np.float64)).max())
            limit = float(ml_dtypes.finfo(self.dtype).max)
            other = "Store it as bf16, or leave" if largest < 3e38 else "Leave"
            raise WeightFileError(
                f"{name!r} holds a value of size {largest:.6g}, beyond {self.dtype}'s range "
                f"(up to {limit:.6g}). {other} that tensor as it is with --keep."
            )
        self.non_finite += values.size - int(np.count_nonzero(was_finite))
        return result


def _find_state(names: list[str]) -> set[str]:
    """Running statistics and optimizer state, which stall or underflow in 16 bits."""
    paths = {name: tuple(_SEPARATOR.split(name)) for name in names}
    known = set(paths.values())
    has_collections = any(path[0] == "params" for path in known)

    def is_state(path: tuple[str, ...]) -> bool:
        if not _STATE_NAMES.isdisjoint(path):
            return True
        if has_collections:
            return path[0] != "params"
        # NNX saves a BatchNorm's statistics beside its parameters.
        pair = {(*path[:-1], "mean"), (*path[:-1], "var")}
        return path in pair and pair <= known

    return {name for name, path in paths.items() if is_state(path)}
