"""`master_weights`, and each weight's compensation, in an optimizer's state or a checkpoint."""

import collections
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.tree_util import keystr

from mpjax._modules.nnx.frozen import put_parameters
from mpjax._optimizer import grid
from mpjax._optimizer.state import ABSENT, OptimizerState, Tree, find_state, is_absent, our_state
from mpjax._optimizer.weights import exact_weight, split_weight, widen
from mpjax._policy import frozen_trees
from mpjax._policy.frozen_trees import by_name, is_parameter, name_of
from mpjax._policy.leaves import is_float_array, names_on, shared_depth
from mpjax._policy.non_weights import Name, optimizers_among, path_of


def master_weights(params: Tree, opt_state: Tree = None) -> Tree:
    """The wide weights that 16-bit ones stand for, with what rounding dropped folded in.

    An average of 16-bit weights stalls, since each step is less than their last place. So an EMA
    or a target network starts from these, and follows them. It works under `jit`.

    Example:
        >>> import jax.numpy as jnp, mpjax, optax
        >>> tx = mpjax.optimizer(optax.adam(1e-3), "bf16/bf16")
        >>> params, opt_state = mpjax.convert({"w": jnp.array([1.001])}, "bf16/bf16", tx)
        >>> mpjax.master_weights(params), mpjax.master_weights(params, opt_state)
        ({'w': Array([1.], dtype=float32)}, {'w': Array([1.001], dtype=float32)})

    Args:
        params: The parameters that the optimizer updates, some of them, or an NNX module.
        opt_state: Anything that holds the state of one `optimizer`: a chain's state, a
            `TrainState` or an `nnx.Optimizer`. Without it the weights are only widened.

    Returns:
        New arrays of f32 or wider, in the same tree or in a copy of the module. A frozen matrix
        is dequantized, and a leaf that is not floating is passed on.
    """
    if isinstance(params, nnx.Module):
        model = nnx.clone(params, graph=True)
        weights, others = nnx.state(model, nnx.Param, ..., graph=True)
        put_parameters(model, master_weights(weights, opt_state))
        nnx.update(model, jax.tree.map(jnp.copy, others))
        return model
    state = our_state(opt_state)
    if state is None and any(
        "rounding_step" in names_on(p) for p, _ in jax.tree.leaves_with_path(opt_state)
    ):
        find_state(opt_state)  # It was restored with no template, and this says so.
    compensations = compensations_of(params, state)

    def master(path: Any, parameter: Any) -> Any:
        if frozen_trees.is_frozen(parameter):
            return frozen_trees.dequantize(parameter)
        if not is_float_array(weight := frozen_trees.unboxed(parameter)):
            return parameter
        wide = widen(
            compensated(weight, compensations[name_of(path)], f"params{keystr(path)}"), "float32"
        )
        # A copy, so that the parameters and their average can both be donated.
        return frozen_trees.boxed_like(jnp.copy(wide) if wide is weight else wide, parameter)

    return jax.tree.map_with_path(master, params, is_leaf=is_parameter)


def compensations_of(params: Tree, state: Any) -> dict[Name, Any]:
    """Each parameter's compensation, or `ABSENT`. The state may be that of more or of fewer."""
    names = by_name(params).keys()
    if not isinstance(state, OptimizerState) or state.residual is None:
        return dict.fromkeys(names, ABSENT)
    kept = {}
    for path, compensation in jax.tree.leaves_with_path(nnx.as_pure(state.residual), is_absent):
        name = name_of(path)
        kept[name[:-1] if frozen_trees.is_in_frozen(path) else name] = compensation
    if not (names <= kept.keys() or kept.keys() <= names):
        ours, theirs = ("/".join(min(only)) for only in (names - kept.keys(), kept.keys() - names))
        raise ValueError(
            f"opt_state does not belong to these parameters: it has no {ours!r}, and they have no "
            f"{theirs!r}. Pass the tree that the optimizer updates."
        )
    return {name: kept.get(name, ABSENT) for name in names}


def compensated(weight: Any, compensation: Any, label: str) -> Any:
    """The weight in f32 with its compensation folded in, or as it is if it has none."""
    if is_absent(compensation):
        return weight
    if not grid.is_16_bit(weight.dtype) or compensation.shape != weight.shape:
        raise ValueError(
            f"{label} is not the 16-bit weight that opt_state has a compensation for. "
            "Pass the parameters as they were saved with that state."
        )
    return exact_weight(weight, compensation, "float32")


def find_compensation(tensors: Mapping[Name, Any], changing: Collection[Name]) -> dict[Name, Name]:
    """For each 16-bit weight among `changing` that has a compensation, that compensation's name.

    A checkpoint that is read with no template shows it by names and shapes alone.
    """
    names = {path_of(name): name for name in tensors}
    roots = optimizers_among(names)
    narrow = {
        path: tensors[name].shape
        for path, name in names.items()
        if grid.is_16_bit(tensors[name].dtype)
        and not any(_is_under(path, (*r, "inner_state")) for r in roots)
    }
    found: dict[Name, Name] = {}
    for root in roots:
        start = (*root, "residual")
        compensations = {p[len(start) :]: name for p, name in names.items() if _is_under(p, start)}
        shapes = {tail: tensors[name].shape for tail, name in compensations.items()}
        length = max(map(len, shapes), default=0)
        ranked = collections.defaultdict(list)  # The trees that are shaped like the compensation.
        for tree in {path[: len(path) - length] for path in narrow if len(path) >= length}:
            if all(narrow.get(tree + tail) == shape for tail, shape in shapes.items()):
                is_usual = tree[-1:] in (("params",), ("model",))
                changes = any(names[tree + tail] in changing for tail in compensations)
                ranked[shared_depth(tree, root), is_usual, changes].append(tree)
        if not ranked or not max(ranked)[-1]:  # Its weights are not there, or do not change.
            continue
        best, *rivals = sorted(ranked[max(ranked)])
        if rivals:
            raise ValueError(
                f"The compensation in {'/'.join(start)!r} fits both {'/'.join(best)!r} and "
                f"{'/'.join(rivals[0])!r}. Leave out the one that the optimizer does not update, "
                "as with --keep."
            )
        found |= {names[best + tail]: name for tail, name in compensations.items()}
    return {name: compensation for name, compensation in found.items() if name in changing}


def stored_anew(exact: Any, rounded: Any, compensation: Any) -> tuple[Any, Any]:
    """An exact weight in the dtype of `rounded`, and what then stands in `compensation`'s place."""
    if grid.is_16_bit(rounded.dtype):
        return split_weight(exact, rounded.dtype, compensation.dtype)
    return rounded, compensation * np.zeros((), compensation.dtype)


def _is_under(path: Name, start: Name) -> bool:
    return path[: len(start)] == start
