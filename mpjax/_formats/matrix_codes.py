"""A frozen matrix as codes and scales. It is a stored format: see docs/stored-formats.md.

Both arrays have the matrix's rank, and each scale covers one tile of it. So the shapes say all
that decoding needs, and slicing or sharding both arrays alike does the same to the matrix.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from mpjax._formats.devices import with_auto_axes
from mpjax._formats.precision import Precision
from mpjax._formats.quantizers import INT8_MAX

Shape = tuple[int, ...]

FROZEN = (Precision.INT8, Precision.NF4)

# Quantiles of the normal distribution, from Dettmers et al. 2023, "QLoRA".
NF4_LEVELS = np.array(
    [
        *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
    ],
    np.float32,
)
_SLAB = 2**22  # Values that are quantized at a time.


def matrix_shape(codes: Any, scales: Any) -> Shape:
    """Two nf4 codes share a byte. An odd last axis shows in its having a scale for each value."""
    if codes.dtype == np.int8:
        return tuple(codes.shape)
    is_odd = scales.shape[-1] > codes.shape[-1]
    return (*codes.shape[:-1], scales.shape[-1] if is_odd else 2 * codes.shape[-1])


def check_layout(codes: Any, scales: Any, precision: Precision) -> None:
    fits = codes.dtype == precision.jax_dtype and codes.ndim == scales.ndim > 0
    if fits and jnp.issubdtype(scales.dtype, jnp.floating):
        shape = matrix_shape(codes, scales)
        is_whole = precision is Precision.INT8 or (shape[-1] + 1) // 2 == codes.shape[-1]
        if is_whole and not any(
            n % max(count, 1) for n, count in zip(shape, scales.shape, strict=True)
        ):
            return
    raise ValueError(
        f"{codes.dtype}{list(codes.shape)} and {scales.dtype}{list(scales.shape)} are not the "
        f"codes and scales of one {precision} matrix. Do not cast or average them, and slice or "
        "shard both alike."
    )


def quantize(matrix: Any, precision: Precision, grid: Shape) -> tuple[Any, Any]:
    """The codes, and scales of the shape `grid`. Both are sharded as the matrix is."""
    whole: Any = functools.partial(_quantize, precision=precision, grid=grid)
    if isinstance(matrix, np.ndarray):
        return _in_slabs(matrix, precision, grid)
    is_traced = isinstance(matrix, jax.core.Tracer)
    sharding = jax.typeof(matrix).sharding if is_traced else matrix.sharding
    *rows, width = matrix.shape
    packed = (*rows, (width + 1) // 2 if precision is Precision.NF4 else width)
    shapes = jax.ShapeDtypeStruct(packed, precision.dtype), jax.ShapeDtypeStruct(grid, np.float32)
    if not isinstance(sharding, NamedSharding) or sharding.mesh.empty:
        if isinstance(matrix, jax.ShapeDtypeStruct):
            return shapes
        return (
            whole(matrix) if is_traced or matrix.committed else _in_slabs(matrix, precision, grid)
        )
    shardings = tuple(_fitted(sharding, part.shape) for part in shapes)
    if isinstance(matrix, jax.ShapeDtypeStruct):
        return tuple(x.update(sharding=s) for x, s in zip(shapes, shardings, strict=True))
    whole = with_auto_axes(whole, shardings)
    return whole(matrix) if is_traced else jax.jit(whole, out_shardings=shardings)(matrix)


def dequantize(codes: jax.Array, scales: jax.Array) -> jax.Array:
    """The matrix, in the dtype of `scales`."""
    return with_auto_axes(_dequantize, jax.typeof(codes).sharding)(codes, scales)


def refine(scales: jax.Array, grid: Shape) -> jax.Array:
    """The same scales for smaller tiles."""
    return with_auto_axes(lambda x: _spread(x, grid), jax.typeof(scales).sharding)(scales)


def _spread(scales: jax.Array, shape: Shape) -> jax.Array:
    """Each scale repeated over its tile of an array of `shape`."""
    axes = tuple(range(0, 2 * len(shape), 2))
    return lax.broadcast_in_dim(scales, _tiled(shape, scales.shape), axes).reshape(shape)


def _tiled(shape: Shape, grid: Shape) -> Shape:
    """Each axis as two: which tile, and where in it."""
    return tuple(
        n for length, count in zip(shape, grid, strict=True) for n in (count, length // count)
    )


@functools.partial(jax.jit, static_argnames=("precision", "grid"))
def _quantize(matrix: jax.Array, precision: Precision, grid: Shape) -> tuple[jax.Array, jax.Array]:
    matrix = matrix.astype(jnp.float32)
    tiles = matrix.reshape(_tiled(matrix.shape, grid))
    # A maximum may drop a NaN, which must reach the scale to be seen.
    sizes = jnp.where(jnp.isnan(tiles), jnp.inf, jnp.abs(tiles))
    amaxes = sizes.max(tuple(range(1, tiles.ndim, 2)))
    ratios = matrix / _spread(jnp.where(amaxes > 0, amaxes, 1), matrix.shape)
    if precision is Precision.INT8:
        return jnp.rint(ratios * INT8_MAX).astype(jnp.int8), amaxes / INT8_MAX
    codes: Any = sum(
        (ratios > edge).astype(jnp.uint8) for edge in (NF4_LEVELS[1:] + NF4_LEVELS[:-1]) / 2
    )
    codes = jnp.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, codes.shape[-1] % 2)])
    return codes[..., 0::2] | codes[..., 1::2] << 4, amaxes


@jax.jit
def _dequantize(codes: jax.Array, scales: jax.Array) -> jax.Array:
    shape = matrix_shape(codes, scales)
    if codes.dtype == np.int8:
        return codes.astype(scales.dtype) * _spread(scales, shape)
    pairs = codes[..., None] >> np.array([0, 4], np.uint8)
    table = NF4_LEVELS.astype(scales.dtype)
    levels = lax.platform_dependent(
        pairs,
        cpu=functools.partial(_looked_up, levels=table),
        default=functools.partial(_level, levels=table),
    )
    return levels.reshape(*shape[:-1], 2 * codes.shape[-1])[..., : shape[-1]] * _spread(
        scales, shape
    )


def _level(codes: jax.Array, levels: np.ndarray) -> Any:
    """A tree of selects, which every compiler fuses. A TPU would run a gather value by value."""
    half = len(levels) // 2
    if not half:
        return levels[0]
    return jnp.where(codes & half, _level(codes, levels[half:]), _level(codes, levels[:half]))


def _looked_up(codes: jax.Array, levels: np.ndarray) -> jax.Array:
    """In a scan, a CPU runs the tree of selects several times more slowly than this."""
    return jnp.asarray(levels).at[codes & 15].get(mode="promise_in_bounds")


def _in_slabs(matrix: Any, precision: Precision, grid: Shape) -> tuple[jax.Array, jax.Array]:
    """So that no wide copy of a large matrix is made, on the host or on the device."""
    axes = range(matrix.ndim - (precision is Precision.NF4))
    axis = max(axes, key=grid.__getitem__)
    tiles = max(1, _SLAB * grid[axis] // math.prod(matrix.shape))
    side, parts = matrix.shape[axis] // grid[axis], []
    for start in range(0, grid[axis], tiles):
        count = min(tiles, grid[axis] - start)
        slab = matrix[(slice(None),) * axis + (slice(start * side, (start + count) * side),)]
        part = _quantize(slab, precision, (*grid[:axis], count, *grid[axis + 1 :]))
        parts.append(jax.block_until_ready(part))
    codes, scales = (jnp.concatenate(each, axis) for each in zip(*parts, strict=True))
    return codes, scales


def _fitted(sharding: NamedSharding, shape: Shape) -> NamedSharding:
    """`sharding`, but for the axes of `shape` that it does not divide."""

    def count(axes: Any) -> int:
        names = axes if isinstance(axes, tuple) else () if axes is None else (axes,)
        return math.prod(sharding.mesh.shape[name] for name in names)

    spec = (
        None if n % count(axes) else axes for axes, n in zip(sharding.spec, shape, strict=False)
    )
    return sharding.update(spec=PartitionSpec(*spec))
