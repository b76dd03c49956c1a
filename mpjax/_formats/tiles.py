"""Which parameters are matrices to freeze, and how many scales each of their axes gets.

The roles of the axes come from the layer that reads the matrix, or else from its name and shape. A
wrong guess costs accuracy or speed, and never gives a wrong matrix.
"""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from mpjax._formats.matrix_codes import Shape
from mpjax._formats.precision import Precision

BLOCK = 64
_SMALLEST_TILE = 16  # Below this, nf4 with its scales saves little on int8.
_SHARDS_TO_ALLOW = 8

# Stacked for a scan, these have two axes or more.
_VECTOR = re.compile(r"(.*_)?(bias|biases|b|scale|gamma|beta|offset|gain|norm)")
_NORM = re.compile(r"(.*norm|ln)(_?\d+|_f)?")
# A row of these is an output: an embedding's table, and PyTorch's and Equinox's layout.
_BY_ROW = re.compile(r".*embed.*|weight|wte|wpe")
# An adapter is there to be trained, whatever its rank.
_ADAPTER = re.compile(r"(.*_)?lora_?(a|b|down|up)(_.*)?", re.IGNORECASE)
_JOINING_HEADS = re.compile(r"out|o|wo|(o|out)_proj|output")
_HOLDS_AN_ARRAY = re.compile(rf"kernel|w|weight|embedding|{_VECTOR.pattern}")


class Axes(NamedTuple):
    """A weight's axes by role, counted from the end. Any others count layers or experts."""

    inputs: Shape
    outputs: Shape
    taps: Shape = ()


def words_of(path: Sequence[str]) -> tuple[str, ...]:
    """The same for a path that was saved flat, as "mlp.kernel" or "mlp/kernel".

    The key that an array with named axes adds to a parameter's name is left out.
    """
    words = tuple(word for key in path for word in re.split(r"[/.]", key))
    is_boxed = words[1:][-1:] in (("0",), ("array",)) and _HOLDS_AN_ARRAY.fullmatch(words[-2])
    return words[:-1] if is_boxed else words


def is_named_to_stay_wide(path: Sequence[str]) -> bool:
    """Whether it has the name of a bias, of a norm's parameter or of an adapter."""
    words = [word.lower() for word in ("", "", *words_of(path))]
    is_vector = _VECTOR.fullmatch(words[-1]) or _NORM.fullmatch(words[-2])
    return bool(is_vector) or any(map(_ADAPTER.fullmatch, words[-3:]))


def torch_convolution(path: Sequence[str], shape: Shape) -> Axes | None:
    """The axes of a kernel of shape (outputs, inputs, *taps). A stack of matrices has none."""
    if words_of(path)[-1:] != ("weight",) or len(shape) < 3 or min(shape[-2:]) >= BLOCK:
        return None
    summed = tuple(range(1 - len(shape), 0))
    return Axes(summed, (-len(shape),), taps=summed[1:])


def scale_grid(
    path: Sequence[str], shape: Shape, precision: Precision, read_as: Sequence[Axes] = ()
) -> Shape | None:
    """The shape of a parameter's scales, or None for a vector, a small matrix or an adapter.

    Args:
        path: Its name.
        shape: Its shape.
        precision: The format to freeze it in.
        read_as: Its axes in each layer that reads it, if those are known.
    """
    if len(shape) < 2 or 0 in shape or is_named_to_stay_wide(path):
        return None
    guess = _guess(path, shape)
    # A guess that a layer bears out stands, so that a new template fits an old checkpoint.
    if guess and (not read_as or any(_bears_out(axes, guess) for axes in read_as)):
        axes = guess
    elif not (axes := _first_large(shape, read_as)):  # type: ignore[assignment]
        return None
    summed = tuple(dict.fromkeys((*axes.inputs, *axes.taps)))
    if precision is Precision.INT8:
        return tuple(1 if axis - len(shape) in summed else n for axis, n in enumerate(shape))
    if not axes.taps:
        return _blocks(shape, (*summed, *axes.outputs))
    # Filters differ in strength, so no tile spans two. A byte needs two values of the last axis.
    grid = _blocks(shape, summed)
    is_packed = shape[-1] > 1 and math.prod(shape) >= _SMALLEST_TILE * math.prod(grid)
    return grid if is_packed else None


def _bears_out(axes: Axes, guess: Axes) -> bool:
    summed = {*axes.inputs, *axes.taps}
    return summed.issuperset(guess.inputs) and summed.isdisjoint(guess.outputs)


def _first_large(shape: Shape, candidates: Sequence[Axes]) -> Axes | None:
    def is_large(axes: Axes) -> bool:
        return all(math.prod(shape[axis] for axis in side) >= BLOCK for side in axes[:2])

    return next(filter(is_large, candidates), None)


def _guess(path: Sequence[str], shape: Shape) -> Axes | None:
    """The likely axes of a matrix of this name and shape, unless it is small."""
    module, name = (each.lower() for each in ("", "", *words_of(path))[-2:])
    if _BY_ROW.fullmatch(name):
        return _first_large(shape, [Axes((-1,), (-2,))])
    candidates = [Axes((-2,), (-1,))]
    joins_heads = _JOINING_HEADS.fullmatch(module)
    if len(shape) > 2:
        first, second, last = shape[-3:]
        if joins_heads and first * second == last:
            candidates = [Axes((-2, -3), (-1,))]
        elif first > second and (second < BLOCK or first == second * last):  # Into heads.
            candidates = [Axes((-3,), (-1, -2))]
    if len(shape) == 4 and name == "kernel":  # Attention's, with layers stacked on the second axis.
        candidates.append(Axes((-2, -4), (-1,)) if joins_heads else Axes((-4,), (-1, -2)))
    return _first_large(shape, candidates)


def _blocks(shape: Shape, axes: Shape) -> Shape:
    """Tiles of 64 values on `axes`, along the first as far as that leaves each easy to shard."""
    grid = list(shape)

    def is_short() -> bool:
        return math.prod(shape) < BLOCK * math.prod(grid)

    for spared in (_SHARDS_TO_ALLOW, 4, 2, 1):
        for axis in axes:
            while is_short() and grid[axis] % (2 * spared) == 0:
                grid[axis] //= 2
    # An odd last axis keeps a scale for each value, by which its length is known.
    rest = [axis for axis in axes if axis != -1 or shape[-1] % 2 == 0]
    while is_short() and any(grid[axis] > 1 for axis in rest):
        factor, axis = min((n, axis) for axis in rest for n in prime_factors(grid[axis]))
        grid[axis] //= factor
    return tuple(grid)


def prime_factors(number: int) -> set[int]:
    for factor in range(2, math.isqrt(number) + 1):
        if number % factor == 0:
            return {factor} | prime_factors(number // factor)
    return {number} - {1}
