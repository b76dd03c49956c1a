"""Finding the fields of a batch whose dtype or rank goes against their role."""

import collections
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mpjax._policy.leaves import is_float_dtype, names_on


class _Layout(NamedTuple):
    """The axes that stand before those of one entry."""

    name: str
    per_atom: tuple[str, ...]
    per_example: tuple[str, ...]


_LAYOUTS = (
    _Layout("a concatenated batch", ("atoms",), ("examples",)),
    _Layout("a padded batch", ("examples", "atoms"), ("examples",)),
    _Layout("one example", ("atoms",), ()),
)


class _Entry(NamedTuple):
    label: str
    field: Any
    shape: tuple[int, ...]


def find_faults(fields: Any, batch: Any, leading_axes: int) -> list[str]:
    """One sentence for each fault against the `Fields`, starting with the field's path."""
    faults: list[str] = []
    siblings = collections.defaultdict(list)
    for path, leaf in jax.tree.leaves_with_path(batch):
        label = jax.tree_util.keystr(path, simple=True, separator="/")
        name = next((name for name in names_on(reversed(path)) if fields[name].keeps_wide), None)
        if name is not None:
            faults += (f"{label} {fault}" for fault in _dtype_faults(fields[name], leaf))
        for name in names_on(path[-1:]):
            field = fields[name]
            # An index may count examples or pairs, and an `X_grad`'s rank is not declared.
            if (name in fields or field.uncertainty) and not field.index:
                siblings[path[:-1]].append(_Entry(label, field, np.shape(leaf)))
    for entries in siblings.values():
        # A batch does not say how it is laid out, so it is held to the layout it fits best.
        by_layout = [_rank_faults(entries, layout, leading_axes) for layout in _LAYOUTS]
        best_fit = min(by_layout, key=len)
        faults += best_fit
    return faults


def _dtype_faults(field: Any, leaf: Any) -> Iterator[str]:
    dtype = leaf.dtype if hasattr(leaf, "dtype") else np.asarray(leaf).dtype
    if field.integer:
        if not jnp.issubdtype(dtype, jnp.integer):
            yield f"is {dtype}, and must have an integer dtype."
    elif not is_float_dtype(dtype):
        yield f"is {dtype}, and must be float32 or float64 (or be registered as an integer)."
    elif dtype.itemsize < 4:
        yield f"is {dtype}, and must be float32 or float64: pass fields= wherever it is cast."


def _rank_faults(entries: list[_Entry], layout: _Layout, leading_axes: int) -> list[str]:
    faults = []
    for label, field, shape in entries:
        outer = layout.per_atom if field.per_atom else layout.per_example
        axes = ("leading",) * leading_axes + outer + ("component",) * field.rank
        if len(shape) != len(axes):
            faults.append(
                f"{label} has shape {shape}, but its rank is {field.rank}, so in {layout.name} "
                f"its axes are ({', '.join(axes)})."
            )
    return faults
