"""Finding the modules of an NNX model, and the policy of each module and parameter."""

import collections
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from mpjax._formats.frozen import FROZEN
from mpjax._modules.nnx.frozen import FrozenParam, type_of
from mpjax._modules.placement import Placement
from mpjax._modules.rules import Path
from mpjax._modules.subclasses import original_class
from mpjax._policy.policy import PrecisionPolicy, get_policy


class Layout:
    """Every path to every module and variable beneath `root`. One that is shared has several.

    Attributes:
        nested: The submodules that were wrapped by themselves, with their paths. They keep their
            own policy, so nothing inside them is listed.
    """

    def __init__(self, root: nnx.Module, placement: Placement, was_wrapped: Callable) -> None:
        self._placement = placement
        self._was_wrapped = was_wrapped
        self._objects: dict[int, Any] = {}
        self._paths: dict[int, list[Path]] = collections.defaultdict(list)
        self._modules_by_path: dict[Path, nnx.Module] = {}
        self._matches: dict[Path, PrecisionPolicy | None] = {}
        self.nested: list[tuple[Path, nnx.Module]] = []
        self._visit(root, placement.path, set())

    def modules(self) -> Iterator[tuple[nnx.Module, Placement]]:
        """Each module once. If its paths disagree on a policy, it follows its caller's."""
        for module, paths in self._each(nnx.Module):
            policies = {self._ruled(path) for path in paths}
            ruled = policies.pop() if len(policies) == 1 else None
            yield module, Placement(self._placement.plan, paths[0], ruled)

    def parameters(self) -> Iterator[tuple[Any, Path, PrecisionPolicy]]:
        """Each parameter once, with its path and its own rule's policy, or its widest module's."""
        plan = self._placement.plan
        for parameter, paths in self._each(nnx.Param, FrozenParam):
            widest = _widest({self._ruled(path[:-1]) or plan.policy for path in paths})
            kind, modules = type_of(parameter), self._modules_by_path
            yield parameter, paths[0], plan.storage_policy(paths, kind, modules, widest)

    def objects(self) -> Iterable[Any]:
        return self._objects.values()

    def caches(self) -> Iterator[tuple[nnx.Cache, Path, PrecisionPolicy]]:
        """Each cache once, with its path, unless its paths disagree on a policy."""
        for cache, paths in self._each(nnx.Cache):
            policies = {self._ruled(path[:-1]) or self._placement.plan.policy for path in paths}
            if len(policies) == 1:
                yield cache, paths[0], policies.pop()

    def check_all_rules_match(self) -> None:
        classes = {path: [original_class(type(m))] for path, m in self._modules_by_path.items()}
        plain_containers: dict[Path, list[type]] = {
            path[:n]: [] for path in classes for n in range(len(path))
        }
        parameters = {
            path: [type_of(parameter)]
            for parameter, paths in self._each(nnx.Param, FrozenParam)
            for path in paths
        }
        self._placement.plan.check_all_match({**plain_containers, **classes}, parameters)

    def _each(self, *kinds: type) -> Iterator[tuple[Any, list[Path]]]:
        for key, node in self._objects.items():
            if isinstance(node, kinds):
                yield node, sorted(self._paths[key], key=len)

    def _visit(self, node: Any, path: Path, ancestors: set[int]) -> None:
        if id(node) in ancestors:
            return
        if ancestors and self._was_wrapped(node):
            self.nested.append((path, node))
            return
        self._objects[id(node)] = node
        self._paths[id(node)].append(path)
        if isinstance(node, nnx.Module):
            self._modules_by_path[path] = node
        if isinstance(node, nnx.Pytree) and not isinstance(node, FrozenParam):
            for names, child in _children(node):
                self._visit(child, path + names, ancestors | {id(node)})

    def _ruled(self, path: Path) -> PrecisionPolicy | None:
        for depth in range(len(path), len(self._placement.path) - 1, -1):
            if policy := self._match(path[:depth]):
                return policy
        return self._placement.ruled

    def _match(self, path: Path) -> PrecisionPolicy | None:
        if path not in self._matches:
            module = self._modules_by_path.get(path)
            paths = [path] if module is None else self._paths[id(module)]
            classes = [] if module is None else [type(module)]
            self._matches[path] = self._placement.plan.match(paths, classes)
        return self._matches[path]


def _widest(policies: set[PrecisionPolicy]) -> PrecisionPolicy:
    dtype = functools.reduce(jnp.promote_types, (p.param_dtype for p in policies))
    wide_enough = sorted((p for p in policies if p.param_dtype == dtype), key=str)
    narrowness = {precision: rank for rank, precision in enumerate(FROZEN, 1)}
    return min(
        wide_enough, key=lambda p: narrowness.get(p.store_precision, 0), default=get_policy("f32")
    )


def is_node(value: Any) -> bool:
    """Whether NNX keeps `value` by reference."""
    return isinstance(value, (nnx.Pytree, nnx.Variable))


def _children(node: nnx.Pytree) -> Iterator[tuple[Path, Any]]:
    for name, value in vars(node).items():
        for keys, leaf in jax.tree.leaves_with_path(value, is_leaf=is_node):
            if is_node(leaf):
                yield (name, *(jax.tree_util.keystr((key,), simple=True) for key in keys)), leaf
