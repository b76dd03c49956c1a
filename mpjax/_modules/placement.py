"""Where a module stands in a wrapped model, and the marks that its calls leave in a trace."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

from mpjax._autocast import BoundaryCast
from mpjax._jaxpr.name_stacks import recording
from mpjax._jaxpr.record import Record
from mpjax._modules.rules import Path, Plan
from mpjax._policy.policy import PrecisionPolicy


@dataclasses.dataclass(frozen=True)
class Placement:
    """All that a module needs to run under its model's policy when it is called on its own.

    Attributes:
        plan: The model's policy and rules.
        path: The module's path from the one that was wrapped.
        ruled: The policy of the innermost rule on it or around it, if there is one.
    """

    plan: Plan
    path: Path = ()
    ruled: PrecisionPolicy | None = None

    @property
    def policy(self) -> PrecisionPolicy:
        return self.ruled or self.plan.policy

    def child(self, name: str, classes: Collection[type] = ()) -> "Placement":
        """The place of a submodule, or of a container of them, which has no class."""
        path = (*self.path, name)
        return Placement(self.plan, path, self.plan.match([path], classes) or self.ruled)


class Placements(dict[Path, Placement]):
    """The placement of each path that is asked for and of those around it."""

    def __init__(self, plan: Plan, classes: Mapping[Path, Collection[type]] | None = None) -> None:
        self[()], self._classes = Placement(plan, (), plan.match([()], ())), classes or {}

    def __missing__(self, path: Path) -> Placement:
        return self.setdefault(path, self[path[:-1]].child(path[-1], self._classes.get(path, ())))


def is_root(placement: Placement | None) -> bool:
    """Whether it is that of a module that `wrap` returned, as opposed to one inside it."""
    return placement is not None and not placement.path


@dataclasses.dataclass(frozen=True)
class ModuleTag:
    """What a wrapped NNX module holds, or a wrapped Equinox module's class.

    Attributes:
        placement: Its place in the model that `wrap` was given.
        prefix: That model's own path, if it is part of a larger wrapped one.
        is_traced: Whether it is a copy inside a call, which is under the policy already.
        boundary: What to call such a copy through, if anything.
    """

    placement: Placement
    prefix: Path = ()
    is_traced: bool = False
    boundary: BoundaryCast | None = None

    def call(self, method: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
        path = tuple(filter(None, self.prefix + self.placement.path))
        bound = functools.partial(method, module)
        return call_marked(path, self.placement.ruled, self.boundary, bound, args, kwargs)


def call_marked(
    path: Path,
    ruled: PrecisionPolicy | None,
    boundary: BoundaryCast | None,
    method: Callable[..., Any],
    args: Any,
    kwargs: Any,
) -> Any:
    """Records what is traced as a module's work. With no rule, it follows its caller's policy."""
    module = "/".join(path)
    with recording(Record(module, ruled, module if ruled else None)):
        return boundary.call(method, args, kwargs) if boundary else method(*args, **kwargs)
