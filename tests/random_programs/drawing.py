"""The random choices from which a program is built."""

import dataclasses
from collections.abc import Callable, Mapping

import numpy as np

BATCH, WIDTH, HIDDEN = 2, 32, 128
EXACT = "exact"  # The scope of matmuls that must stay wide.


@dataclasses.dataclass(frozen=True)
class Step:
    """A part of a model, which treats each example by itself, and keeps values near one in size.

    Attributes:
        run: Maps a stream of `(..., length, WIDTH)` and a dict of the layer's arrays to a new
            stream. It updates state by writing into the dict.
        prepare: Is like `run`, and comes before the container that `run` is in.
    """

    run: Callable
    prepare: Callable = lambda h, _: h


@dataclasses.dataclass
class Draw:
    """Makes the choices and the arrays of one layer. An array is known by the name returned.

    Attributes:
        traits: What holds around the layer: its containers, its way of differentiation, and
            what its policy is like.
        stack: The leading axes of its weights, if it is scanned over them.
        spelling: How many equal spellings to step on from the one that is drawn.
        words: The choices so far, to print.
        daring: How often a choice that has usual options is made among all of them.
    """

    rng: np.random.Generator
    length: int
    traits: frozenset[str]
    stack: tuple[int, ...] = ()
    spelling: int = 0
    words: list[str] = dataclasses.field(default_factory=list)
    weights: dict = dataclasses.field(default_factory=dict)
    inputs: dict = dataclasses.field(default_factory=dict)
    state: dict = dataclasses.field(default_factory=dict)
    daring: float = 0.5

    def choice(self, what, options, usual=()):
        """One of a list, or the value of one key of a table. Often it is one of the `usual`."""
        keys = list(usual if usual and self.rng.random() > self.daring else options)
        key = keys[self.rng.integers(len(keys))]
        if key is not None:
            self.words.append(f"{what}: {key}")
        return options[key] if isinstance(options, Mapping) else key

    def chance(self, what, probability=0.5):
        if is_so := self.rng.random() < probability:
            self.words.append(what)
        return is_so

    def normal(self, *shape):
        return self.rng.standard_normal(shape, np.float32)

    def weight(self, *shape, change=lambda w: w):
        scale = shape[-2] ** -0.5 if len(shape) > 1 else 0.5
        value = change(scale * self.normal(*self.stack, *shape))
        self.weights[name := f"w{len(self.weights)}"] = np.asarray(value, np.float32)
        return name

    def input(self, value):
        """An argument, whose first axis is the batch."""
        self.inputs[name := f"input{len(self.inputs)}"] = value
        return name

    def variable(self, name, value):
        """State, whose first axis is the batch."""
        self.state[name := "x" * len(self.state.keys() & {name}) + name] = np.float32(value)
        return name
