"""The roles of a batch's named fields, some of which forbid narrowing."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mpjax._policy.leaves import is_float_dtype, names_on


@dataclasses.dataclass(frozen=True, kw_only=True)
class Field:
    """What a named field of a batch is. Any role but `per_atom` and `rank` keeps it wide.

    Example:
        >>> forces = Field(target=True, gradient=True, per_atom=True, rank=1)
        >>> forces.keeps_wide
        True

    Attributes:
        integer: It has an integer dtype.
        index: It indexes or counts other fields, and so is an integer too.
        whole: It is a whole number held as a float, such as a total charge.
        target: The loss compares predictions with it.
        differentiated: It is an input with respect to which the model is differentiated.
        gradient: It is a derivative, such as a force.
        uncertainty: It is the variance or standard deviation of a target.
        per_atom: It has one entry for each atom (or node, or token), not for each example.
        rank: The tensor rank of one entry: 0 for a scalar, 1 for a vector.
    """

    integer: bool = False
    index: bool = False
    whole: bool = False
    target: bool = False
    differentiated: bool = False
    gradient: bool = False
    uncertainty: bool = False
    per_atom: bool = False
    rank: int = 0

    def __post_init__(self) -> None:
        for role, value in vars(self).items():
            if role != "rank" and not isinstance(value, bool):
                raise TypeError(f"{role} must be True or False, not {value!r}.")
        if type(self.rank) is not int or self.rank < 0:
            raise ValueError(f"rank must be an int from 0 (a scalar) up, not {self.rank!r}.")
        if self.index:
            object.__setattr__(self, "integer", True)
        if self.integer and (self.whole or self.differentiated or self.gradient):
            raise ValueError(
                "An integer field cannot be whole, differentiated or a gradient: those are floats. "
                "For a whole number held as a float, write Field(whole=True) alone."
            )

    @property
    def keeps_wide(self) -> bool:
        """Whether it has a role that forbids narrowing."""
        return any(value for role, value in vars(self).items() if role not in ("per_atom", "rank"))

    def __repr__(self) -> str:
        roles = ", ".join(f"{role}={value}" for role, value in vars(self).items() if value)
        return f"Field({roles})"


_Entry = tuple[str, Field, tuple[int, ...]]  # A leaf's path, its roles and its shape.

_NO_ROLE = Field()
_GRADIENT = Field(gradient=True)
# For each layout, the axes before those of one entry: of a field for each atom, and of any other.
_LAYOUTS = {
    "a concatenated batch": (("atoms",), ("examples",)),
    "a padded batch": (("examples", "atoms"), ("examples",)),
    "one example": (("atoms",), ()),
}


class Fields:
    """An immutable, hashable registry of field roles, for `fields=` of the casts and `autocast`.

    Besides the registered names, `X_var` and `X_std` are uncertainties of a target `X`, and any
    `X_grad` is a gradient. Other names have no role.

    Example:
        >>> fields = Fields({"price": Field(target=True)}).register("day", Field(whole=True))
        >>> fields.is_target("price"), fields.is_uncertainty("price_std"), fields.is_whole("x")
        (True, True, False)

    Args:
        fields: A `Field` for each name.
        **named: More of them, as keywords.
    """

    __slots__ = ("_fields",)
    _fields: dict[str, Field]

    def __init__(
        self, fields: "Mapping[str, Field] | Fields | None" = None, /, **named: Field
    ) -> None:
        fields = {} if fields is None else fields
        if not isinstance(fields, (Mapping, Fields)):
            raise TypeError(
                f"Expected a Field for each name, such as Fields({{'y': Field(target=True)}}), "
                f"or mpjax.fields.ATOMISTIC, not {fields!r}."
            )
        merged = {name: fields[name] for name in fields} | named
        for name, field in merged.items():
            if not isinstance(name, str) or not isinstance(field, Field):
                raise TypeError(
                    f"Expected a name and a Field, such as 'y': Field(target=True), "
                    f"not {name!r}: {field!r}."
                )
        object.__setattr__(self, "_fields", merged)

    def register(self, name: str, field: Field | None = None, **roles: Any) -> "Fields":
        """Returns a new registry in which `name` is `field`, or `Field(**roles)`."""
        if field is not None and roles:
            raise TypeError(f"Give {name!r} either a Field or roles as keywords, not both.")
        return Fields({**self._fields, name: Field(**roles) if field is None else field})

    def __getitem__(self, name: str) -> Field:
        """The roles of `name`: registered, implied by its suffix, or none."""
        if name in self._fields:
            return self._fields[name]
        base, underscore, suffix = str(name).rpartition("_")
        if underscore and suffix == "grad":
            return _GRADIENT
        if suffix in ("var", "std") and (target := self._fields.get(base, _NO_ROLE)).target:
            return Field(uncertainty=True, per_atom=target.per_atom, rank=target.rank)
        return _NO_ROLE

    def is_integer(self, name: str) -> bool:
        """Whether `name` has an integer dtype, as every index does."""
        return self[name].integer

    def is_index(self, name: str) -> bool:
        """Whether `name` indexes or counts other fields."""
        return self[name].index

    def is_whole(self, name: str) -> bool:
        """Whether `name` is a whole number held as a float."""
        return self[name].whole

    def is_target(self, name: str) -> bool:
        """Whether the loss compares predictions with `name`."""
        return self[name].target

    def is_differentiated(self, name: str) -> bool:
        """Whether the model is differentiated with respect to `name`."""
        return self[name].differentiated

    def is_gradient(self, name: str) -> bool:
        """Whether `name` is a derivative."""
        return self[name].gradient

    def is_uncertainty(self, name: str) -> bool:
        """Whether `name` is the variance or standard deviation of a target."""
        return self[name].uncertainty

    def is_per_atom(self, name: str) -> bool:
        """Whether `name` has one entry for each atom."""
        return self[name].per_atom

    def rank(self, name: str) -> int:
        """The tensor rank of one entry of `name`."""
        return self[name].rank

    def keeps_wide(self, path: str | Iterable[Any]) -> bool:
        """Whether a name, or any name on a JAX key path, has a role that forbids narrowing."""
        keys = [path] if isinstance(path, str) else path
        return any(self[name].keeps_wide for name in names_on(keys))

    def check(self, batch: Any, *, leading_axes: int = 0) -> None:
        """Raises `ValueError` naming each field of `batch` that has a wrong dtype or rank.

        The batch may be one example, examples concatenated along the atoms' axis, or examples
        padded and stacked. It need not hold every field. Only shapes and dtypes are read, so
        this works under `jit`.

        Args:
            batch: Any pytree, with the fields at any depth.
            leading_axes: How many more axes, such as one over devices, stand before the batch's.
        """
        if faults := _find_faults(self, batch, leading_axes):
            raise ValueError("\n  ".join(["The batch does not fit its fields:", *faults]))

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __contains__(self, name: object) -> bool:
        return name in self._fields

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fields) and self._fields == other._fields

    def __hash__(self) -> int:
        return hash(frozenset(self._fields.items()))

    def __repr__(self) -> str:
        return f"Fields({self._fields})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Fields, (self._fields,)

    def __setattr__(self, name: str, value: Any) -> None:
        raise dataclasses.FrozenInstanceError("Fields is immutable: register returns a new one")


def as_fields(fields: Mapping[str, Field] | Fields) -> Fields:
    """Reads a `fields=` argument, with a clear error for what is no registry."""
    return fields if isinstance(fields, Fields) else Fields(fields)


def _find_faults(fields: Fields, batch: Any, leading_axes: int) -> list[str]:
    """One sentence for each fault, starting with the field's path."""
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
                siblings[path[:-1]].append((label, field, np.shape(leaf)))
    for entries in siblings.values():
        # A batch does not say how it is laid out, so it is held to the layout it fits best.
        by_layout = [_rank_faults(entries, layout, leading_axes) for layout in _LAYOUTS]
        best_fit = min(by_layout, key=len)
        faults += best_fit
    return faults


def _dtype_faults(field: Field, leaf: Any) -> Iterator[str]:
    dtype = leaf.dtype if hasattr(leaf, "dtype") else np.asarray(leaf).dtype
    if field.integer:
        if not jnp.issubdtype(dtype, jnp.integer):
            yield f"is {dtype}, and must have an integer dtype."
    elif not is_float_dtype(dtype):
        yield f"is {dtype}, and must be float32 or float64 (or be registered as an integer)."
    elif dtype.itemsize < 4:
        yield f"is {dtype}, and must be float32 or float64: pass fields= wherever it is cast."


def _rank_faults(entries: list[_Entry], layout: str, leading_axes: int) -> list[str]:
    faults, (per_atom, per_example) = [], _LAYOUTS[layout]
    for label, field, shape in entries:
        outer = per_atom if field.per_atom else per_example
        axes = ("leading",) * leading_axes + outer + ("component",) * field.rank
        if len(shape) != len(axes):
            faults.append(
                f"{label} has shape {shape}, but its rank is {field.rank}, so in {layout} "
                f"its axes are ({', '.join(axes)})."
            )
    return faults
