"""Finding the policy of each module of a model that holds its submodules, as NNX and Equinox do."""

import abc
import collections
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

from mpjax._modules.placement import ModuleTag, Placement, is_root
from mpjax._modules.rules import Path
from mpjax._modules.subclasses import original_class
from mpjax._policy.policy import PrecisionPolicy


class ModuleTree(abc.ABC):
    """Every path to every object beneath `root`, itself included. One that is shared has several.

    Attributes:
        objects: Each by its id.
        nested: The submodules that were wrapped by themselves, with their paths. They keep their
            own policy, so nothing inside them is listed.
    """

    module_class: ClassVar[type]

    @staticmethod
    @abc.abstractmethod
    def children(node: Any) -> Iterable[tuple[Path, Any]]:
        """The modules and other objects that `node` holds, with their paths from it."""

    @staticmethod
    @abc.abstractmethod
    def tag_of(node: Any) -> ModuleTag | None:
        """What `wrap` has given `node`, if anything."""

    @classmethod
    def placement_of(cls, node: Any) -> Placement | None:
        tag = cls.tag_of(node)
        return None if tag is None else tag.placement

    def __init__(self, root: Any, placement: Placement) -> None:
        self._placement, self.plan = placement, placement.plan
        self.objects: dict[int, Any] = {}
        self.nested: list[tuple[Path, Any]] = []
        self._paths: dict[int, list[Path]] = collections.defaultdict(list)
        self._modules: dict[Path, Any] = {}  # None for a plain container of modules.
        self._matches: dict[Path, PrecisionPolicy | None] = {}
        self._visit(root, placement.path, set())

    def each(self, *kinds: type) -> Iterator[tuple[Any, list[Path]]]:
        for key, node in self.objects.items():
            if isinstance(node, kinds):
                yield node, sorted(self._paths[key], key=len)

    def modules(self) -> Iterator[tuple[Any, Placement]]:
        """Each module once. If its paths disagree on a policy, it follows its caller's."""
        for module, paths in self.each(self.module_class):
            policies = {self._ruled(path) for path in paths}
            ruled = policies.pop() if len(policies) == 1 else None
            yield module, Placement(self.plan, paths[0], ruled)

    def tags(self, prefix: Path = ()) -> Iterator[tuple[Any, ModuleTag]]:
        """Each module's tag. Those of `nested` say where their own model stands in this one."""
        yield from ((module, ModuleTag(own, prefix)) for module, own in self.modules())
        yield from self.nested_tags(prefix)

    def nested_tags(self, prefix: Path) -> Iterator[tuple[Any, ModuleTag]]:
        for path, nested in self.nested:
            yield from type(self)(nested, self.placement_of(nested)).tags(prefix + path)  # type: ignore[arg-type]

    def owner_policies(self, paths: Iterable[Path]) -> set[PrecisionPolicy]:
        """Those of the modules that hold a variable at these paths."""
        return {self._ruled(path[:-1]) or self.plan.policy for path in paths}

    @property
    def classes(self) -> dict[Path, list[type]]:
        """That of the module at each path. A plain container has none."""
        modules = self._modules.items()
        return {path: [] if m is None else [original_class(type(m))] for path, m in modules}

    def _visit(self, node: Any, path: Path, ancestors: set[int]) -> None:
        if id(node) in ancestors:
            return
        if ancestors and is_root(self.placement_of(node)):
            self.nested.append((path, node))
            return
        self.objects[id(node)] = node
        self._paths[id(node)].append(path)
        if isinstance(node, self.module_class):
            self._modules |= {path[:n]: self._modules.get(path[:n]) for n in range(len(path))}
            self._modules[path] = node
        for names, child in self.children(node):
            self._visit(child, path + names, ancestors | {id(node)})

    def _ruled(self, path: Path) -> PrecisionPolicy | None:
        depths = range(len(path), len(self._placement.path) - 1, -1)
        return next(filter(None, (self._match(path[:n]) for n in depths)), self._placement.ruled)

    def _match(self, path: Path) -> PrecisionPolicy | None:
        if path not in self._matches:
            module = self._modules.get(path)
            paths = [path] if module is None else self._paths[id(module)]
            self._matches[path] = self.plan.match(paths, [] if module is None else [type(module)])
        return self._matches[path]
