"""One moment in 8 bits a value, with one power-of-two unit for each block of about 32 values.

A signed code c stands for `c * |c|` units and an unsigned one for `c**4`, so a first moment and
the root of a second resolve about the same range, four to five decades. Rounding is stochastic and
unbiased in the moment itself, so a decay far smaller than a code's step still happens. A unit that
is a power of two seldom changes, and so seldom forces a block to be rounded afresh.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from mpjax._formats.matrix_codes import Shape
from mpjax._formats.rounding import bits_of, from_bits
from mpjax._formats.tiles import prime_factors
from mpjax._optimizer.noise import random_bits

_BLOCK_SIZE = 32
_SHARDS_TO_ALLOW = 8
_LARGEST_BITS = 254 << 23  # 2**127, so that rounding up stays finite.
_NOISE_BITS = 23


def block_grid(shape: Shape, shard_shape: Shape) -> Shape:
    """The number of blocks along each axis, such that no block crosses a shard's edge.

    It depends on the shape alone wherever it can, so that a checkpoint suits any mesh, and because
    a tracer does not show its sharding.
    """
    block = _block_shape(shape)
    if any(length % side for length, side in zip(shard_shape, block, strict=True)):
        block = _block_shape(shard_shape)
    return tuple(length // side for length, side in zip(shape, block, strict=True))


def _block_shape(shape: Shape) -> Shape:
    """Grows a tile by prime factors, sparing the factors of two that meshes divide by."""
    block = [1] * len(shape)

    def preference(choice: tuple[int, int]) -> tuple[Any, ...]:
        axis, factor = choice
        count = shape[axis] // block[axis]
        shards_left = (count & -count) // 2
        if factor == 2:
            return (3 if shards_left >= _SHARDS_TO_ALLOW else 1, shards_left, axis)
        return (2 if factor <= _BLOCK_SIZE else 0, -factor, axis)

    while math.prod(block) < min(_BLOCK_SIZE, math.prod(shape)):
        choices = [
            (axis, factor)
            for axis, length in enumerate(shape)
            for factor in prime_factors(length // block[axis])
        ]
        axis, factor = max(choices, key=preference)
        block[axis] *= factor
    return tuple(block)


def _reshape(values: jax.Array, shape: Shape, spec: Any) -> jax.Array:
    mesh = jax.typeof(values).sharding.mesh
    is_explicit = any(axes is not None for axes in spec)
    sharding = NamedSharding(mesh, PartitionSpec(*spec)) if is_explicit else None
    return jax.lax.reshape(values, shape, out_sharding=sharding)


def _split(values: jax.Array, axis: int, count: int) -> jax.Array:
    """Splits one axis in two: which of `count` blocks, and where in it."""
    shape, spec = list(values.shape), list(jax.typeof(values).sharding.spec)
    shape[axis : axis + 1] = count, shape[axis] // count
    spec.insert(axis + 1, None)
    return _reshape(values, tuple(shape), spec)


# A TPU pads a short last axis to 128. So these two work an axis at a time, and split the last one
# only while the array is at its smallest.
def _block_amaxes(values: jax.Array, grid: Shape) -> jax.Array:
    for axis, count in enumerate(grid):
        values = _split(values, axis, count).max(axis + 1)
    return values


def _times_power_of_two(values: jax.Array, biased_exponents: jax.Array) -> jax.Array:
    spread, spec = biased_exponents.astype(jnp.uint8), jax.typeof(values).sharding.spec
    for axis, length in reversed(list(enumerate(values.shape))):
        split = _split(spread, axis, spread.shape[axis])
        copies = jnp.zeros(
            (length // spread.shape[axis],) + (1,) * (values.ndim - axis - 1), "uint8"
        )
        spread = _reshape(split | copies, (*spread.shape[:axis], *values.shape[axis:]), spec)
    return values * from_bits(spread.astype(jnp.int32) << 23)


def _units(code: Any, is_signed: bool) -> Any:
    square = code * abs(code)
    return square if is_signed else square * square


@jax.jit
def decode(codes: jax.Array, exponents: jax.Array) -> jax.Array:
    units = _units(codes.astype(jnp.float32), codes.dtype == jnp.int8)
    return _times_power_of_two(units, exponents.astype(jnp.int32))


@functools.partial(jax.jit, static_argnames=("grid", "dtype"))
def encode(
    values: jax.Array, key: jax.Array, grid: Shape, dtype: Any
) -> tuple[jax.Array, jax.Array]:
    """Codes of `dtype` (int8, or uint8 for values that are never negative) and their exponents."""
    is_signed = dtype == jnp.int8
    top = np.float32(jnp.iinfo(dtype).max)
    # At `init` the values are constants, which XLA would take seconds a leaf to fold.
    largest_bits = jax.lax.optimization_barrier(jnp.int32(_LARGEST_BITS))
    size_bits = jnp.minimum(bits_of(jnp.abs(values.astype(jnp.float32))), largest_bits)

    # The smallest unit with which the top code reaches the block's amax.
    amax_bits = _block_amaxes(size_bits, grid)
    excess = amax_bits - int(_units(top, is_signed).view(np.int32))
    exponents = jnp.maximum(((excess + ((1 << 23) - 1)) >> 23) + 127, 1)

    units = _times_power_of_two(from_bits(size_bits), 254 - exponents)
    root = jnp.sqrt(units) if is_signed else jnp.sqrt(jnp.sqrt(units))
    below = jnp.minimum(jnp.floor(root), top - 1)
    low, high = _units(below, is_signed), _units(below + 1, is_signed)
    chance = random_bits(key, values.shape, _NOISE_BITS).astype(jnp.float32) * 2.0**-_NOISE_BITS
    code = jnp.where(units - low > chance * (high - low), below + 1, below)
    if is_signed:
        code = jnp.where(jnp.signbit(values), -code, code)
    else:
        # Optimizers divide by a second moment, so one rounded to zero would make a huge step.
        code = jnp.where(size_bits > 0, jnp.maximum(code, 1), code)
    return code.astype(dtype), exponents.astype(jnp.uint8)
