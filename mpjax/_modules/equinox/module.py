"""The modules of a wrapped Equinox model.

Each takes a subclass that holds its place. So the fields stay as they were, the policy is part of
the tree's structure, and no transform reuses a trace across policies.

All use of the undocumented names of Equinox's `State` is in `next_state`.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import equinox as eqx
import jax
import numpy as np

from mpjax._jaxpr.warning_filters import filter_warnings
from mpjax._modules import probing, storage
from mpjax._modules.containers import Arguments
from mpjax._modules.libraries import Split
from mpjax._modules.placement import ModuleTag, Placement
from mpjax._modules.pure_call import Finish, call_pure
from mpjax._modules.rules import Path, Plan
from mpjax._modules.subclasses import original_class, routed_methods, same_named_subclass
from mpjax._modules.tree import ModuleTree
from mpjax._modules.values import next_states
from mpjax._policy.frozen_trees import is_frozen
from mpjax._policy.leaves import is_float_dtype, names_of, nodes_in
from mpjax._policy.non_weights import find_non_weights
from mpjax._policy.policy import PrecisionPolicy

FAMILY = eqx.Module


def tag_of(node: Any) -> ModuleTag | None:
    return getattr(type(node), "_mpjax_tag", None)


class EquinoxTree(ModuleTree):
    """Of a fresh copy of a model, in which no module stands twice."""

    module_class = eqx.Module
    tag_of = staticmethod(tag_of)

    @staticmethod
    def children(node: Any) -> list[tuple[Path, Any]]:
        found = jax.tree.leaves_with_path(
            node, lambda x: x is not node and isinstance(x, eqx.Module)
        )
        return [
            (names_of(k), x) for k, x in found if isinstance(x, eqx.Module) and not _is_index(x)
        ]

    def parameters(self, root: eqx.Module) -> Iterator[tuple[int, Path, PrecisionPolicy]]:
        """Each one's position among `_flatten`'s leaves, its path, and its storage policy."""
        for position, path in _find_parameters(root).items():
            if not any(path[: len(nested)] == nested for nested, _ in self.nested):
                (policy,) = self.owner_policies([path])
                yield position, path, self.plan.storage_policy([path], None, self._modules, policy)


def _flatten(model: Any) -> tuple[list[Any], Any]:
    """A frozen matrix is one leaf, and so is a state's index, which may hold its first value."""
    return jax.tree.flatten(model, _is_whole)


def _paths_in(model: Any) -> list[tuple[Path, Any]]:
    """The leaves of `_flatten`, with their paths."""
    return [(names_of(keys), leaf) for keys, leaf in jax.tree.leaves_with_path(model, _is_whole)]


def _find_parameters(model: Any) -> dict[int, Path]:
    """Among `_flatten`'s leaves, the floating arrays that are not named as tables or statistics."""
    entries = _paths_in(model)
    arrays = jax.Array | np.ndarray | jax.ShapeDtypeStruct
    floats = {p: x.dtype for p, x in entries if isinstance(x, arrays) and is_float_dtype(x.dtype)}
    weights = floats.keys() - find_non_weights(floats)
    return {i: p for i, (p, leaf) in enumerate(entries) if p in weights or is_frozen(leaf)}


def next_state(new: Any, given: Any) -> Any:
    """The `State` `new`, guarded by those among `given`, which also holds their model."""
    paths = {x.marker: path for path, x in _paths_in(given) if _is_index(x)}

    def by_path(state: Any) -> dict[Any, Any]:
        held, markers = state.tree_flatten()
        return {paths.get(m, (str(m), "")): x for m, x in zip(markers, held, strict=True)}

    olds = nodes_in(given, lambda node: isinstance(node, eqx.nn.State))
    old = {path: value for state in reversed(olds) for path, value in by_path(state).items()}
    settled = next_states(by_path(new), old)
    return new.tree_unflatten(new.tree_flatten()[1], list(settled.values()))


def _before_any_index(path: Path) -> Path:
    """The path that all the layers of a list have in common."""
    return (*path[:1], *itertools.takewhile(lambda name: not name.isdigit(), path[1:]))


def _is_index(node: Any) -> bool:
    return isinstance(node, eqx.nn.StateIndex)


def _is_whole(node: Any) -> bool:
    return is_frozen(node) or _is_index(node)


placement_of = EquinoxTree.placement_of


def wrap(module: eqx.Module, plan: Plan) -> eqx.Module:
    leaves, structure = _flatten(module)
    tree = EquinoxTree(structure.unflatten(leaves), Placement(plan))
    parameters = {i: (path, leaves[i], policy) for i, path, policy in tree.parameters(module)}
    plan.check_all_match(tree.classes, {path: () for path, _, _ in parameters.values()})

    def probe(_: Any, wanted: Collection[int]) -> storage.Wiring:
        plain = EquinoxTree(_widened(template(module)), Placement(plan)).each(eqx.Module)
        modules = {paths[0]: each for each, paths in plain}
        return probing.probe(modules, _opened, {parameters[i][0]: i for i in wanted})

    stored = storage.store(parameters, plan, tree.classes, probe)
    model = storage.unshared(structure.unflatten(stored.get(*x) for x in enumerate(leaves)), module)
    for submodule, own in EquinoxTree(model, Placement(plan)).modules():
        _set_tag(submodule, ModuleTag(own))
    return model


def unwrap(module: eqx.Module) -> eqx.Module:
    is_wrapped = any(map(tag_of, _modules_in(module)))
    return _without_tags(storage.unshared(_widened(module) if is_wrapped else module, module))


def has_policy(module: eqx.Module) -> bool:
    """Whether it, or any module in it, is wrapped."""
    return any(map(tag_of, _modules_in(module)))


def template(module: eqx.Module) -> eqx.Module:
    """A copy with abstract arrays and no policy."""
    return _without_tags(probing.abstract(module))


def _widened(module: eqx.Module) -> eqx.Module:
    leaves, structure = _flatten(module)
    wide = storage.widened({i: leaves[i] for i in _find_parameters(module)})
    return structure.unflatten(wide.get(*leaf) for leaf in enumerate(leaves))


def _without_tags(copy: eqx.Module) -> eqx.Module:
    for each in _modules_in(copy):
        _set_tag(each, None)
    return copy


def _opened(module: eqx.Module) -> probing.Opened:
    (leaves, structure), paths = _flatten(module), _find_parameters(module)

    def join(parameters: dict[Path, Any], others: list[Any]) -> eqx.Module:
        return structure.unflatten(
            parameters[paths[i]] if i in paths else x for i, x in enumerate(others)
        )

    others = [None if i in paths else leaf for i, leaf in enumerate(leaves)]
    parameters = {path: leaves[i] for i, path in paths.items()}
    return probing.Opened(parameters, others, join, (structure, leaves))


def split(model: eqx.Module, args: tuple[Any, ...]) -> Split:
    (leaves, structure), paths = _flatten(model), _find_parameters(model)

    def owner(keys: Any) -> str | None:
        path = None if keys[0].idx else paths.get(keys[1].idx)
        return None if path is None else "/".join(path[:-1])

    return Split((leaves, args), lambda tree: (structure.unflatten(tree[0]), tree[1]), owner)


def for_conversion(model: eqx.Module, to: Any, tx: Any) -> tuple[eqx.Module, Any]:
    """`model` under the policy of `to` if that is a model, and a `tx` that takes all its leaves."""
    model = jax.tree.map(lambda leaf: leaf, model)
    if isinstance(to, eqx.Module):
        # If they do not pair up, `convert` names the parameter at which they part.
        for own, other in zip(_modules_in(model), _modules_in(to), strict=False):
            if original_class(type(own)) is original_class(type(other)):
                _set_tag(own, tag_of(other))
    if tx is None:
        return model, None
    return model, tx._replace(init=lambda tree: tx.init(eqx.filter(tree, eqx.is_inexact_array)))


def _modules_in(tree: Any) -> list[eqx.Module]:
    found = [each for _, child in EquinoxTree.children(tree) for each in _modules_in(child)]
    return [tree, *found]


def _set_tag(module: eqx.Module, tag: ModuleTag | None) -> None:
    """In place, so only for a fresh copy."""
    cls = original_class(type(module))
    if (new := cls if tag is None else _tagged_class(cls, tag)) is not type(module):
        object.__setattr__(module, "__class__", new)


@functools.cache  # Never dropped, since a second class would be another tree structure.
def _tagged_class(cls: Any, tag: ModuleTag) -> type:
    skipped = {*dir(eqx.Module), *(field.name for field in dataclasses.fields(cls))}
    members = routed_methods(cls, _route, skipped)
    if not members and tag.placement.path:
        return cls  # It only holds data.
    with filter_warnings("ignore"):  # Equinox has given them for `cls`.
        return same_named_subclass(cls, members | {"_mpjax_tag": tag}, (_tagged_class, (cls, tag)))


def _route(module: eqx.Module, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    tag: Any = tag_of(module)
    if tag.is_traced:
        return tag.call(method, module, *args, **kwargs)
    return _call(module, tag, method, (args, kwargs))


@dataclasses.dataclass(frozen=True)
class _Stored:
    """Stands for a parameter of a module that a method returns, which leaves as it is stored."""

    position: int


def _call(module: eqx.Module, tag: ModuleTag, method: Callable, arguments: Arguments) -> Any:
    leaves, structure = _flatten(module)

    def run(coarsen: Any, boundary: Any, parameters: Any, _: Any, /, *args: Any, **kw: Any) -> Any:
        copy = structure.unflatten(parameters.get(*leaf) for leaf in enumerate(leaves))
        tree = EquinoxTree(copy, tag.placement)
        for each, own in tree.modules():
            if each is not copy:
                own = dataclasses.replace(own, path=coarsen(own.path) if coarsen else ("",))
            is_tagged = each is copy or coarsen or own.ruled
            _set_tag(each, ModuleTag(own, tag.prefix, True, boundary) if is_tagged else None)
        for each, nested in tree.nested_tags(tag.prefix):
            _set_tag(each, nested)
        return _route(copy, method, args, kw)

    def leaving(node: Any, parameters: Any) -> Any:
        if isinstance(node, eqx.nn.State):
            return node
        stored = {id(value): _Stored(position) for position, value in parameters.items()}
        node = jax.tree.map(lambda leaf: stored.get(id(leaf), leaf), node)
        for each in _modules_in(node):
            if (own := tag_of(each)) and own.placement.plan == tag.placement.plan:
                _set_tag(each, dataclasses.replace(tag, placement=own.placement))
            elif own and not own.is_traced:
                _set_tag(each, ModuleTag(own.placement))
        return node

    def settled(node: Any, finish: Finish) -> Any:
        if isinstance(node, eqx.nn.State):
            return next_state(node, (module, arguments))
        children, outer = eqx.tree_flatten_one_level(node)
        node = outer.unflatten(finish(children))
        return jax.tree.map(lambda x: leaves[x.position] if isinstance(x, _Stored) else x, node)

    # Siblings' classes differ, so that no cached trace gives one the other's path in a report. A
    # model that stacks or swaps them fails with a pytree mismatch, and is given coarser paths.
    # With None, only the submodules that have a rule are tagged, all with one path.
    variants = [functools.partial(run, coarsen) for coarsen in (tuple, _before_any_index, None)]
    inputs = {i: leaves[i] for i in _find_parameters(module)}, (), arguments
    objects = (eqx.Module, eqx.nn.State)
    return call_pure(tag.placement.plan, variants, inputs, objects, leaving, settled)
