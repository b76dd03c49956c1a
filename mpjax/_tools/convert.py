"""Moves parameters, and optimizer state with them, from one policy to another."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.tree_util import keystr

from mpjax._formats import Precision
from mpjax._modules.libraries import adapter_named, is_equinox
from mpjax._modules.nnx.frozen import put_parameters
from mpjax._modules.wrapping import wrap
from mpjax._optimizer.moments import is_optax_state
from mpjax._optimizer.sharding import place_like
from mpjax._optimizer.state import OptimizerState, Tree, is_absent, is_ours, our_state, structure_of
from mpjax._optimizer.transfer import check_range, transfer
from mpjax._optimizer.transform import check_transformation
from mpjax._optimizer.weights import split_weight
from mpjax._policy import PrecisionPolicy, frozen_trees, get_policy
from mpjax._policy.frozen_trees import boxed_like, by_name, is_parameter, name_of, shape_of, unboxed
from mpjax._policy.leaves import is_float_array, is_float_dtype, narrows, nodes_in
from mpjax._policy.non_weights import Name, check_names, non_weights_in
from mpjax._policy.spared import find_spared
from mpjax._tools.master import compensated, compensations_of, find_compensation, stored_anew

_ARRAYS = (jax.Array, np.ndarray, jax.ShapeDtypeStruct)


def convert(params: Tree, to: Any, tx: Any = None, opt_state: Tree = None) -> tuple[Tree, Tree]:
    """Moves a run to another policy, or between plain optax and `optimizer`.

    The old compensation is folded into the weights, and what the new dtype cannot hold goes into
    the new one, so f32 weights pass through `"compensated"` 16-bit storage without loss. Moments,
    step counts and a dynamic loss scale carry over. The arguments are never changed.

    Matrices are frozen and dequantized one at a time. A policy narrows only weights: statistics,
    rotary tables, the scales of quantized tensors and an optimizer's moments keep their dtypes. It
    freezes nothing that has the usual name or shape of a head, a tied embedding or a router.

    A wrapped NNX or Equinox module computes by the new policy. A plain one stays plain, unless the
    policy freezes matrices, which only a wrapped one can read.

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
        params: The parameters, as the optimizer sees them, or an NNX or Equinox module.
        to: A policy. Or, where rules give leaves different dtypes, the new model's parameters
            (`jax.eval_shape` of them will do) or the new module, for dtypes and sharding.
        tx: The new transformation, ours or plain optax. For an NNX module, an `nnx.Optimizer`.
        opt_state: The old state or `nnx.Optimizer`. Without it the new state starts afresh.

    Returns:
        The new parameters, and the new state or None if there is no `tx`. An NNX module and an
        `nnx.Optimizer` come back as new objects.

    Raises:
        ValueError: Naming the leaf that holds NaN or +inf, is too large for its new dtype, or has
            no counterpart in the new parameters or state.
    """
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((params, opt_state))):
        raise TypeError("mpjax.convert checks values, so it cannot be traced. Call it outside jit.")
    if (isinstance(params, nnx.Module) or is_equinox(params)) and not _holds_arrays(to):
        to = _target_for(params, get_policy(to))
    if isinstance(params, nnx.Module):
        return _convert_nnx(params, to, tx, opt_state)
    if nodes_in(params, _is_state):
        raise TypeError(
            "params holds an optimizer's state, whose moments must not be cast like weights. For a "
            "TrainState, write mpjax.convert(state.params, policy, tx, state.opt_state)."
        )
    if tx is not None:
        check_transformation(tx, "mpjax.convert's tx")
    if is_equinox(params):
        params, tx = adapter_named("equinox").for_conversion(params, to, tx)
    return _convert_trees(params, to, tx, opt_state)


def _holds_arrays(tree: Tree) -> bool:
    return any(isinstance(leaf, _ARRAYS) for leaf in jax.tree.leaves(tree))


def _target_for(model: Any, policy: PrecisionPolicy) -> Any:
    """The abstract model that `policy` alone gives, or `policy` for a model that stays plain."""
    adapter = adapter_named("equinox" if is_equinox(model) else "nnx")
    needs_mpjax = adapter.has_policy(model) or policy.store_precision.is_scaled
    return wrap(adapter.template(model), policy) if needs_mpjax else policy


def _is_state(node: object) -> bool:
    return is_ours(node) or (is_optax_state(node) and type(node).__name__.endswith("State"))


def _convert_trees(params: Tree, to: Any, tx: Any, opt_state: Tree) -> tuple[Tree, Tree]:
    targets, compensations = _targets(params, to), compensations_of(params, our_state(opt_state))
    exact, old = {}, by_name(params)
    beside = _compensations_beside(old, targets)
    compensations.update({name: unboxed(old[each]) for name, each in beside.items()})
    rests = dict.fromkeys(beside.values())  # That of a weight that is frozen now stays None.

    def store(path: Any, parameter: Any) -> Any:
        name, label = name_of(path), f"params{keystr(path)}"
        target = targets[name]
        if frozen_trees.is_frozen(parameter):
            if frozen_trees.is_frozen(target) and _layout(target) == _layout(parameter):
                copy = {key: jax.tree.map(jnp.array, part) for key, part in parameter.items()}
                return _placed_parts(copy, target)
            parameter = frozen_trees.dequantize(parameter)
        if target is None or not is_float_array(value := unboxed(parameter)):
            return jax.tree.map(
                lambda x: jnp.copy(x) if target is None and isinstance(x, jax.Array) else x,
                parameter,
            )
        value = compensated(value, compensations[name], label)
        if frozen_trees.is_frozen(target):
            wide = boxed_like(value, parameter)
            return _placed_parts(frozen_trees.freeze(wide, *_layout(target), label), target)
        _check_fits(value, target.dtype, label)
        if tx is not None:
            exact[name] = value
        rounded = jnp.array(value, target.dtype)
        if name in beside:
            rounded, rests[beside[name]] = stored_anew(value, rounded, compensations[name])
        return boxed_like(place_like(rounded, target), parameter)

    def store_rest(path: Any, leaf: Any) -> Any:
        if (name := name_of(path)) not in rests:
            return leaf
        return place_like(jnp.zeros_like(leaf) if (rest := rests[name]) is None else rest, leaf)

    stored = jax.tree.map_with_path(store, params, is_leaf=is_parameter)
    stored = jax.tree.map_with_path(store_rest, stored)
    if tx is None:
        return stored, None
    state = tx.init(stored)
    if opt_state is not None:
        leaves = jax.tree.leaves(transfer(nnx.as_pure(opt_state), nnx.as_pure(state)))
        state = structure_of(state).unflatten(leaves)
    return _with_compensations(stored, state, exact)


def _compensations_beside(old: dict[Name, Any], targets: dict[Name, Any]) -> dict[Name, Name]:
    """A whole checkpoint that was restored with no template holds its own compensation."""
    arrays = {name: x for name in old if isinstance(x := unboxed(old[name]), _ARRAYS)}
    changing = {
        name
        for name, x in arrays.items()
        if targets[name] is not None and str(getattr(targets[name], "dtype", "")) != str(x.dtype)
    }
    return find_compensation(arrays, changing)


def _with_compensations(params: Tree, state: Tree, exact: dict[Name, Any]) -> tuple[Tree, Tree]:
    """Splits each exact value into a 16-bit weight and a compensation, if `state` keeps one."""
    ours = our_state(state)
    if not isinstance(ours, OptimizerState) or ours.residual is None:
        return params, state
    guessed, compensations = compensations_of(params, ours), {}
    inner_state = _with_true_copies(ours.inner_state, by_name(params), guessed, exact)

    def split(path: Any, weight: Any) -> Any:
        name = name_of(path)
        if name not in exact or is_absent(like := guessed[name]):
            return weight
        whole, rest = split_weight(exact.pop(name), weight.dtype, like.dtype)
        compensations[name] = place_like(rest, like)
        return place_like(whole, weight)

    params = jax.tree.map_with_path(split, params)
    compensation = jax.tree.map_with_path(
        lambda p, old: compensations.get(name_of(p), old), ours.residual
    )
    seeded = ours._replace(residual=compensation, inner_state=inner_state)
    return params, jax.tree.map(lambda x: seeded if x is ours else x, state, is_leaf=is_ours)


def _with_true_copies(
    inner_state: Tree, weights: dict[Name, Any], guessed: dict[Name, Any], exact: dict[Name, Any]
) -> Tree:
    """Mends the weights that Prodigy and its like copied at `init`, with a guessed compensation."""

    def corrected(path: Any, leaf: Any) -> Any:
        own = name_of(path)
        name = next((own[i:] for i in range(len(own) + 1) if own[i:] in exact), None)
        if name is None or is_absent(guess := guessed[name]) or leaf.shape != guess.shape:
            return leaf
        copy = compensated(unboxed(weights[name]), guess, "")
        if not (is_float_array(leaf) and guess.any() and (leaf == copy).all()):
            return leaf
        return place_like(jnp.array(exact[name], leaf.dtype), leaf)

    return jax.tree.map_with_path(corrected, inner_state)


def _layout(matrix: Any) -> tuple[Precision, tuple[int, ...]]:
    """The format of a frozen matrix, and the shape of its scales."""
    return frozen_trees.precision_of(matrix), frozen_trees.parts_of(matrix)[1].shape


def _placed_parts(matrix: dict[str, Any], like: Any) -> dict[str, Any]:
    return {k: boxed_like(place_like(unboxed(x), unboxed(like[k])), x) for k, x in matrix.items()}


def _targets(params: Tree, to: Any) -> dict[Name, Any]:
    """What each parameter is to be like: an array or a frozen matrix. None leaves it as it is."""
    check_names(old := by_name(params))
    others = non_weights_in(params)
    if not _holds_arrays(to):
        return _targets_under(get_policy(to), old, others)
    new = by_name(to)
    for name in {**old, **new}:
        shapes = [shape_of(tree[name]) if name in tree else "absent" for tree in (old, new)]
        if shapes[0] != shapes[1]:
            raise ValueError(
                f"`to` must be a policy or be shaped like the parameters, but {'/'.join(name)!r} "
                f"is {shapes[0]} in the parameters and {shapes[1]} in `to`."
            )
    kept = {name for name in others if _loses_digits(unboxed(old[name]), new[name])}
    return {name: None if name in kept else unboxed(like) for name, like in new.items()}


def _loses_digits(value: Any, like: Any) -> bool:
    dtype = np.int8 if frozen_trees.is_frozen(like) else getattr(unboxed(like), "dtype", None)
    if dtype is None or not is_float_array(value):
        return False
    return not is_float_dtype(dtype) or narrows(value.dtype, dtype)


def _targets_under(
    policy: PrecisionPolicy, old: dict[Name, Any], kept: set[Name]
) -> dict[Name, Any]:
    policy.check_usable()
    plain = jax.ShapeDtypeStruct((), policy.param_dtype)
    spared = find_spared({name: shape_of(x) for name, x in old.items() if name not in kept})

    def target(name: Name, value: Any) -> Any:
        if name in kept:
            is_float = is_float_array(value) and value.dtype.itemsize > 1
            return plain if is_float and not narrows(value.dtype, plain.dtype) else None
        is_frozen, matrix = frozen_trees.is_frozen(value), plain.update(shape=shape_of(value))
        grid = frozen_trees.grid_for(matrix if is_frozen else value, name, policy.store_precision)
        if grid and (is_frozen or name not in spared):
            return frozen_trees.freeze(matrix, policy.store_precision, grid, "")
        return plain

    return {name: target(name, unboxed(x)) for name, x in old.items()}


def _check_fits(value: Any, dtype: Any, label: str) -> None:
    """Minus infinity is a weight like any other: the logarithm of what is forbidden."""
    xp = jnp if isinstance(value, jax.Array) else np
    if not (xp.isfinite(value) | (value < 0)).all():
        raise ValueError(f"{label} holds an inf or a NaN. Convert an earlier checkpoint.")
    check_range(value, dtype, label)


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

    trained, untrained, others = split(model)
    like_trained, like_untrained, _ = split(to) if is_module else (to, to, None)
    trained, state = _convert_trees(
        trained, like_trained, optimizer and optimizer.tx, old and old.opt_state
    )
    if jax.tree.leaves(untrained):
        untrained, _ = _convert_trees(untrained, like_untrained, None, None)
    put_parameters(converted, trained, untrained)
    nnx.update(converted, jax.tree.map(jnp.copy, others))
    if optimizer is None:
        return converted, None

    new = nnx.Optimizer(converted, optimizer.tx, wrt=optimizer.wrt)
    nnx.update(new.opt_state, nnx.state(nnx.as_pure(state)))
    if old is not None:
        new.step.set_value(jnp.copy(old.step.get_value()))
    return converted, new
