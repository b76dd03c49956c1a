"""Storing a model's parameters: its layers' weights cast or frozen, and all else cast."""

import collections
import contextlib
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from mpjax._autocast.rewrites.dequantization import Use, find_weight_uses
from mpjax._formats.matrix_codes import Shape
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


class Wiring(NamedTuple):
    """What traces show of a model's parameters, by their keys.

    Attributes:
        uses: The layers that read each one. The name and shape of one that is absent decide.
        seen_in_part: Those whose trace was of part of the model, which cannot show a head.
    """

    uses: dict[Any, Use]
    seen_in_part: set[Any]


# From all the parameters' values and the keys of those that may be frozen.
Trace = Callable[[dict[Any, Any], Collection[Any]], Wiring]


def tracing(model: Callable[..., Any], state: Any, *inputs: Any) -> Trace:
    """The `Trace` of `model(parameters, state, *inputs)`."""
    return lambda values, _: Wiring(find_weight_uses(model, values, state, *inputs), set())


def store(
    parameters: Parameters,
    plan: Plan,
    classes: Mapping[Path, Collection[type]],
    trace: Trace | None = None,
) -> dict[Any, Any]:
    """Freezes each parameter, or casts it, in one call for each policy.

    Args:
        parameters: Those about to be stored, with the paths that rules see.
        plan: Their model's.
        classes: The classes of its modules and variables, by which a rule may name them.
        trace: Finds their uses, if the model can be traced.
    """
    parameters = {key: (path, _storable(x, to), to) for key, (path, x, to) in parameters.items()}
    grids = _grids(parameters, plan, classes, trace)
    stored, groups = dict.fromkeys(parameters), collections.defaultdict(list)
    for key, (path, value, policy) in parameters.items():
        if frozen_trees.is_frozen(value):
            stored[key] = value
        elif key in grids:
            name = f"The parameter {'/'.join(path)!r}"
            stored[key] = frozen_trees.freeze(value, policy.store_precision, grids[key], name)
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


def widened(tree: Any) -> Any:
    """Parameters as a plain model takes them: none frozen, and none narrower than f32."""

    def wide(leaf: Any) -> Any:
        dtype = getattr(leaf, "dtype", None)
        if dtype is None or not is_float_dtype(dtype) or dtype.itemsize >= 4:
            return leaf
        is_abstract = isinstance(leaf, jax.ShapeDtypeStruct)
        return leaf.update(dtype=jnp.float32) if is_abstract else leaf.astype(jnp.float32)

    return jax.tree.map(wide, frozen_trees.dequantize_all(tree))


def _grids(
    parameters: Parameters,
    plan: Plan,
    classes: Mapping[Path, Collection[type]],
    trace: Trace | None,
) -> dict[Any, Shape]:
    """The parameters to freeze, each with the shape of its scales."""
    large = [
        key
        for key, (_, x, to) in parameters.items()
        if frozen_trees.may_freeze(x, to.store_precision)
    ]
    if not large:
        return {}
    wiring = Wiring({}, set())
    # `init` is not traced, so it may read values that a trace cannot. It gives the warnings, too.
    with contextlib.suppress(Exception), filter_warnings("ignore"):
        if trace:
            wiring = trace({key: value for key, (_, value, _) in parameters.items()}, large)
    grids = {}
    for key in large:
        (path, value, policy), axes = parameters[key], wiring.uses.get(key, Use()).axes
        if grid := frozen_trees.grid_for(value, path, policy.store_precision, axes):
            grids[key] = grid
    spared = grids.keys() & _sensitive(parameters, wiring)
    others = (parameters[key][0] for key in grids.keys() - spared)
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

    return {key: grid for key, grid in grids.items() if key not in spared or is_asked_for(key)}


def _sensitive(parameters: Parameters, wiring: Wiring) -> set[Any]:
    """Heads, routers, and what no layer reads. Names decide only where the wiring cannot."""
    shapes = {path: frozen_trees.shape_of(value) for path, value, _ in parameters.values()}
    named = find_spared(shapes)
    found: set[Role] = set().union(*(use.roles for use in wiring.uses.values()))
    is_trunk = bool(found) and Role.HEAD not in found  # Another method may apply its head.

    def is_sensitive(key: Any, path: Path) -> bool:
        use = wiring.uses.get(key)
        if path in named and (use is None or key in wiring.seen_in_part):
            return True
        if use is None or (Role.LAYER in use.roles and len(shapes[path]) > 2):
            return False  # A stack of layers is no head, though its last one may lead to no other.
        is_tied = is_trunk and not use.roles and path in named
        return is_tied or not use.axes or bool(use.roles & {Role.HEAD, Role.ROUTER})

    return {key for key, (path, _, _) in parameters.items() if is_sensitive(key, path)}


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
