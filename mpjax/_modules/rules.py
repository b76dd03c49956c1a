"""Per-module rules: reading them, and finding the one that governs a module."""

import dataclasses
import difflib
import functools
import warnings
from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeAlias

from mpjax._formats import get_format
from mpjax._modules.globs import Glob
from mpjax._policy.options import OF_THE_OPTIMIZER
from mpjax._policy.policy import PrecisionPolicy, get_policy

Path: TypeAlias = tuple[str, ...]
RuleKey: TypeAlias = str | type

_EXACT_PATH, _GLOB, _CLASS = range(3)
_EXAMPLE = "rules={'head': 'f32/f32'}"


class OwnDtypeWarning(UserWarning):
    """A model's own `dtype=` defeats its policy."""


@dataclasses.dataclass(frozen=True)
class Rule:
    """A policy for the modules at some paths, or of some class."""

    target: Glob | type
    policy: PrecisionPolicy

    @property
    def key(self) -> RuleKey:
        return self.target.text if isinstance(self.target, Glob) else self.target

    @property
    def rank(self) -> int:
        """On one module, the lowest rank wins."""
        if isinstance(self.target, Glob):
            return _EXACT_PATH if self.target.is_exact else _GLOB
        return _CLASS

    def matches(self, paths: Iterable[Path], classes: Iterable[type]) -> bool:
        if isinstance(self.target, Glob):
            return any(map(self.target.matches, paths))
        return any(issubclass(cls, self.target) for cls in classes)

    def could_match_inside(self, path: Path) -> bool:
        return not isinstance(self.target, Glob) or self.target.could_match_inside(path)

    def __str__(self) -> str:
        return repr(self.key) if isinstance(self.key, str) else self.key.__qualname__


@dataclasses.dataclass(frozen=True)
class Plan:
    """What `wrap` was asked for. The order in which the rules were written is not kept."""

    policy: PrecisionPolicy
    rules: frozenset[Rule]

    @property
    def rules_by_key(self) -> dict[RuleKey, PrecisionPolicy]:
        """The rules in the form that `wrap` takes."""
        return {rule.key: rule.policy for rule in sorted(self.rules, key=str)}

    @functools.cached_property
    def dtypes_warned_of(self) -> set[Any]:
        return set()

    def warn_of_own_dtype(self, dtype: Any) -> None:
        """Says, once, that the model casts most of its matmuls to `dtype` by itself."""
        if dtype is not None and dtype not in self.dtypes_warned_of:
            self.dtypes_warned_of.add(dtype)
            warnings.warn(
                f"The model casts most of its matmuls to {get_format(dtype)} by itself, so they do "
                f"not follow '{self.policy}'. Remove its `dtype={dtype}`, and the policy decides.",
                OwnDtypeWarning,
                stacklevel=2,
            )

    def match(self, paths: Collection[Path], classes: Collection[type]) -> PrecisionPolicy | None:
        """The policy that a rule gives one module, which has several paths if it is shared."""
        matching = [rule for rule in self.rules if rule.matches(paths, classes)]
        if not matching:
            return None
        best_rank = min(rule.rank for rule in matching)
        best = sorted((rule for rule in matching if rule.rank == best_rank), key=str)
        if len({rule.policy for rule in best}) > 1:
            tied = " and ".join(f"{rule} ({rule.policy})" for rule in best)
            names = " or ".join(repr("/".join(path)) for path in paths)
            remedy = "Drop one" if best_rank == _EXACT_PATH else "Add a rule for its exact path"
            raise ValueError(
                f"The rules {tied} tie on the module at {names}, and their order never "
                f"matters. {remedy}."
            )
        return best[0].policy

    def check_all_match(
        self, modules: Mapping[Path, Collection[type]], unexplored: Collection[Path] = ()
    ) -> None:
        """Raises for a rule that matches none of `modules`, nor might beneath `unexplored`."""
        for rule in sorted(self.rules, key=str):
            if any(rule.matches([path], classes) for path, classes in modules.items()):
                continue
            if not any(map(rule.could_match_inside, unexplored)):
                raise ValueError(f"The rule {rule} matches no module. {_suggest(rule, modules)}")


def read_rules(rules: Any, family: type) -> frozenset[Rule]:
    """Checks the user's `rules` for a model whose modules derive from `family`."""
    if rules is None:
        return frozenset()
    if not hasattr(rules, "items"):  # Not every config library's mapping is a Mapping.
        raise TypeError(
            f"rules must map module paths or classes to policies, as in {_EXAMPLE}. Got {rules!r}."
        )
    return frozenset(_read_rule(key, policy, family) for key, policy in rules.items())


def _read_rule(key: Any, spelling: Any, family: type) -> Rule:
    if not isinstance(key, str) and not (isinstance(key, type) and issubclass(key, family)):
        name = "flax.nnx.Module" if "nnx" in family.__module__ else "flax.linen.Module"
        raise TypeError(
            f"A rule's key must be a module path, as in {_EXAMPLE}, or, for this model, a "
            f"subclass of {name}. Got {key!r}."
        )
    try:
        policy = get_policy(spelling)
        policy.check_usable()
        for name in OF_THE_OPTIMIZER & policy.options.keys():
            raise ValueError(f"{name}= is for the whole model. Move it to the model's policy.")
    except ValueError as error:
        raise ValueError(f"In the rule for {key!r}: {error}") from None
    return Rule(Glob.compile(key) if isinstance(key, str) else key, policy)


def _suggest(rule: Rule, modules: Mapping[Path, Collection[type]]) -> str:
    if not isinstance(rule.key, str):
        names = sorted({cls.__qualname__ for classes in modules.values() for cls in classes})
        return f"The model's classes are {', '.join(names)}."
    paths = sorted("/".join(path) for path in modules if path)
    if not paths:
        return "The model has no submodules for rules to govern."
    anywhere = Glob.compile(f"**/{rule.key}")
    deeper = [path for path in paths if anywhere.matches([path])]
    nearest = deeper[:5] or difflib.get_close_matches(rule.key, paths, n=5, cutoff=0)
    advice = f" Write {anywhere.text!r} to match at any depth." if deeper else ""
    return f"The nearest paths are {', '.join(map(repr, nearest))}.{advice}"
