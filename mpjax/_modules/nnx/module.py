"""The modules of a wrapped NNX model.

Each takes a subclass and holds its place as a static attribute. That puts the policy in the graph
definition, so it survives `split` and `merge`, and no transform reuses a trace across policies.
"""

import functools
from collections.abc import Callable, Collection, Iterable
from typing import Any

import jax
from flax import nnx

from mpjax._autocast import Edge
from mpjax._modules import caches, values
from mpjax._modules.containers import call_keeping_containers
from mpjax._modules.nnx import bypass as nnx_bypass
from mpjax._modules.nnx.call import call_under_policy
from mpjax._modules.nnx.frozen import FrozenParam, parts_of, swap_in
from mpjax._modules.nnx.paths import Layout
from mpjax._modules.placement import ModuleTag, Placement, marked
from mpjax._modules.rules import Path, Plan
from mpjax._modules.subclasses import original_class, routed_methods, same_named_subclass
from mpjax._policy import PrecisionPolicy, frozen

# With this prefix, `repr` and `nnx.Dict` do not list the attribute.
_ATTRIBUTE = "_pytree__mpjax"


_Seat = ModuleTag  # Pickled models name it so.


class _PathlessTag(ModuleTag):
    """A traced tag that equals its siblings', so that they can be stacked as pytrees."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _PathlessTag) and self._policies == other._policies

    def __hash__(self) -> int:
        return hash(self._policies)

    @property
    def _policies(self) -> tuple[Any, ...]:
        return self.placement.plan, self.placement.ruled, self.edge


def wrap(module: nnx.Module, plan: Plan) -> nnx.Module:
    _check_variables(module)
    model = nnx.clone(module, graph=True)
    layout = Layout(model, Placement(plan), _was_wrapped)
    layout.check_all_rules_match()
    for submodule, placement in layout.modules():
        _set_tag(submodule, ModuleTag(placement))
    _prefix_nested(layout, ())
    _store(layout)
    _own_arrays(model, module)
    return model


def placement_of(module: Any) -> Placement | None:
    tag = _tag_of(module)
    return None if tag is None else tag.placement


def _tag_of(node: Any) -> ModuleTag | None:
    return vars(node).get(_ATTRIBUTE) if isinstance(node, nnx.Module) else None


def _was_wrapped(node: Any) -> bool:
    """Whether `wrap` returned this module, as opposed to one around it."""
    placement = placement_of(node)
    return placement is not None and not placement.path


def _is_outside_a_call(module: nnx.Module) -> bool:
    tag = _tag_of(module)
    return tag is not None and not tag.is_traced


def _set_tag(module: nnx.Module, tag: ModuleTag) -> None:
    object.__setattr__(module, "__class__", _routed_class(original_class(type(module))))
    vars(module)[_ATTRIBUTE] = tag


@functools.cache
def _routed_class(cls: Any) -> type:
    # These manage structure and modes. They compute nothing, and NNX calls some while it flattens.
    containers = [base for base in (nnx.List, nnx.Dict) if issubclass(cls, base)]
    skipped = {"set_view"}.union(*map(dir, (nnx.Module, *containers)))
    members = routed_methods(cls, _route, skipped)
    members["__getattribute__"] = nnx_bypass.watching(cls, _is_outside_a_call, _route)
    recipe = (_routed_class, (cls,))
    return same_named_subclass(cls, members, recipe, pytree=cls._pytree__is_pytree)


def _route(module: nnx.Module, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    tag = _tag_of(module)
    if tag is None:
        return method(module, *args, **kwargs)

    def marked_method(module: nnx.Module, /, *args: Any, **kwargs: Any) -> Any:
        with marked(tag.prefix + tag.placement.path, tag.placement.ruled):
            return method(module, *args, **kwargs)

    if tag.edge is not None:
        return tag.edge.call(functools.partial(marked_method, module), args, kwargs)
    if tag.is_traced:
        return marked_method(module, *args, **kwargs)
    if any(isinstance(argument, nnx.Optimizer) for argument in (*args, *kwargs.values())):
        # A training step: the optimizer must see the stored parameters, not widened copies.
        return method(module, *args, **kwargs)
    # Siblings' tags differ, so that no cached trace gives one the other's path in a report. A
    # model that needs them equal fails with a pytree mismatch, having changed only copies.
    enters = [functools.partial(_enter, tag, tag_type) for tag_type in (ModuleTag, _PathlessTag)]
    leave = functools.partial(_leave, tag, module)
    call = functools.partial(call_under_policy, module, tag.placement.plan, enters, leave)
    return call_keeping_containers(call, marked_method, (args, kwargs))


def _leave(tag: ModuleTag, module: nnx.Module, created: list[Any]) -> None:
    """Fits the objects that a call created for life outside it."""
    for node in created:
        if created_tag := _tag_of(node):
            vars(node)[_ATTRIBUTE] = ModuleTag(created_tag.placement, created_tag.prefix)
    if new := {id(node) for node in created if isinstance(node, nnx.Param | nnx.Cache)}:
        _store(Layout(module, tag.placement, _was_wrapped), only=new)


def _enter(
    tag: ModuleTag,
    tag_type: type[ModuleTag],
    copy: nnx.Module,
    nodes: Iterable[Any],
    edge: Edge | None,
) -> None:
    """Tells the copies of a model's modules that they are inside its call."""
    tags = [(node, _tag_of(node)) for node in nodes if isinstance(node, nnx.Module)]
    model = (tag.placement.plan, tag.prefix)
    for node, own in tags:
        if own is not None and (own.placement.plan, own.prefix) == model:
            vars(node)[_ATTRIBUTE] = tag_type(own.placement, own.prefix, is_traced=True, edge=edge)
    if any(own is None for _, own in tags):  # Some were attached after `wrap`.
        for node, placement in Layout(copy, tag.placement, _was_wrapped).modules():
            if _tag_of(node) is None:
                _set_tag(node, tag_type(placement, tag.prefix, is_traced=True, edge=edge))


def _prefix_nested(layout: Layout, prefix: Path) -> None:
    for path, nested in layout.nested:
        inner = Layout(nested, vars(nested)[_ATTRIBUTE].placement, _was_wrapped)
        for module, placement in inner.modules():
            _set_tag(module, ModuleTag(placement, prefix + path))
        _prefix_nested(inner, prefix + path)


def _store(layout: Layout, only: Collection[int] | None = None) -> None:
    chosen = [entry for entry in layout.parameters() if only is None or id(entry[0]) in only]
    new = {id(entry[0]): _refrozen(*entry) for entry in chosen if isinstance(entry[0], FrozenParam)}
    plain = [entry for entry in chosen if id(entry[0]) not in new]
    for (parameter, _, _), stored in zip(
        plain, values.store([(path, p, policy) for p, path, policy in plain]), strict=True
    ):
        if frozen.is_frozen(stored):
            new[id(parameter)] = FrozenParam(stored)
        else:
            parameter.set_raw_value(stored.get_raw_value())
    swap_in(layout.objects(), new)
    _narrow_caches([entry for entry in layout.caches() if only is None or id(entry[0]) in only])


def _refrozen(parameter: FrozenParam, path: Path, policy: PrecisionPolicy) -> Any:
    """A frozen parameter of a model that is wrapped again."""
    parts = parts_of(parameter)
    if frozen.precision_of(parts) is policy.store_precision:
        return parameter
    (stored,) = values.store([(path, frozen.thaw(parts), policy)])
    return FrozenParam(stored) if frozen.is_frozen(stored) else stored


def _narrow_caches(entries: list[tuple[nnx.Cache, Path, PrecisionPolicy]]) -> None:
    """An NNX cache is made apart from any call that reads it, so those calls must confirm it."""
    paths = {i: path for i, (c, path, _) in enumerate(entries) if caches.is_wide(c.get_raw_value())}
    for cache, _, policy in map(entries.__getitem__, caches.named_pairs(paths)):
        cache.set_raw_value(caches.held_in(cache.get_raw_value(), policy.compute_dtype))


def _own_arrays(model: nnx.Module, original: nnx.Module) -> None:
    """Copies the arrays that are still the original's, so that donating one spares the other."""
    shared = set(map(id, jax.tree.leaves(nnx.state(original, graph=True))))

    def own(leaf: Any) -> Any:
        is_concrete = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
        return jax.device_put(leaf, may_alias=False) if is_concrete and id(leaf) in shared else leaf

    nnx.update(model, jax.tree.map(own, nnx.state(model, graph=True)))


def _check_variables(module: nnx.Module) -> None:
    for path, node in nnx.iter_graph(module, graph=True):
        if isinstance(node, nnx.Variable) and (node.hijax or node.ref):
            raise TypeError(
                f"The variable {'/'.join(map(str, path))!r} is a mutable reference (hijax or "
                "ref), which wrap cannot follow. Wrap "
                "nnx.with_vars(model, hijax=False, ref=False) instead."
            )
