"""Following the submodules of a linen model, which exist only while it runs."""

import collections
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from flax import linen
from flax.core import FrozenDict, Scope

from mpjax._autocast import BoundaryCast
from mpjax._jaxpr.name_stacks import recording
from mpjax._jaxpr.record import Record
from mpjax._modules import storage
from mpjax._modules.placement import Placement, call_marked
from mpjax._modules.rules import Path
from mpjax._policy.frozen_trees import is_frozen, is_part
from mpjax._policy.leaves import shared_depth
from mpjax._policy.policy import PrecisionPolicy

_FLAG = "mpjax"


class PathRecorder:
    """Marks and records the submodules that one call of a wrapped module runs.

    It knows its own by a flag on their scopes, which linen hands down and through its transforms.
    So it leaves alone a submodule that was wrapped by itself, and a model that is merely applied
    inside this one.
    """

    def __init__(
        self,
        root: linen.Module,
        placement: Placement,
        *,
        is_initializing: bool,
        boundary: BoundaryCast | None = None,
    ) -> None:
        self._boundary = boundary
        self._placement = placement
        self._root_path = root.path
        # `linen.jit` keys its cache on the flags, and a cached trace would hide its submodules
        # from an initialisation, which must see them all.
        self._token = (
            uuid.uuid4().int if is_initializing else hash((type(root), root.path, boundary))
        )
        self._classes: dict[Path, set[type]] = collections.defaultdict(set)
        self._run: set[Path] = set()
        self._foreign: set[Path] = set()

    def claim(self, module: linen.Module) -> None:
        """Takes a bound module, and all that it goes on to create, as this recorder's."""
        _set_flag(module.scope, self._token)
        self._classes[module.path].add(type(module))

    def intercept(
        self,
        method: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        context: linen.module.InterceptorContext,
    ) -> Any:
        module = context.module
        token = _token_of(module)
        if token != self._token:
            if token is not None:
                self._foreign.add(module.path)
            elif _has_own_parameters(module):
                with recording(Record(is_foreign=True)):
                    return method(*args, **kwargs)
            return method(*args, **kwargs)
        self.claim(module)
        self._claim_held(module)
        if context.method_name != "setup":
            self._run.add(module.path)
        result = call_marked(
            module.path, self.ruled(module.path), self._boundary, method, args, kwargs
        )
        if context.method_name == "setup":
            self._claim_held(module)
        return result

    def _claim_held(self, module: linen.Module) -> None:
        for child in held_modules(module):
            if _token_of(child) == self._token:
                is_new = child.path not in self._classes
                self.claim(child)
                if is_new:
                    self._claim_held(child)

    def relative(self, path: Path) -> Path:
        """The path that rules see. A module handed in from outside keeps its own name."""
        shared = shared_depth(path, self._root_path)
        return self._placement.path + path[shared:]

    def ruled(self, path: Path) -> PrecisionPolicy | None:
        """The policy of the innermost rule on the module at `path` or around it."""
        plan = self._placement.plan
        if not plan.rules:
            return None
        shared = shared_depth(path, self._root_path)
        outermost = shared if shared == len(self._root_path) else shared + 1
        for depth in range(len(path), outermost - 1, -1):
            around = path[:depth]
            if policy := plan.match([self.relative(around)], self._classes.get(around, ())):
                return policy
        return self._placement.ruled

    def module_policy(self, variable_path: Path) -> PrecisionPolicy | None:
        """The policy of a variable's module, or None if another `wrap` has stored it."""
        for depth in range(len(variable_path) - 1, -1, -1):
            owner = variable_path[:depth]
            if owner in self._foreign and owner not in self._run:
                return None
            if owner in self._classes:
                return self.ruled(owner) or self._placement.plan.policy
        return self._placement.policy

    def store(
        self, parameters: dict, path_of: Callable[[Any], Path], trace: storage.Trace | None = None
    ) -> dict:
        """Those of the new `parameters` that are this model's, as their policies store them."""
        plan, pending = self._placement.plan, {}
        classes = {self.relative(path): own for path, own in self._classes.items()}
        for key, value in parameters.items():
            path = tuple(map(str, path_of(key)))
            if (of_module := self.module_policy(path)) and not is_part(path[-1]):
                path = self.relative(path)
                policy = plan.storage_policy([path], None, classes, of_module)
                pending[key] = (path, value, policy)
        return storage.store(pending, plan, classes, trace) if pending else {}

    def check_all_rules_match(self, parameters: Iterable[Path], *, is_whole_model: bool) -> None:
        """Unless `is_whole_model`, a later call may yet run the submodules that this one left."""
        modules: dict[Path, set[type]] = collections.defaultdict(set)
        for path in self._classes.keys() - (self._foreign - self._run):
            modules[self.relative(path)] |= self._classes[path]
        left = self._classes.keys() - self._run - self._foreign - {self._root_path}
        unexplored = [] if is_whole_model else [self.relative(path) for path in left]
        own = {self.relative(path): () for path in parameters if self.module_policy(path)}
        self._placement.plan.check_all_match(modules, own, unexplored)


def _has_own_parameters(module: linen.Module) -> bool:
    parameters = {} if module.scope is None else module.variables.get("params", {})
    return any(is_frozen(value) or not isinstance(value, Mapping) for value in parameters.values())


def held_modules(module: linen.Module) -> Iterator[linen.Module]:
    """The bound modules in the attributes of `module`."""
    pending = list(vars(module).values())
    while pending:
        value = pending.pop()
        if isinstance(value, linen.Module) and value.scope is not None:
            yield value
        elif isinstance(value, (tuple, list)):
            pending.extend(value)
        elif isinstance(value, (dict, FrozenDict)):
            pending.extend(value.values())


class _PathFlaggingScope(Scope):
    """Gives each child its own flag, or `linen.jit` would reuse a sibling's trace and marks."""

    def push(self, *args: Any, **kwargs: Any) -> Scope:
        child = super().push(*args, **kwargs)
        _set_flag(child, self.flags[_FLAG].token)
        return child


class _Flag(int):
    """Hashes as the token and the path together."""

    token: int


def _set_flag(scope: Any, token: int) -> None:
    flag = _Flag(hash((token, scope.path)))
    flag.token = token
    scope.flags = FrozenDict({**scope.flags, _FLAG: flag})
    if type(scope) is Scope:
        scope.__class__ = _PathFlaggingScope


def _token_of(module: linen.Module) -> int | None:
    if module.scope is None or not module.scope.has_flag(_FLAG):
        return None
    return module.scope.flags[_FLAG].token
