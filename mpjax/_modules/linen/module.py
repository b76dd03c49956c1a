"""The class of a wrapped linen module.

linen copies a module from its class and fields at every turn, so the policy lives on the class.
"""

import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
from flax import linen
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.tree_util import DictKey

from mpjax._modules.containers import call_keeping_containers
from mpjax._modules.libraries import Split, check_first_argument, owner_of, split_first
from mpjax._modules.linen.call import call_under_policy
from mpjax._modules.linen.lift import constructor_fields
from mpjax._modules.linen.paths import PathRecorder, held_modules
from mpjax._modules.placement import Placement, is_root
from mpjax._modules.rules import Plan
from mpjax._modules.subclasses import original_class, routed_methods, same_named_subclass

FAMILY = linen.Module


def wrap(module: linen.Module, plan: Plan) -> linen.Module:
    cls = original_class(type(module))
    placement = Placement(plan, (), plan.match([()], [cls]))
    # A module made inside a running one has its name and scope already, and the copy takes them.
    parent = module.parent if module.scope is None else module.scope.rewound()
    fields = _with_placed_modules(constructor_fields(module), placement)
    wrapped: Any = _placed_class(cls, placement)
    wrapped._mpjax_linen_placement.plan.warned_of.clear()  # An equal plan may have made it.
    return wrapped(**fields, parent=parent)


def unwrap(module: linen.Module) -> linen.Module:
    # Unlike `clone`, `copy` keeps the identity by which linen ties unbound modules' weights.
    plain = (
        copy.copy(module) if module.scope is None else module.clone(parent=module.scope.rewound())
    )
    object.__setattr__(plain, "__class__", original_class(type(module)))
    for name, value in constructor_fields(module).items():
        leaves, structure = jax.tree.flatten(value)
        if any(isinstance(leaf, linen.Module) for leaf in leaves):
            inner = (unwrap(x) if isinstance(x, linen.Module) else x for x in leaves)
            vars(plain)[name] = jax.tree.unflatten(structure, inner)
    return plain


def placement_of(module: Any) -> Placement | None:
    return getattr(type(module), "_mpjax_linen_placement", None)


def split(model: Any, args: tuple[Any, ...]) -> Split:
    check_first_argument(args, "linen", "variables")
    start = (DictKey("params"),) if "params" in args[0] else ()
    depth = len(start)
    return split_first(model, args, lambda k: owner_of(k[depth:]) if k[:depth] == start else None)


@functools.lru_cache(maxsize=4096)
def _placed_class(cls: Any, placement: Placement | None) -> type:
    def __post_init__(self: Any) -> None:
        cls.__post_init__(self)
        if self.scope is not None:
            _place_children(self)

    @linen.nowrap
    def setup(self: Any) -> None:
        _set_up(self, cls.setup)

    @linen.nowrap
    def _call_wrapped_method(self: Any, method: Any, args: Any, kwargs: Any) -> Any:
        # `Original.encode(wrapped, x)` passes by every override but this one.
        def original(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            return cls._call_wrapped_method(module, method, args, kwargs)

        if hasattr(method, "compact") or hasattr(cls, getattr(method, "__name__", "")):
            return _route(self, original, args, kwargs)
        return original(self, *args, **kwargs)  # A transform's own function, not a method.

    skipped = {*dir(linen.Module), *(field.name for field in dataclasses.fields(cls))}
    members = routed_methods(cls, _route, skipped)
    members |= {hook.__name__: hook for hook in (__post_init__, setup, _call_wrapped_method)}
    entries = {"apply": _apply, "init": _init, "init_with_output": _init_with_output}
    if all(getattr(cls, name) is getattr(linen.Module, name) for name in entries):
        members |= entries
    members |= {"__hash__": cls.__hash__, "_mpjax_linen_placement": placement}
    return same_named_subclass(cls, members, (_placed_class, (cls, placement)))


def _route(module: Any, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    # An unbound module has no parameters, and `setup` only declares them.
    if placement_of(module) is None or module.scope is None or module._state.in_setup:
        return method(module, *args, **kwargs)
    return _call(module, method, (args, kwargs))


def _call(module: Any, method: Callable[..., Any], arguments: Any, **options: Any) -> Any:
    def plain_class(bound: linen.Module) -> type:
        cls: Any = type(bound)
        if placement_of(bound) is None or (bound is not module and is_root(placement_of(bound))):
            return cls
        is_users_subclass = original_class(cls) is cls
        return _placed_class(cls, None) if is_users_subclass else original_class(cls)

    placement = type(module)._mpjax_linen_placement
    call = functools.partial(call_under_policy, module, placement, plain_class, **options)
    return call_keeping_containers(call, method, arguments)


def _entry(method: Any, **options: bool) -> Any:
    """What to hand linen as `method=`, so that all of a plain function runs under the policy."""
    if inspect.ismethod(method) and isinstance(method.__self__, linen.Module):
        method = method.__func__
    if method is None or isinstance(method, str):
        name = method or "__call__"

        def method(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            return getattr(module, name)(*args, **kwargs)

    if not callable(method):
        return method  # linen explains this.

    def entry(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        # A subclass may be one of linen's transforms, which goes around the policy.
        if original_class(type(module)) is type(module):
            return method(module, *args, **kwargs)
        return _call(module, method, (args, kwargs), **options)

    return entry


@linen.nowrap
def _apply(self: Any, *args: Any, method: Any = None, **kwargs: Any) -> Any:
    return linen.Module.apply(self, *args, method=_entry(method), **kwargs)


@linen.nowrap
def _init(self: Any, *args: Any, method: Any = None, **kwargs: Any) -> Any:
    entry = _entry(method, is_whole_model=True)
    return linen.Module.init_with_output(self, *args, method=entry, **kwargs)[1]


@linen.nowrap
def _init_with_output(self: Any, *args: Any, method: Any = None, **kwargs: Any) -> Any:
    """Initialisation runs wide, so the output comes from a second run, on stored parameters."""
    variables = _init(self, *args, method=method, **kwargs)

    def rerun(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        for name, value in jax.tree.map(lambda x: x, variables.get("params", {})).items():
            module.put_variable("params", name, value)
        return _entry(method, is_rerun=True)(module, *args, **kwargs)

    return linen.Module.init_with_output(self, *args, method=rerun, **kwargs)[0], variables


def _set_up(module: Any, setup: Callable[[Any], None]) -> None:
    """Calls set up a copy, so this runs only when an attribute is read, as in `bound.child`."""
    placement = placement_of(module)
    if placement is None:
        return setup(module)
    before = flatten_dict(module.variables.get("params", {})).keys()
    recorder = PathRecorder(module, placement, is_initializing=module.is_initializing())
    recorder.claim(module)
    with linen.intercept_methods(recorder.intercept):
        setup(module)
    after = flatten_dict(module.variables.get("params", {}))
    new = {names: after[names] for names in after.keys() - before}
    stored = recorder.store(new, lambda names: module.path + names)
    for name, value in unflatten_dict(stored).items():
        module.put_variable("params", name, value)
    _place_children(module)


def _place_children(module: linen.Module) -> None:
    """Wraps the bound submodules that `module` owns, so that calling one directly is covered."""
    if (placement := placement_of(module)) is None:
        return
    for child in held_modules(module):
        if child.parent is module and not is_root(placement_of(child)):
            _place(child, str(child.name), placement)
            _place_children(child)


def _with_placed_modules(fields: dict[str, Any], placement: Placement) -> dict[str, Any]:
    """Wraps copies of the submodules in `fields`, which can be applied on their own."""

    def is_unplaced(leaf: Any) -> bool:
        return isinstance(leaf, linen.Module) and not is_root(placement_of(leaf))

    def placed(keys: Any, leaf: Any) -> Any:
        if not is_unplaced(leaf) or (leaf.scope is None and leaf.parent is not None):
            return leaf  # One made in `setup` awaits its name, which only it can be given.
        # Unlike `clone`, `copy` keeps the identity by which linen ties unbound modules' weights.
        child = copy.copy(leaf) if leaf.scope is None else leaf.clone(parent=leaf.scope.rewound())
        inner = _place(child, jax.tree_util.keystr(keys, simple=True, separator="_"), placement)
        vars(child).update(_with_placed_modules(constructor_fields(child), inner))
        return child

    holders = {k: v for k, v in fields.items() if any(map(is_unplaced, jax.tree.leaves(v)))}
    return fields | jax.tree.map_with_path(placed, holders)


def _place(child: linen.Module, name: str, parent: Placement) -> Placement:
    cls = original_class(type(child))
    placement = parent.child(name, [cls])
    object.__setattr__(child, "__class__", _placed_class(cls, placement))
    return placement
