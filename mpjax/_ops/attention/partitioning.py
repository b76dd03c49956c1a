"""Cutting a kernel that XLA cannot look into: over cards, or into calls that are small enough.

All operands are cut alike along the batch and the heads. Cards that share out anything else, such
as the sequence, take a share of those in its place where they divide. The rest is gathered.

Cards are known here only by their number in the program. So nothing needs a mesh or a device, and
a card's share may be one that no mesh can name, as when four cards hold two heads.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.extend import core
from jax.interpreters import mlir

from mpjax._jaxpr import compat

# For each axis of an array, that of the scores. None for the keys' positions, depth and size 1.
Axes = tuple[int | None, ...]
Compute = Callable[..., Sequence[jax.Array]]
_CARDS = "mpjax_cards"


class Signature(NamedTuple):
    """Which axis of the scores each axis of an operand or result runs along.

    Results that lack an axis are gradients, and are summed over it.
    """

    operands: tuple[Axes, ...]
    results: tuple[Axes, ...]

    @classmethod
    def of(cls, arrays: Sequence[Any], moving: Sequence[int] | None) -> "Signature":
        """That of the forward pass, or with `moving`, of the backward pass."""
        rows = tuple(range(arrays[0].ndim - 1))
        queries, keys = (*rows, None), (*range(arrays[1].ndim - 2), None, None)
        extras = (
            tuple(None if size == 1 else axis for axis, size in zip(queries, x.shape, strict=True))
            for x in arrays[3:]
        )
        own = (queries, keys, keys, *extras)
        copies = len(jax.tree.leaves(arrays[0]))  # Codes are followed by their scales.
        leaves = tuple(axes for i, axes in enumerate(own) for _ in range(copies if i < 3 else 1))
        results = (*[queries] * copies, rows)
        if moving is None:
            return cls(leaves, results)
        return cls((*leaves, *results, queries), tuple(own[i] for i in moving))


def in_pieces(
    compute: Compute, signature: Signature, groups: Sequence[range], most: int, *operands: jax.Array
) -> Sequence[jax.Array]:
    """`compute(*operands)`, by calls in which no group of axes holds more than `most` entries."""
    shape = operands[0].shape
    sizes = {group: math.prod(shape[axis] for axis in group) for group in groups}
    group = max(groups, key=sizes.__getitem__)
    if sizes[group] <= most:
        return compute(*operands)
    axis = max(group, key=shape.__getitem__)
    step, pieces = -(-shape[axis] // -(-sizes[group] // most)), []
    for start in range(0, shape[axis], step):
        stop = min(start + step, shape[axis])
        parts = (
            lax.slice_in_dim(x, start, stop, axis=axis) if axis in axes else x
            for x, axes in zip(operands, signature.operands, strict=True)
        )
        pieces.append(in_pieces(compute, signature, groups, most, *parts))
    return [
        jnp.concatenate(parts, axis)
        if axis in axes
        else jnp.stack(parts).sum(0, np.float32).astype(parts[0].dtype)
        for parts, axes in zip(zip(*pieces, strict=True), signature.results, strict=True)
    ]


def lower_plainly(compute: Compute, context: Any, *operands: Any) -> Any:
    """With no sharding in any type. The primitives' own rules have typed their results."""
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        avals = [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in context.avals_in]
        return mlir.lower_fun(compute)(context.replace(avals_in=avals), *operands)


# A card's program is traced as the step is compiled, under whatever mesh is set then. Behind this
# primitive it is free of that mesh, whose constraints nothing would remove after partitioning.
_plainly_p = core.Primitive("mpjax_plainly")
_plainly_p.multiple_results = True
_plainly_p.def_abstract_eval(lambda *avals, compute, results: results)
mlir.register_lowering(
    _plainly_p, lambda context, *xs, compute, results: lower_plainly(compute, context, *xs)
)


def partitioned(compute: Compute, signature: Signature, can_cut_rows: bool) -> Compute:
    """`compute` as a call that each card makes on its share."""

    def partition(_: Any, operands: Any, results: Any) -> Any:
        candidates = zip(
            (*operands, *results), (*signature.operands, *signature.results), strict=True
        )
        grids = (_grid(x, axes, operands[0].shape, can_cut_rows) for x, axes in candidates)
        grid = min(grids, key=lambda grid: grid.shape[-1])
        shardings = tuple(_sharding(grid, axes) for axes in signature.results)
        shares = tuple(
            jax.core.ShapedArray(sharding.shard_shape(x.shape), x.dtype)
            for x, sharding in zip(results, shardings, strict=True)
        )
        own = functools.partial(_on_one_card, compute, signature, grid)
        return (
            jax.sharding.Mesh(np.arange(grid.size), (_CARDS,)),
            functools.partial(_plainly_p.bind, compute=own, results=shares),
            shardings,
            tuple(_sharding(grid, axes) for axes in signature.operands),
        )

    call: Any = custom_partitioning(lambda *operands: tuple(compute(*operands)))
    call.def_partition(partition, decode_shardings=False, sharding_rule=_rule(signature))
    return call


def _rule(signature: Signature) -> SdyShardingRule:
    def mapping(name: str, axes: Axes) -> ArrayMapping:
        return ArrayMapping(
            *(f"{name}_{i}" if axis is None else f"scores_{axis}" for i, axis in enumerate(axes))
        )

    return SdyShardingRule(
        tuple(mapping(f"operand_{i}", axes) for i, axes in enumerate(signature.operands)),
        tuple(mapping(f"result_{i}", axes) for i, axes in enumerate(signature.results)),
    )


def _grid(x: Any, axes: Axes, queries: Sequence[int], can_cut_rows: bool) -> np.ndarray:
    """The cards, with an axis for each but the last of the scores, and one for equal shares.

    It is as close to the sharding of `x` as the kernel allows.
    """
    count = x.sharding.num_devices
    shares = x.sharding.devices_indices_map((count,) * x.ndim)
    starts = {card: tuple(span.start or 0 for span in share) for card, share in shares.items()}
    tiles = [len(set(along)) for along in zip(*starts.values(), strict=True)]
    cards = np.array(sorted(starts, key=lambda card: (starts[card], card)))

    rows = len(queries) - 2
    room = [*queries[:rows], queries[rows] if can_cut_rows else 1]
    pieces = [(axis, prime) for axis, n in zip(axes, tiles, strict=True) for prime in _primes(n)]
    targets = [rows + 1] * (len(pieces) + 1)
    for is_moved in (False, True):
        for i, (own, prime) in enumerate(pieces):
            wanted = [*range(rows)[::-1], rows] if is_moved else [own] * (own not in (None, rows))
            for axis in wanted:
                if targets[i] > rows and axis is not None and room[axis] % prime == 0:
                    targets[i], room[axis] = axis, room[axis] // prime
    cards = cards.reshape(*(prime for _, prime in pieces), -1)
    # A share that is moved to an axis cuts each of the shares that were there already.
    stays = [own == target for (own, _), target in zip(pieces, targets, strict=False)] + [False]
    order = sorted(range(cards.ndim), key=lambda i: (targets[i], not stays[i]))
    shape = [
        math.prod(size for size, target in zip(cards.shape, targets, strict=True) if target == axis)
        for axis in range(rows + 2)
    ]
    return cards.transpose(order).reshape(shape)


def _primes(number: int) -> list[int]:
    prime = next((n for n in range(2, number + 1) if number % n == 0), None)
    return [prime, *_primes(number // prime)] if prime else []


def _sharding(grid: np.ndarray, axes: Axes) -> jax.sharding.Sharding:
    own = [axis for axis in axes if axis is not None]
    tiles = [1 if axis is None else grid.shape[axis] for axis in axes]
    return compat.tiled_sharding(np.moveaxis(grid, own, range(len(own))).reshape(*tiles, -1))


def _on_one_card(
    compute: Compute, signature: Signature, grid: np.ndarray, *operands: jax.Array
) -> tuple[jax.Array, ...]:
    def summed(x: jax.Array, axes: Axes) -> jax.Array:
        lacking = [axis for axis in range(grid.ndim - 1) if axis not in axes]
        size = math.prod(grid.shape[axis] for axis in lacking)
        if size == 1:
            return x
        groups = np.moveaxis(grid, lacking, range(-len(lacking), 0)).reshape(-1, size).tolist()
        return lax.psum(x.astype(np.float32), _CARDS, axis_index_groups=groups).astype(x.dtype)

    return tuple(map(summed, compute(*operands), signature.results))
