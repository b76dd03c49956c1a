"""Finds the moments in an optax state, and stores the large ones narrow."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from mpjax._optimizer import blocks, grid, noise
from mpjax._optimizer.state import ABSENT, Blocks, Tree, is_absent, structure_of
from mpjax._policy.leaves import is_float_dtype

STATE_DTYPES = {"bf16": jnp.bfloat16, "int8": jnp.int8}
SMALLEST_NARROWED = 2048

_SIGNED, _UNSIGNED = jnp.int8, jnp.uint8
_ADAM = {"mu": _SIGNED, "nu": _UNSIGNED}
_TORCH_ADAM = {"exp_avg": _SIGNED, "exp_avg_sq": _UNSIGNED}

# By name, since optax exports only some of these classes. Left out on purpose: centred RMSProp,
# whose `nu - mu**2` rounding could make negative; AMSGrad's `nu`, whose running maximum would keep
# every upward rounding; and `EmaState`, which may hold averaged weights.
_MOMENTS: dict[str, dict[str, Any]] = {
    "DAdaptAdamWState": _TORCH_ADAM,
    "FactoredState": {"v": _UNSIGNED},
    "MomoAdamState": _TORCH_ADAM,
    "MomoState": {"exp_avg": _SIGNED},
    "MuonState": {"mu": _SIGNED},
    "ProdigyState": _TORCH_ADAM,
    "ScaleByAdaDeltaState": {"e_g": _UNSIGNED, "e_x": _UNSIGNED},
    "ScaleByAdamState": _ADAM,
    "ScaleByAdanState": {"m": _SIGNED, "v": _SIGNED, "n": _UNSIGNED},
    "ScaleByAdemamixState": {"m1": _SIGNED, "m2": _SIGNED, "nu": _UNSIGNED},
    "ScaleByAmsgradState": {"mu": _SIGNED},
    "ScaleByBeliefState": _ADAM,
    "ScaleByLionState": {"mu": _SIGNED},
    "ScaleByNovogradState": {"mu": _SIGNED},
    "ScaleByRmsState": {"nu": _UNSIGNED},
    "ScaleByRmsWithCountState": {"nu": _UNSIGNED},
    "ScaleBySM3State": {"nu": _SIGNED},
    "ScaleBySimplifiedAdEMAMixState": {"m": _SIGNED, "n": _UNSIGNED},
    "SophiaState": {"mu": _SIGNED},
    "TraceState": {"trace": _SIGNED},
}
MOMENT_NAMES = frozenset().union(*_MOMENTS.values())


def is_optax_state(node: object) -> bool:
    return type(node).__module__.startswith("optax.") and not is_absent(node)


def _moment_fields(node: object) -> dict[str, Any]:
    return _MOMENTS.get(type(node).__name__, {}) if is_optax_state(node) else {}


def _map_moments(fn: Callable[..., Tree], state: Tree, *others: Tree) -> Tree:
    """Replaces each moment's tree with `fn(code_dtype, moment, *the others' moments)`."""

    def visit(node: Any, *twins: Any) -> Any:
        replaced = {
            name: fn(code_dtype, *(getattr(each, name) for each in (node, *twins)))
            for name, code_dtype in _moment_fields(node).items()
        }
        return node._replace(**replaced) if replaced else node

    return jax.tree.map(visit, state, *others, is_leaf=lambda node: bool(_moment_fields(node)))


def are_unsigned(state: Tree) -> list[bool]:
    """For each leaf of a wide state, whether it is a second moment, which is never negative."""
    marked = _map_moments(lambda code, moment: jax.tree.map(lambda _: code, moment), state)
    return [leaf is _UNSIGNED for leaf in jax.tree.leaves(marked)]


def plan(state: Tree, kind: str, shard_shape: Callable[[Any, Any], blocks.Shape]) -> Tree:
    """`state` with shapes and dtypes in place of the moments that `kind` narrows.

    Args:
        state: The inner optimizer's wide state.
        kind: A key of `STATE_DTYPES`.
        shard_shape: Gives one shard's shape from a leaf's path in its moment, and the leaf.
    """

    def planned(dtype: Any, leaf: Any) -> Any:
        is_large = leaf.size >= SMALLEST_NARROWED and is_float_dtype(leaf.dtype)
        is_narrowed = is_large and leaf.dtype.itemsize > jnp.dtype(dtype).itemsize
        return jax.ShapeDtypeStruct(leaf.shape, dtype) if is_narrowed else leaf

    def exponents(path: Any, leaf: Any, codes: Any) -> Any:
        if codes is leaf:
            return ABSENT
        shape = blocks.block_grid(leaf.shape, shard_shape(path, leaf))
        return jax.ShapeDtypeStruct(shape, jnp.uint8)

    def plan_moment(code_dtype: Any, moment: Tree) -> Tree:
        if kind != "int8":
            return jax.tree.map(lambda leaf: planned(STATE_DTYPES[kind], leaf), moment)
        codes = jax.tree.map(lambda leaf: planned(code_dtype, leaf), moment)
        return Blocks(codes, jax.tree.map_with_path(exponents, moment, codes))

    return _map_moments(plan_moment, state)


def narrow(state: Tree, like: Tree, key: jax.Array) -> Tree:
    """Stores the moments of the wide `state` as those of `like` are stored."""
    keys = (noise.fork(key, number) for number in itertools.count())

    def rounded(leaf: Any, old: Any) -> Any:
        return _round_to_bf16(leaf, next(keys)) if old.dtype == jnp.bfloat16 != leaf.dtype else leaf

    def encoded(leaf: Any, codes: Any, exponents: Any) -> tuple[Any, Any]:
        if is_absent(exponents):
            return leaf, ABSENT
        return blocks.encode(leaf, next(keys), exponents.shape, codes.dtype)

    def narrow_moment(_: Any, moment: Tree, stored: Tree) -> Tree:
        if not isinstance(stored, Blocks):
            return jax.tree.map(rounded, moment, stored)
        structure = structure_of(moment)
        pairs = structure.flatten_up_to(jax.tree.map(encoded, moment, *stored))
        return Blocks(*(structure.unflatten(pair[part] for pair in pairs) for part in (0, 1)))

    return _map_moments(narrow_moment, state, like)


@jax.jit
def _round_to_bf16(moment: jax.Array, key: jax.Array) -> jax.Array:
    position = grid.round_stochastically(grid.position_of(moment, jnp.bfloat16), key)
    rounded = grid.value_at(position, jnp.bfloat16).astype(jnp.bfloat16)
    nearest = moment.astype(jnp.bfloat16)
    return grid.straight_through(jnp.where(jnp.isfinite(moment), rounded, nearest), nearest)


def decode(state: Tree) -> Tree:
    """`state` with the structure that the inner optimizer gave it, and 8-bit moments in f32."""

    def decoded(codes: Any, exponents: Any) -> Any:
        return codes if is_absent(exponents) else blocks.decode(codes, exponents)

    def decode_moment(_: Any, stored: Tree) -> Tree:
        return jax.tree.map(decoded, *stored) if isinstance(stored, Blocks) else stored

    return _map_moments(decode_moment, state)
