"""The modules of a wrapped NNX model.

Each takes a subclass and holds its place as a static attribute. That puts the policy in the graph
definition, so it survives `split` and `merge`, and no transform reuses a trace across policies.
"""

import functools
import inspect
import traceback
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from mpjax._autocast import BoundaryCast
from mpjax._formats.matrix_codes import FROZEN
from mpjax._modules import kv_caches, probing, storage
from mpjax._modules.containers import call_keeping_containers
from mpjax._modules.libraries import Split, owner_of
from mpjax._modules.nnx.call import call_under_policy
from mpjax._modules.nnx.frozen import (
    FrozenParam,
    is_node,
    parts_of,
    put_parameters,
    replace_in,
    type_of,
)
from mpjax._modules.placement import ModuleTag, Placement, is_root
from mpjax._modules.rules import Path, Plan
from mpjax._modules.subclasses import original_class, routed_methods, same_named_subclass
from mpjax._modules.tree import ModuleTree
from mpjax._policy.leaves import is_float_array, is_provisional, names_of
from mpjax._policy.policy import PrecisionPolicy, get_policy

FAMILY = nnx.Module
# With this prefix, `repr` and `nnx.Dict` do not list the attribute.
TAG = "_pytree__mpjax"


def tag_of(node: Any) -> ModuleTag | None:
    return vars(node).get(TAG) if isinstance(node, nnx.Module) else None


class NnxTree(ModuleTree):
    module_class = nnx.Module
    tag_of = staticmethod(tag_of)

    @staticmethod
    def children(node: Any) -> Iterator[tuple[Path, Any]]:
        is_open = isinstance(node, nnx.Pytree) and not isinstance(node, FrozenParam)
        for name, value in vars(node).items() if is_open else ():
            for keys, leaf in jax.tree.leaves_with_path(value, is_leaf=is_node):
                if is_node(leaf):
                    yield (name, *names_of(keys)), leaf

    @property
    def parameter_types(self) -> dict[Path, list[type]]:
        parameters = self.each(nnx.Param, FrozenParam)
        return {path: [type_of(parameter)] for parameter, paths in parameters for path in paths}

    def parameters(self) -> Iterator[tuple[Path, Any, PrecisionPolicy]]:
        """Each parameter once, with its path and its own rule's policy, or its widest module's."""
        for parameter, paths in self.each(nnx.Param, FrozenParam):
            kind, widest = type_of(parameter), _widest(self.owner_policies(paths))
            yield paths[0], parameter, self.plan.storage_policy(paths, kind, self._modules, widest)


placement_of = NnxTree.placement_of


class _PathlessTag(ModuleTag):
    """A traced tag that equals its siblings', so that they can be stacked as pytrees."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _PathlessTag) and self._policies == other._policies

    def __hash__(self) -> int:
        return hash(self._policies)

    @property
    def _policies(self) -> tuple[Any, ...]:
        return self.placement.plan, self.placement.ruled, self.boundary


def wrap(module: nnx.Module, plan: Plan) -> nnx.Module:
    _check_variables(module)
    model = nnx.clone(module, graph=True)
    tree = NnxTree(model, Placement(plan))
    plan.check_all_match(tree.classes, tree.parameter_types)
    for submodule, tag in list(tree.tags()):
        _set_tag(submodule, tag)
    _store(tree, tree.objects.keys(), functools.partial(_probe, model, tree))
    nnx.update(model, storage.unshared(*(nnx.state(m, graph=True) for m in (model, module))))
    return model


def unwrap(module: nnx.Module) -> nnx.Module:
    model = nnx.clone(module, graph=True)
    if _remove_tags(model):
        parameters, others = nnx.state(model, nnx.Param, ..., graph=True)
        put_parameters(model, storage.widened(parameters))
        others = jax.tree.map(lambda x: x.astype(jnp.float32) if is_provisional(x) else x, others)
        nnx.update(model, others)
    nnx.update(model, storage.unshared(*(nnx.state(m, graph=True) for m in (model, module))))
    return model


def has_policy(module: nnx.Module) -> bool:
    """Whether it, or any module in it, is wrapped."""
    return any(tag_of(node) for _, node in nnx.iter_graph(module, graph=True))


def template(module: nnx.Module) -> nnx.Module:
    """A copy with abstract arrays and no policy."""
    graph, state = nnx.split(module, graph=True)
    _remove_tags(model := nnx.merge(graph, probing.abstract(state)))
    return model


def _remove_tags(model: nnx.Module) -> bool:
    """Returns whether there were any."""
    tagged = [node for _, node in nnx.iter_graph(model, graph=True) if tag_of(node)]
    for node in tagged:
        del vars(node)[TAG]
        object.__setattr__(node, "__class__", original_class(type(node)))
    return bool(tagged)


def _probe(model: nnx.Module, tree: NnxTree, _: Any, wanted: Collection[int]) -> storage.Wiring:
    plain = template(model)
    put_parameters(plain, storage.widened(nnx.state(plain, nnx.Param, graph=True)))
    modules = {paths[0]: m for m, paths in NnxTree(plain, Placement(tree.plan)).each(nnx.Module)}
    parameters = tree.each(nnx.Param, FrozenParam)
    keys = {path: id(p) for p, paths in parameters for path in paths if id(p) in wanted}
    return probing.probe(modules, _opened, keys)


def _opened(module: nnx.Module) -> probing.Opened:
    graph, state = nnx.flatten(module, graph=True)
    raw = [x.get_raw_value() if isinstance(x, nnx.Variable) else x for x in state.leaves]
    paths = [tuple(map(str, path)) for path in state.paths]
    parameters, others = dict[Path, Any](), dict[Path, Any]()
    for path, leaf, value in zip(paths, state.leaves, raw, strict=True):
        (parameters if isinstance(leaf, nnx.Param) else others)[path] = value

    def join(parameters: dict[Path, Any], others: dict[Path, Any]) -> nnx.Module:
        values = parameters | others
        return nnx.unflatten(graph, [values[path] for path in paths])

    return probing.Opened(parameters, others, join, (graph, raw))


def split(model: nnx.Module, args: tuple[Any, ...]) -> Split:
    graph, *states = nnx.split(model, nnx.Param, ..., graph=True)
    return Split(
        (*states, args),
        lambda tree: (nnx.merge(graph, *tree[:-1]), tree[-1]),
        lambda keys: None if keys[0].idx else owner_of(keys),
    )


def _set_tag(module: nnx.Module, tag: ModuleTag) -> None:
    object.__setattr__(module, "__class__", _routed_class(original_class(type(module))))
    vars(module)[TAG] = tag


@functools.cache
def _routed_class(cls: Any) -> type:
    # These manage structure and modes. They compute nothing, and NNX calls some while it flattens.
    containers = [base for base in (nnx.List, nnx.Dict) if issubclass(cls, base)]
    skipped = {"set_view"}.union(*map(dir, (nnx.Module, *containers)))
    members = routed_methods(cls, _route, skipped)
    members["__getattribute__"] = _watching_reads(cls.__getattribute__)
    recipe = (_routed_class, (cls,))
    return same_named_subclass(cls, members, recipe, pytree=cls._pytree__is_pytree)


def _watching_reads(read: Callable[[Any, str], Any]) -> Callable[[Any, str], Any]:
    """Notices `nnx.EMA(wrapped)` and `Original.method(wrapped, x)`, which have no other hook."""

    def __getattribute__(module: Any, name: str) -> Any:
        value = read(module, name)
        if name == "__dict__" and TAG in value and is_root(value[TAG].placement):
            _refuse_narrow_ema(module)
        if isinstance(value, nnx.Param) and (tag := tag_of(module)) and not tag.is_traced:
            frame: Any = inspect.currentframe().f_back  # type: ignore[union-attr]
            code = frame.f_code
            owner = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
            is_method = tag_of(owner) and code.co_name in vars(type(owner))
            callers = (caller.f_code for caller, _ in traceback.walk_stack(frame))
            if is_method and _route.__code__ not in callers:
                warnings.warn(
                    f"{code.co_qualname}(model, ...) passes by the wrapped model's own method, so "
                    f"its own matmuls stay in f32. Write model.{code.co_name}(...) instead.",
                    stacklevel=2,
                )
        return value

    return __getattribute__


def _route(module: nnx.Module, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    tag = tag_of(module)
    if tag is None:
        return method(module, *args, **kwargs)
    if tag.is_traced:
        return tag.call(method, module, *args, **kwargs)
    if any(isinstance(argument, nnx.Optimizer) for argument in (*args, *kwargs.values())):
        # A training step: the optimizer must see the stored parameters, not widened copies.
        return method(module, *args, **kwargs)
    # Siblings' tags differ, so that no cached trace gives one the other's path in a report. A
    # model that needs them equal fails with a pytree mismatch, having changed only copies.
    enters = [functools.partial(_enter, tag, tag_type) for tag_type in (ModuleTag, _PathlessTag)]
    leave = functools.partial(_leave, tag, module)
    call = functools.partial(call_under_policy, module, tag.placement.plan, enters, leave)
    return call_keeping_containers(call, functools.partial(tag.call, method), (args, kwargs))


def _leave(tag: ModuleTag, module: nnx.Module, created: list[Any]) -> None:
    """Fits the objects that a call created for life outside it."""
    for node in created:
        if created_tag := tag_of(node):
            vars(node)[TAG] = ModuleTag(created_tag.placement, created_tag.prefix)
    if new := {id(node) for node in created if isinstance(node, nnx.Param | nnx.Cache)}:
        _store(NnxTree(module, tag.placement), new)


def _enter(
    tag: ModuleTag,
    tag_type: type[ModuleTag],
    copy: nnx.Module,
    nodes: Iterable[Any],
    boundary: BoundaryCast | None,
) -> None:
    """Tells the copies of a model's modules that they are inside its call."""
    tags = [(node, tag_of(node)) for node in nodes if isinstance(node, nnx.Module)]
    model = (tag.placement.plan, tag.prefix)
    for node, own in tags:
        if own is not None and (own.placement.plan, own.prefix) == model:
            vars(node)[TAG] = tag_type(own.placement, own.prefix, is_traced=True, boundary=boundary)
    if any(own is None for _, own in tags):  # Some were attached after `wrap`.
        for node, placement in NnxTree(copy, tag.placement).modules():
            if tag_of(node) is None:
                _set_tag(node, tag_type(placement, tag.prefix, is_traced=True, boundary=boundary))


def _store(tree: NnxTree, ids: Collection[int], trace: storage.Trace | None = None) -> None:
    """Gives the parameters and caches with these ids the form in which they are kept."""
    chosen = {
        id(p): (path, parts_of(p) if isinstance(p, FrozenParam) else p, policy)
        for path, p, policy in tree.parameters()
        if id(p) in ids
    }
    stored = storage.store(chosen, tree.plan, tree.classes | tree.parameter_types, trace)
    replace_in(tree.objects.values(), stored)

    # A cache is made apart from any call that reads it, so those calls must confirm its dtype.
    caches = {paths[0]: (c, paths) for c, paths in tree.each(nnx.Cache) if id(c) in ids}
    narrow = kv_caches.as_provisional(
        {path: cache.get_raw_value() for path, (cache, _) in caches.items()},
        lambda path: all(map(kv_caches.may_narrow, tree.owner_policies(caches[path][1]))),
    )
    for path, value in narrow.items():
        caches[path][0].set_raw_value(value)


def _widest(policies: set[PrecisionPolicy]) -> PrecisionPolicy:
    dtype = functools.reduce(jnp.promote_types, (p.param_dtype for p in policies))
    wide_enough = sorted((p for p in policies if p.param_dtype == dtype), key=str)
    narrowness = {precision: rank for rank, precision in enumerate(FROZEN, 1)}
    return min(
        wide_enough, key=lambda p: narrowness.get(p.store_precision, 0), default=get_policy("f32")
    )


def _check_variables(module: nnx.Module) -> None:
    for path, node in nnx.iter_graph(module, graph=True):
        if isinstance(node, nnx.Variable) and (
            node.hijax or (node.ref and isinstance(node, nnx.Param))
        ):
            raise TypeError(
                f"The variable {'/'.join(map(str, path))!r} is a mutable reference (hijax or "
                "ref), which wrap cannot follow. Wrap "
                "nnx.with_vars(model, hijax=False, ref=False) instead."
            )


def _refuse_narrow_ema(model: nnx.Module) -> None:
    """Raises if `nnx.EMA` is copying 16-bit parameters of `model`, whose average would stall.

    It has no hook, so the stack tells.
    """
    own = inspect.currentframe()
    frame = own and own.f_back
    while frame and frame.f_code is not nnx.EMA.__init__.__code__:
        if frame.f_code is _refuse_narrow_ema.__code__:  # The reading below.
            return
        frame = frame.f_back
    if frame is None:
        return
    is_averaged = nnx.filterlib.to_predicate(nnx.All(nnx.Param, frame.f_locals.get("only", ...)))
    for path, node in nnx.iter_graph(model, graph=True):
        if isinstance(node, nnx.Variable) and is_averaged(path, node):
            value = node.get_raw_value()
            if is_float_array(value) and value.dtype.itemsize == 2:
                raise ValueError(
                    f"nnx.EMA would keep {'/'.join(map(str, path))!r} in {value.dtype}, in which a "
                    "running average stalls. Write nnx.EMA(mpjax.master_weights(model), decay), "
                    "and ema.update(mpjax.master_weights(model, optimizer))."
                )
