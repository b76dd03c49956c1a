"""Which parameters are matrices to freeze, and how many scales each of their axes gets.

Only a name and a shape decide, so that `init`, `convert` and a checkpoint's template agree. A
wrong guess at the roles of the axes costs accuracy or speed, and never gives a wrong matrix.
"""

import math
import re
from collections.abc import Sequence

from mpjax._formats.matrix_codes import Shape
from mpjax._formats.precision import Precision

BLOCK = 64
_SHARDS_TO_ALLOW = 8

# Stacked for a scan, these have two axes or more.
_VECTOR = re.compile(r"(.*_)?(bias|biases|b|scale|gamma|beta|offset|gain|norm)")
_NORM = re.compile(r"(.*norm|ln)(_?\d+|_f)?")
# A row of these is an output: an embedding's table, and PyTorch's and Equinox's layout.
_BY_ROW = re.compile(r".*embed.*|weight|wte|wpe")
# An adapter is there to be trained, whatever its rank.
_ADAPTER = re.compile(r"(.*_)?lora_?(a|b|down|up)(_.*)?", re.IGNORECASE)
_JOINING_HEADS = re.compile(r"out|o|wo|(o|out)_proj|output")


def words_of(path: Sequence[str]) -> tuple[str, ...]:
    """The same for a path that was saved flat, as "mlp.kernel" or "mlp/kernel"."""
    return tuple(word for key in path for word in re.split(r"[/.]", key))


def is_torch_convolution(path: Sequence[str], shape: Shape) -> bool:
    """Whether it is (outputs, inputs, *taps), and no stack of matrices."""
    return words_of(path)[-1:] == ("weight",) and len(shape) > 2 and min(shape[-2:]) < BLOCK


def scale_grid(
    path: Sequence[str], shape: Shape, precision: Precision, *, taps_last: bool = False
) -> Shape | None:
    """The shape of a parameter's scales, or None for a vector, a small matrix or an adapter."""
    if any(map(_ADAPTER.fullmatch, words_of(path)[-3:])):
        return None
    module, name = (each.lower() for each in ("", "", *words_of(path))[-2:])
    if len(shape) < 2 or 0 in shape or _VECTOR.fullmatch(name) or _NORM.fullmatch(module):
        return None
    inputs, outputs = _roles(module, name, shape)
    if taps_last:
        inputs, outputs = tuple(range(1 - len(shape), 0)), (-len(shape),)
        if precision is Precision.NF4 and shape[-1] == 1:  # A byte needs two values of that axis.
            return None
    if min(math.prod(shape[axis] for axis in axes) for axes in (inputs, outputs)) < BLOCK:
        return None
    if precision is Precision.INT8:
        return tuple(1 if axis - len(shape) in inputs else n for axis, n in enumerate(shape))
    if taps_last and math.prod(shape[1:-1]) >= BLOCK:
        return _blocks(shape, inputs)
    return _blocks(shape, (*inputs, *outputs))


def _roles(module: str, name: str, shape: Shape) -> tuple[Shape, Shape]:
    """The axes of the inputs and of the outputs. Any before them count layers, experts or taps."""
    if _BY_ROW.fullmatch(name):
        return (-1,), (-2,)
    if len(shape) > 2:
        first, second, last = shape[-3:]
        if _JOINING_HEADS.fullmatch(module) and first * second == last:
            return (-2, -3), (-1,)
        if first > second and (second < BLOCK or first == second * last):  # Into heads.
            return (-3,), (-1, -2)
    return (-2,), (-1,)


def _blocks(shape: Shape, axes: Shape) -> Shape:
    """Tiles of 64 values, along the inputs as far as that leaves every axis easy to shard."""
    grid = list(shape)

    def is_short() -> bool:
        return math.prod(shape) < BLOCK * math.prod(grid)

    for spared in (_SHARDS_TO_ALLOW, 4, 2, 1):
        for axis in axes:
            while is_short() and grid[axis] % (2 * spared) == 0:
                grid[axis] //= 2
    # An odd last axis keeps a scale for each value, by which its length is known.
    rest = [axis for axis in axes if axis != -1 or shape[-1] % 2 == 0]
    while is_short():
        factor, axis = min((n, axis) for axis in rest for n in prime_factors(grid[axis]))
        grid[axis] //= factor
    return tuple(grid)


def prime_factors(number: int) -> set[int]:
    for factor in range(2, math.isqrt(number) + 1):
        if number % factor == 0:
            return {factor} | prime_factors(number // factor)
    return {number} - {1}
