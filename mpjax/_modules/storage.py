"""Storing a model's parameters: cast or frozen, but for its heads, tied embeddings and routers."""

import collections
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax

from mpjax._autocast.rewrites.dequantization import find_weight_roles
from mpjax._jaxpr.record import Role
from mpjax._jaxpr.warning_filters import filter_warnings
from mpjax._modules.rules import Path, Plan
from mpjax._policy import frozen_trees
from mpjax._policy.casts import cast_floats
from mpjax._policy.leaves import is_concrete, is_float_dtype
from mpjax._policy.overflow import without_overflow
from mpjax._policy.policy import PrecisionPolicy
from mpjax._policy.spared import find_spared

Parameters = Mapping[Any, tuple[Path, Any, PrecisionPolicy]]  # Each one's path, value and policy.


def store(
    parameters: Parameters,
    plan: Plan,
    classes: Mapping[Path, Collection[type]],
    call: tuple[Callable[..., Any], *tuple[Any, ...]] | None = None,
) -> dict[Any, Any]:
    """Freezes each parameter, or casts it, in one call for each policy.

    Args:
        parameters: Those about to be stored, with the paths that rules see.
        plan: Their model's.
        classes: The classes of its modules and variables, by which a rule may name them.
        call: A function of their values that runs the model, and its other arguments.
    """
    parameters = {key: (path, _storable(x, to), to) for key, (path, x, to) in parameters.items()}
    spared = _spared(parameters, plan, classes, call)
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


def _spared(
    parameters: Parameters, plan: Plan, classes: Mapping[Path, Collection[type]], call: Any
) -> set[Any]:
    """The keys of those that their policies would freeze, but that are to stay in bf16."""
    matrices = {
        key: path
        for key, (path, value, policy) in parameters.items()
        if frozen_trees.grid_for(value, path, policy.store_precision)
    }
    if not matrices:
        return set()
    spared = matrices.keys() & _sensitive(parameters, call)
    others = (path for key, path in matrices.items() if key not in spared)
    around_others = {path[:n] for path in others for n in range(len(path) + 1)}

    def is_asked_for(key: Any) -> bool:
        """A rule that covers no other matrix where it matches was written for this one."""
        path, _, policy = parameters[key]
        around = [path[:n] for n in range(len(path) + 1)]
        for rule in (rule for rule in plan.rules if rule.policy == policy):
            top = next((p for p in around if rule.matches([p], classes.get(p, ()))), None)
            if top is not None and top not in around_others:
                return True
        return False

    return {key for key in spared if not is_asked_for(key)}


def _sensitive(parameters: Parameters, call: Any) -> set[Any]:
    """Names and shapes decide only where the model's wiring cannot."""
    values = {key: value for key, (_, value, _) in parameters.items()}
    shapes = {path: frozen_trees.shape_of(value) for path, value, _ in parameters.values()}
    named = find_spared(shapes)
    by_name = {key for key, (path, _, _) in parameters.items() if path in named}
    if call is None:
        return by_name
    try:
        with filter_warnings("ignore"):  # `init` has given them.
            roles = find_weight_roles(call[0], values, *call[1:])
    except Exception:  # `init` is not traced, so it may read values that a trace cannot.
        return by_name
    found: set[Role] = set().union(*roles.values())
    is_trunk = bool(found) and Role.HEAD not in found  # Another method may apply its head.

    def is_sensitive(key: Any, own: set[Role]) -> bool:
        if Role.LAYER in own and len(frozen_trees.shape_of(values[key])) > 2:
            return False  # A stack of layers is no head, though its last one may lead to no other.
        return bool(own & {Role.HEAD, Role.ROUTER}) or (is_trunk and not own and key in by_name)

    return {key for key, own in roles.items() if is_sensitive(key, own)}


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
    cast = functools.partial(cast_floats, dtype=policy.param_dtype)
    return jax.tree.map(retype, without_overflow(cast, values, name, may_call_python=True))
