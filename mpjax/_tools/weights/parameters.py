"""The floating tensors of a file, with each frozen matrix's two taken as one."""

import collections
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from mpjax._policy import frozen_trees
from mpjax._policy.parts import STORABLE
from mpjax._tools.weights.tensors import Name, Read, Spec

_STORAGE_DTYPES = tuple(precision.jax_dtype for precision in STORABLE)


@dataclasses.dataclass(frozen=True)
class Parameter:
    """One floating tensor, or a frozen matrix's two. `box` is what Flax adds to their names."""

    name: Name
    box: Name
    parts: dict[str, jax.ShapeDtypeStruct]

    @property
    def is_frozen(self) -> bool:
        return frozen_trees.is_frozen(self.parts)

    @property
    def inputs(self) -> list[Name]:
        keys = [(key,) for key in self.parts] if self.is_frozen else [()]
        return [(*self.name, *key, *self.box) for key in keys]

    @property
    def like(self) -> jax.ShapeDtypeStruct:
        return frozen_trees.dequantize(self.parts) if self.is_frozen else self.parts[""]

    def load(self, read: Read) -> np.ndarray:
        values = dict(zip(self.parts, map(read, self.inputs), strict=True))
        return np.asarray(frozen_trees.dequantize(values)) if self.is_frozen else values[""]


def find_parameters(specs: Mapping[Name, Spec]) -> Iterator[Parameter]:
    """Other 8-bit and 4-bit tensors are none: they mean nothing without the scales beside them."""
    beneath = collections.Counter(name[:n] for name in specs for n in range(len(name)))
    matrices: dict[tuple[Name, Name], dict[str, Any]] = collections.defaultdict(dict)
    for name, spec in specs.items():
        is_boxed = name[1:][-1:] == ("value",) and beneath[name[:-1]] == 1
        stem, box = (name[:-1], name[-1:]) if is_boxed else (name, ())
        if stem and frozen_trees.is_part(stem[-1]):
            matrices[stem[:-1], box][stem[-1]] = jax.ShapeDtypeStruct(*spec)
        elif spec.dtype in _STORAGE_DTYPES:
            yield Parameter(stem, box, {"": jax.ShapeDtypeStruct(*spec)})
    for (name, box), parts in matrices.items():
        if not frozen_trees.is_frozen(parts) or beneath[name] != 2:
            raise ValueError(
                f"{'/'.join(name)!r} is not the codes and the scales of one frozen matrix. If the "
                "checkpoint has several files, name their index."
            )
        yield Parameter(name, box, parts)
