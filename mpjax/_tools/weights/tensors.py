"""A file's tensors by name, and the changes that a conversion makes to them."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from flax.traverse_util import unflatten_dict

from mpjax._policy.non_weights import MAX_NAME_PARTS, Name

Read = Callable[[Name], np.ndarray]


class WeightFileError(Exception):
    """A file cannot be converted. The message is the cause, in one line."""


@contextlib.contextmanager
def blaming(
    culprit: object,
    errors: tuple[type[Exception], ...] = (WeightFileError, OSError),
) -> Iterator[None]:
    """Turns the errors into one line that starts with the file at fault."""
    try:
        yield
    except errors as error:
        cause = getattr(error, "strerror", None) or str(error) or "it does not fit in memory."
        file = getattr(error, "filename", None)
        if isinstance(error, PermissionError) and file and ".mpjax-" not in str(file):
            culprit = file
        raise WeightFileError(f"{culprit}: {cause}") from None


class Spec(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Tensors(NamedTuple):
    """A checkpoint that is open for reading.

    Attributes:
        specs: Its tensors.
        fetch: Reads some of them together, and returns a function that gives each.
        others: Its leaves that are no tensors.
        separator: What stands between the parts of a name.
    """

    specs: Mapping[Name, Spec]
    fetch: Callable[[Collection[Name]], Read]
    others: Sequence[Name] = ()
    separator: str = "/"


@dataclasses.dataclass(frozen=True, eq=False)
class Change:
    """Tensors that take the place of all those at or beneath one name.

    Attributes:
        name: That name.
        inputs: The tensors that go.
        outputs: The tensors that come.
        compute: Gives the outputs' values, in their order.
        is_piecewise: Whether it only casts or copies one tensor, and so can take it in pieces.
        also_reads: The tensors beside its inputs that `compute` reads.
    """

    name: Name
    inputs: Sequence[Name]
    outputs: Mapping[Name, Spec]
    compute: Callable[[Read], Sequence[np.ndarray]]
    is_piecewise: bool = False
    also_reads: Sequence[Name] = ()

    def subtree(self, values: Sequence[Any]) -> Any:
        """The outputs' `values`, nested as they stand beneath `name`."""
        names = (("", *name[len(self.name) :]) for name in self.outputs)
        return unflatten_dict(dict(zip(names, values, strict=True)))[""]


def leaves_by_name(tree: Any, name: Name = ()) -> list[tuple[Name, Any]]:
    """Of dictionaries and lists, in their own order. `jax.tree` would sort the keys, or fail to."""
    if not isinstance(tree, dict | list):
        return [(name, tree)]
    if len(name) > MAX_NAME_PARTS:
        raise WeightFileError(f"it is nested too deep: the limit is {MAX_NAME_PARTS} levels.")
    children = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return [leaf for key, child in children for leaf in leaves_by_name(child, (*name, str(key)))]


def with_subtrees(tree: Any, new: Mapping[Name, Any], name: Name = ()) -> Any:
    if name in new:
        return new[name]
    if isinstance(tree, dict):
        return {key: with_subtrees(child, new, (*name, str(key))) for key, child in tree.items()}
    if isinstance(tree, list):
        return [with_subtrees(child, new, (*name, str(i))) for i, child in enumerate(tree)]
    return tree
