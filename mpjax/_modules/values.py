"""The dtypes of what crosses a wrapped module's edge: parameters, state and results."""

import collections
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from mpjax._autocast import PolicyResult, suppress_trace_errors
from mpjax._modules.rules import Path, Plan
from mpjax._modules.sparing import Parameters, spared_among
from mpjax._policy import frozen_trees
from mpjax._policy.casts import cast_checked
from mpjax._policy.leaves import (
    cast,
    is_concrete,
    is_float_array,
    is_float_dtype,
    is_provisional,
    weakly_typed,
)
from mpjax._policy.policy import PrecisionPolicy


def widen(tree: Any, policy: PrecisionPolicy) -> Any:
    return jax.tree.map(
        lambda leaf: cast(leaf, policy.wide_dtype(leaf.dtype)) if is_float_array(leaf) else leaf,
        tree,
    )


def initialize(run: Callable[..., Any], inputs: Sequence[Any], policy: PrecisionPolicy) -> Any:
    """Runs on wide inputs, or on those given if the code fixes a dtype that clashes.

    It is not traced, so that parameters start from the very values that the original's do.
    """
    if has_changed(wide := widen(inputs, policy), inputs):
        with suppress_trace_errors():
            return run(*wide)
    return run(*inputs)


def finish_result(leaf: Any, policy: PrecisionPolicy, returned: PolicyResult) -> Any:
    """Makes one leaf of a result wide, or gives it the dtype of the policy's third part."""
    if not is_float_array(leaf) or policy.is_off:
        return leaf
    is_narrowed = policy.has_output_part and leaf.ndim > 0  # A scalar is likely a loss.
    return returned.finish(
        leaf, policy.output_dtype if is_narrowed else policy.wide_dtype(leaf.dtype)
    )


def has_changed(new: Any, old: Any) -> bool:
    """Whether a variable's value was replaced, which an equal copy of its containers is not."""
    if new is old:
        return False
    leaves = map(jax.tree.leaves, (new, old))
    return not same_structure(new, old) or any(map(operator.is_not, *leaves))


def same_structure(a: Any, b: Any, is_leaf: Callable[[Any], bool] | None = None) -> bool:
    structure: Any = jax.tree.structure(a, is_leaf)
    return structure == jax.tree.structure(b, is_leaf)


def next_state(new: Any, old: Any, *, is_statistic: bool) -> Any:
    """A variable's new value in its old dtype. A statistic takes only the finite entries."""

    def update(new_leaf: Any, old_leaf: Any) -> Any:
        if not (is_float_array(new_leaf) and is_float_array(old_leaf)):
            return new_leaf
        if is_provisional(old_leaf):  # The call has given it the dtype that it needs.
            is_narrow = new_leaf.dtype == old_leaf.dtype
            return weakly_typed(new_leaf, old_leaf.dtype) if is_narrow else new_leaf
        new_leaf = cast(new_leaf, old_leaf.dtype)
        if is_statistic and new_leaf.shape == old_leaf.shape:
            return jnp.where(jnp.isfinite(new_leaf), new_leaf, old_leaf)
        return new_leaf

    if not same_structure(new, old):
        return new
    return jax.tree.map(update, new, old)


def rounded_like(new: Any, old: Any) -> Any:
    """A 16-bit variable's new value, rounded inside the trace, so that the passes see that."""
    floats = filter(is_float_array, jax.tree.leaves(old))
    is_narrow = any(x.dtype.itemsize < 4 and not is_provisional(x) for x in floats)
    return next_state(new, old, is_statistic=False) if is_narrow else new


def store(
    parameters: Parameters, plan: Plan, classes: Mapping[Path, Collection[type]], call: Any = None
) -> dict[Any, Any]:
    """Freezes each parameter, or casts it, in one call for each policy. See `spared_among`."""
    parameters = {key: (path, _storable(x, to), to) for key, (path, x, to) in parameters.items()}
    spared = spared_among(parameters, plan, classes, call)
    stored, groups = dict.fromkeys(parameters), collections.defaultdict(list)
    for key, (path, value, policy) in parameters.items():
        if frozen_trees.is_frozen(value):
            stored[key] = value
        elif key not in spared and (
            grid := frozen_trees.grid_for(value, path, policy.store_precision)
        ):
            name = f"The parameter {'/'.join(path)!r}"
            stored[key] = frozen_trees.freeze(value, policy.store_precision, grid, name)
        else:
            groups[policy].append(key)
    for policy, keys in groups.items():
        values = _cast_all([parameters[key][:2] for key in keys], policy)
        stored.update(zip(keys, values, strict=True))
    return stored


def unshared(tree: Any, original: Any) -> Any:
    """Copies the arrays that are still the original's, so that donating one spares the other."""
    shared = set(map(id, jax.tree.leaves(original)))

    def own(leaf: Any) -> Any:
        is_shared = is_concrete(leaf) and id(leaf) in shared
        return jax.device_put(leaf, may_alias=False) if is_shared else leaf

    return jax.tree.map(own, tree)


def _storable(value: Any, policy: PrecisionPolicy) -> Any:
    """A matrix that is frozen in another format is dequantized first."""
    is_other = (
        frozen_trees.is_frozen(value)
        and frozen_trees.precision_of(value) is not policy.store_precision
    )
    return frozen_trees.dequantize(value) if is_other else value


def _cast_all(parameters: Sequence[tuple[Path, Any]], policy: PrecisionPolicy) -> list[Any]:
    """Casts abstract values too."""

    def name(keys: Any) -> str:
        return f"The parameter {'/'.join(parameters[keys[0].idx][0])!r}"

    def retype(leaf: Any) -> Any:
        is_float = isinstance(leaf, jax.ShapeDtypeStruct) and is_float_dtype(leaf.dtype)
        return leaf.update(dtype=policy.param_dtype) if is_float else leaf

    values = [value for _, value in parameters]
    return jax.tree.map(retype, cast_checked(values, policy.param_dtype, name))
