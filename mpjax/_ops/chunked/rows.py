"""Where the rows of a head, one for each token, are in a value that is computed from its logits."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


@dataclasses.dataclass(frozen=True, eq=False)
class View:
    """The rows, reshaped and sliced, as by a loss that flattens a batch or shifts its labels.

    Attributes:
        numbers: The number of the row at each position.
        parent: The view that this one is made from. The head's own has none.
        window: The part of `parent` that it keeps. With none, it is a reshape.
    """

    numbers: np.ndarray
    parent: "View | None" = None
    window: tuple[slice, ...] | None = None

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, View) and np.array_equal(self.numbers, other.numbers)
        )

    def __hash__(self) -> int:
        return hash(self.shape)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.numbers.shape

    def reshaped(self, shape: Sequence[int]) -> "View":
        return self if tuple(shape) == self.shape else View(self.numbers.reshape(shape), self)

    def sliced(self, window: Sequence[slice]) -> "View":
        numbers = self.numbers[*window]
        return self if numbers.shape == self.shape else View(numbers, self, tuple(window))

    def to_base(self, x: jax.Array, padding: str = "constant") -> jax.Array:
        """`x`, whose leading axes are this view, with `padding` for the rows that it lacks."""
        if self.parent is None:
            return x
        rest = x.shape[len(self.shape) :]
        if self.window is None:
            return self.parent.to_base(x.reshape(*self.parent.shape, *rest), padding)
        sizes = zip(self.window, self.parent.shape, strict=True)
        widths = [(part.start, size - part.stop) for part, size in sizes]
        return self.parent.to_base(jnp.pad(x, widths + [(0, 0)] * len(rest), padding), padding)

    def from_base(self, x: jax.Array) -> jax.Array:
        if self.parent is None:
            return x
        x = self.parent.from_base(x)
        if self.window is None:
            return x.reshape(*self.shape, *x.shape[len(self.parent.shape) :])
        return x[*self.window]


@dataclasses.dataclass(frozen=True)
class Rows:
    """For each axis of `view`, the axis of a value that holds it, or None if it is broadcast."""

    view: View
    axes: tuple[Any, ...]

    def of_one(self, shape: Sequence[Any]) -> tuple[Any, ...]:
        """The shape of one row of a value. It keeps the value's rank."""
        return tuple(1 if axis in self.axes else size for axis, size in enumerate(shape))

    def stack(self, x: jax.Array, padding: str) -> jax.Array:
        """The rows of `x`, along leading axes that are those of the base view."""
        held = [axis for axis in self.axes if axis is not None]
        sizes = [1 if axis is None else x.shape[axis] for axis in self.axes]
        one = self.of_one(x.shape)
        x = jnp.moveaxis(x, held, range(len(held))).reshape(*sizes, *one)
        return self.view.to_base(jnp.broadcast_to(x, (*self.view.shape, *one)), padding)

    def unstack(self, x: jax.Array) -> jax.Array:
        count = len(self.axes)
        x = lax.squeeze(self.view.from_base(x), [count + axis for axis in self.axes])
        return jnp.moveaxis(x, range(count), self.axes)
