"""Following the modules of a Haiku function, which exist only while it runs.

All use of Haiku's undocumented names is in this file.
"""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import haiku as hk
import jax

from mpjax._autocast import BoundaryCast
from mpjax._jaxpr.name_stacks import recording
from mpjax._jaxpr.record import Record
from mpjax._modules.placement import Placement, Placements, call_marked
from mpjax._modules.rules import Path, Plan
from mpjax._policy.policy import PrecisionPolicy


def path_of(name: str) -> Path:
    """The path of a module's name. What belongs to no module Haiku files under `~`."""
    return () if name == "~" else tuple(name.split("/"))


def function_of(init: Any) -> Callable[..., Any]:
    """The function that a transform was given. Of `multi_transform`, Haiku keeps none."""
    return init._original_fn


class PathRecorder:
    """Marks and records the modules of one `apply` to `params`, or with None of one `init`.

    A module inside `hk.lift` or `hk.layer_stack` does not know the prefix of its parameters. It is
    told by the parameters that it runs on, and so is a module of another model altogether.
    """

    def __init__(self, plan: Plan, params: Any, boundary: BoundaryCast | None = None) -> None:
        self._plan, self._boundary = plan, boundary
        self._own = [] if params is None else [(params, ())]
        self._lifted: list[tuple[Any, Path]] = []  # The latest first.
        self._lifting: list[Path] = []
        self.classes: dict[Path, set[type]] = {(): set()}
        self._run: set[Path] = {()}

    def call(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with hk.intercept_methods(self._intercept):
            return call_marked((), self.placement_at(()).ruled, None, fn, args, kwargs)

    def placement_at(self, path: Path) -> Placement:
        return Placements(self._plan, self.classes)[path]

    def storage_policy(self, module: str, name: str) -> PrecisionPolicy:
        paths = {(*path_of(module), name), (*module.split("/"), name)}
        of_module = self.placement_at(path_of(module)).policy
        return self._plan.storage_policy(paths, None, self.classes, of_module)

    def check_all_rules_match(self, params: Mapping[str, Any]) -> None:
        owners = set(map(path_of, params))
        known = {path[:n]: () for path in (*owners, *self.classes) for n in range(len(path) + 1)}
        paths = [
            (*path, n) for m in params for path in (path_of(m), m.split("/")) for n in params[m]
        ]
        self._plan.check_all_match({**known, **self.classes}, dict.fromkeys(paths, ()))
        for path in sorted(owners - self._run):
            caller = next(path[:n] for n in reversed(range(len(path))) if path[:n] in self._run)
            own, around = (self.placement_at(each).policy for each in (path, caller))
            if own.compute_precision is not around.compute_precision:
                raise ValueError(
                    f"A rule has {'/'.join(path)!r} compute in {own.compute_precision}, but no "
                    "module of that name is called: it is a name scope, a layer of a transparent "
                    "stack, or only holds parameters. Name the module that multiplies by them, or "
                    f"set only their storage, with {'/'.join(path) + '/*'!r}."
                )

    def _intercept(self, method: Callable, args: Any, kwargs: Any, context: Any) -> Any:
        module = context.module
        if not hasattr(module, "module_name"):  # It gets one in `__init__`.
            result = method(*args, **kwargs)
            if hasattr(module, "module_name") and (prefix := self._running_prefix()) is not None:
                self._record(module, prefix)
            return result
        if (prefix := self._running_prefix()) is None:
            with recording(Record(is_foreign=True)):
                return method(*args, **kwargs)
        if type(module).__name__ == "LiftingModule":
            inside = prefix + tuple(filter(None, module.prefix_name.split("/")))
            return self._lift(functools.partial(method, *args, **kwargs), inside)
        path = self._record(module, prefix)
        self._run.add(path)
        return call_marked(
            path, self.placement_at(path).ruled, self._boundary, method, args, kwargs
        )

    def _record(self, module: hk.Module, prefix: Path) -> Path:
        path = prefix + path_of(module.module_name)
        self.classes.setdefault(path, set()).add(type(module))
        return path

    def _lift(self, get_variables: Callable[[], Any], prefix: Path) -> Any:
        self._lifting.append(prefix)
        try:
            variables = get_variables()
        finally:
            self._lifting.pop()
        self._lifted.insert(0, (variables[0], prefix))
        return variables

    def _running_prefix(self) -> Path | None:
        """That of the innermost transform, or None if that is another model's."""
        if hk.running_init():
            return self._lifting[-1] if self._lifting else None if self._own else ()
        params = hk.get_params()
        for known, prefix in (*self._own, *self._lifted):
            if known.keys() == params.keys():
                samples = (
                    jax.tree.leaves([x[m] for m in list(params)[:1]]) for x in (known, params)
                )
                if all(map(operator.is_, *samples)):
                    return prefix
        # A scan or a vmap hands on slices of what was lifted.
        lifts = [prefix for known, prefix in self._lifted if known.keys() == params.keys()]
        return next(iter([*lifts, *self._lifting[-1:]]), None)
