"""Moves parameters, and optimizer state with them, from one policy to another."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.tree_util import keystr

from mpjax._optimizer import grid, noise
from mpjax._optimizer.moments import is_optax_state
from mpjax._optimizer.placement import place_like
from mpjax._optimizer.search import our_state
from mpjax._optimizer.state import ABSENT, OptimizerState, Tree, is_absent, is_ours, structure_of
from mpjax._optimizer.transfer import check_range, transfer
from mpjax._optimizer.transform import check_transformation
from mpjax._optimizer.weights import exact_weight
from mpjax._policy import get_policy
from mpjax._policy.leaves import is_float_array

_ARRAYS = (jax.Array, np.ndarray, jax.ShapeDtypeStruct)


def convert(params: Tree, to: Any, tx: Any = None, opt_state: Tree = None) -> tuple[Tree, Tree]:
    """Moves a run to another policy, or between plain optax and `optimizer`.

    The old residual is folded into the weights, and what the new dtype cannot hold goes into the
    new residual, so f32 weights pass through `"compensated"` 16-bit storage without loss. Moments,
    step counts and a dynamic loss scale carry over. The arguments are never changed.

    Example:
        >>> import jax.numpy as jnp, mpjax, optax
        >>> params, adam = {"w": jnp.array([1.001])}, optax.adam(1e-3)
        >>> tx = mpjax.optimizer(adam, "f32/f16")
        >>> params, opt_state = mpjax.convert(params, "f32/f16", tx, adam.init(params))
        >>> params["w"].dtype
        dtype('float16')
        >>> mpjax.convert(params, "f32", opt_state=opt_state)[0]["w"]
        Array([1.001], dtype=float32)

    Args:
        params: The parameters, as the optimizer sees them, or an NNX module.
        to: A policy. Or, where rules give leaves different dtypes, the new model's parameters
            (`jax.eval_shape` of them will do) or the new NNX module, for dtypes and sharding.
        tx: The new transformation, ours or plain optax. For an NNX module, an `nnx.Optimizer`.
        opt_state: The old state or `nnx.Optimizer`. Without it the new state starts afresh.

    Returns:
        The new parameters, and the new state or None if there is no `tx`. An NNX module and an
        `nnx.Optimizer` come back as new objects.

    Raises:
        ValueError: Naming the leaf that is not finite, is too large for its new dtype, or has no
            counterpart in the new parameters or state.
    """
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((params, opt_state))):
        raise TypeError("mpjax.convert checks values, so it cannot be traced. Call it outside jit.")
    if isinstance(params, nnx.Module):
        return _convert_nnx(params, to, tx, opt_state)
    if any(map(_is_state, jax.tree.leaves(params, is_leaf=_is_state))):
        raise TypeError(
            "params holds an optimizer's state, whose moments must not be cast like weights. For a "
            "TrainState, write mpjax.convert(state.params, policy, tx, state.opt_state)."
        )
    if tx is not None:
        check_transformation(tx, "mpjax.convert's tx")
    return _convert_trees(params, to, tx, opt_state)


def _is_state(node: object) -> bool:
    return is_ours(node) or (is_optax_state(node) and type(node).__name__.endswith("State"))


def _convert_trees(params: Tree, to: Any, tx: Any, opt_state: Tree) -> tuple[Tree, Tree]:
    targets = _targets(params, to)
    source = our_state(opt_state)
    structure = structure_of(params)
    exact, rounded = [], []
    for (path, leaf), residual, target in zip(
        jax.tree.leaves_with_path(params), _residuals(params, source), targets, strict=True
    ):
        if is_float_array(leaf):
            leaf = _exact(leaf, residual, target.dtype, f"params{keystr(path)}")
        exact.append(leaf)
        rounded.append(
            place_like(jnp.array(leaf, target.dtype), target) if is_float_array(leaf) else leaf
        )
    if tx is None:
        return structure.unflatten(rounded), None

    state = tx.init(structure.unflatten(rounded))
    if opt_state is not None:
        leaves = jax.tree.leaves(transfer(nnx.as_pure(opt_state), nnx.as_pure(state)))
        state = structure_of(state).unflatten(leaves)
    ours = our_state(state)
    if isinstance(ours, OptimizerState) and ours.residual is not None:
        kept = _residuals(params, ours)
        for index, zeros in enumerate(kept):
            if not is_absent(zeros):
                weight, rest = _split(exact[index], rounded[index].dtype, zeros.dtype)
                rounded[index] = place_like(weight, rounded[index])
                kept[index] = place_like(rest, zeros)
        seeded = ours._replace(residual=structure.unflatten(kept))
        state = jax.tree.map(lambda node: seeded if node is ours else node, state, is_leaf=is_ours)
    return structure.unflatten(rounded), state


def _targets(params: Tree, to: Any) -> list[Any]:
    """For each leaf, something with its new dtype, and perhaps a sharding."""
    named = jax.tree.leaves_with_path(nnx.as_pure(params))
    if not any(isinstance(leaf, _ARRAYS) for leaf in jax.tree.leaves(to)):
        policy = get_policy(to)
        policy.check_usable()
        return [jax.ShapeDtypeStruct((), policy.param_dtype)] * len(named)
    old = {keystr(path): np.shape(leaf) for path, leaf in named}
    new = {keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(nnx.as_pure(to))}
    for name in {**old, **new}:
        shapes = old.get(name, "absent"), np.shape(new[name]) if name in new else "absent"
        if shapes[0] != shapes[1]:
            raise ValueError(
                f"`to` must be a policy or be shaped like the parameters, but {name} is "
                f"{shapes[0]} in the parameters and {shapes[1]} in `to`."
            )
    return [new[name] for name in old]


def _residuals(params: Tree, state: Any) -> list[Any]:
    structure = structure_of(nnx.as_pure(params))
    if not isinstance(state, OptimizerState) or state.residual is None:
        return [ABSENT] * structure.num_leaves
    try:
        return structure.flatten_up_to(nnx.as_pure(state.residual))
    except ValueError as error:
        raise ValueError(f"opt_state does not belong to these parameters. {error}") from None


def _exact(leaf: Any, residual: Any, dtype: Any, name: str) -> Any:
    """The leaf's full value, checked against its new dtype."""
    if not is_absent(residual):
        if not grid.is_16_bit(leaf.dtype) or residual.shape != leaf.shape:
            raise ValueError(
                f"{name} is not the 16-bit weight that opt_state has a residual for. "
                "Pass the parameters as they were saved with that state."
            )
        leaf = exact_weight(leaf, residual, jnp.float32)
    if not (jnp if isinstance(leaf, jax.Array) else np).isfinite(leaf).all():
        raise ValueError(f"{name} holds an inf or a NaN. Convert an earlier checkpoint.")
    check_range(leaf, dtype, name)
    return leaf


@functools.partial(jax.jit, static_argnums=(1, 2))
def _split(value: jax.Array, dtype: Any, residual_dtype: Any) -> tuple[jax.Array, jax.Array]:
    key = noise.step_key(0, jnp.uint32(0))
    whole, residual = grid.split(grid.position_of(value, dtype), residual_dtype, key)
    return grid.value_at(whole, dtype).astype(dtype), residual


def _convert_nnx(model: nnx.Module, to: Any, optimizer: Any, old: Any) -> tuple[Any, Any]:
    for name, value in (("tx", optimizer), ("opt_state", old)):
        if not isinstance(value, nnx.Optimizer | None):
            raise TypeError(
                f"With an NNX module, {name} must be an nnx.Optimizer, not {type(value).__name__}. "
                "Otherwise pass nnx.state(model, nnx.Param) as the parameters."
            )
    is_module = isinstance(to, nnx.Module)
    converted = nnx.clone(to if is_module else model)
    trains = next((each.wrt for each in (optimizer, old) if each is not None), nnx.Param)

    def split(module: nnx.Module) -> Any:
        return nnx.state(module, trains, nnx.Param, ...)

    trained, frozen, others = split(model)
    like_trained, like_frozen, _ = split(to) if is_module else (to, to, None)
    trained, state = _convert_trees(
        trained, like_trained, optimizer and optimizer.tx, old and old.opt_state
    )
    if jax.tree.leaves(frozen):
        frozen, _ = _convert_trees(frozen, like_frozen, None, None)
    nnx.update(converted, trained, frozen, jax.tree.map(jnp.copy, others))
    if optimizer is None:
        return converted, None

    new = nnx.Optimizer(converted, optimizer.tx, wrt=optimizer.wrt)
    nnx.update(new.opt_state, nnx.state(nnx.as_pure(state)))
    if old is not None:
        new.step.set_value(jnp.copy(old.step.get_value()))
    return converted, new
