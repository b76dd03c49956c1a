"""Rules: reading them, and finding the one that governs a module or a parameter."""

import dataclasses
import difflib
import functools
import re
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from flax import nnx

from mpjax._autocast import PolicyResult, run_under
from mpjax._modules.globs import Glob
from mpjax._policy.non_weights import is_table
from mpjax._policy.options import OF_THE_WHOLE_MODEL
from mpjax._policy.policy import PolicyLike, PrecisionPolicy, get_policy

Path: TypeAlias = tuple[str, ...]
RuleKey: TypeAlias = str | type

_EXACT_PATH, _GLOB, _CLASS = range(3)
_EXAMPLE = "rules={'head': 'f32/f32'}"


@dataclasses.dataclass(frozen=True)
class Rule:
    """A policy for the modules or parameters at some paths, or of some class."""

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

    def names_parameter(
        self, paths: Iterable[Path], kind: type | None, modules: Collection[Path]
    ) -> bool:
        """A glob that covers the parameter's module, as `encoder/**` does, is a rule for modules.

        So is one that ends in a bare wildcard, unless it matches none of `modules`.
        """
        glob = self.target
        if not isinstance(glob, Glob):
            return kind is not None and issubclass(kind, glob)
        if not any(glob.matches(path) and not glob.matches(path[:-1]) for path in paths):
            return False
        return bool(glob.text.rpartition("/")[2].strip("*")) or not any(map(glob.matches, modules))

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
    def warned_of(self) -> set[str]:
        return set()

    def run(self, variants: Sequence[Callable[..., Any]], *inputs: Any) -> PolicyResult:
        """As `run_under`. It gives each warning once."""
        try:
            returned = run_under(self.policy, variants, *inputs)
        except (TypeError, ValueError) as error:
            if self.rules and re.search("tree|node", str(error)):
                error.add_note(
                    "Modules that are stacked or swapped as pytrees need the same rules."
                )
            raise
        self.warn_once(returned.warnings)
        return returned

    def warn_once(self, found: Iterable[Warning]) -> None:
        """Python's own memory of warnings is lost whenever a filter changes."""
        for warning in found:
            if str(warning) not in self.warned_of:
                warnings.warn(warning, stacklevel=2)
                self.warned_of.add(str(warning))

    def match(self, paths: Collection[Path], classes: Collection[type]) -> PrecisionPolicy | None:
        """The policy that a rule gives one module, which has several paths if it is shared."""
        return self._best(
            [rule for rule in self.rules if rule.matches(paths, classes)], "module", paths
        )

    def storage_policy(
        self,
        paths: Collection[Path],
        kind: type | None,
        modules: Collection[Path],
        of_module: PrecisionPolicy,
    ) -> PrecisionPolicy:
        """A parameter's own rule's, or else its module's, under which a table stays wide.

        Of rules for NNX variable types, the nearest wins.
        """
        matching = [rule for rule in self.rules if rule.names_parameter(paths, kind, modules)]
        types = [rule.target for rule in matching if isinstance(rule.target, type)]
        bases = {base for each in types for base in each.__mro__[1:]}
        nearest = [rule for rule in matching if rule.target not in bases]
        is_kept = of_module.param_dtype.itemsize < 4 and any(map(is_table, paths))
        return self._best(nearest, "parameter", paths) or (
            get_policy("f32") if is_kept else of_module
        )

    @staticmethod
    def _best(matching: list[Rule], noun: str, paths: Collection[Path]) -> PrecisionPolicy | None:
        if not matching:
            return None
        best_rank = min(rule.rank for rule in matching)
        best = sorted((rule for rule in matching if rule.rank == best_rank), key=str)
        if len({rule.policy for rule in best}) > 1:
            tied = " and ".join(f"{rule} ({rule.policy})" for rule in best)
            names = " or ".join(repr("/".join(path)) for path in paths)
            remedy = "Drop one" if best_rank == _EXACT_PATH else "Add a rule for its exact path"
            raise ValueError(
                f"The rules {tied} tie on the {noun} at {names}, and their order never "
                f"matters. {remedy}."
            )
        return best[0].policy

    def check_all_match(
        self,
        modules: Mapping[Path, Collection[type]],
        parameters: Mapping[Path, Collection[type]],
        unexplored: Collection[Path] = (),
        noun: str = "module or parameter",
    ) -> None:
        """Raises for a rule that matches nothing, nor might beneath `unexplored`."""
        known = {**parameters, **modules}
        for rule in sorted(self.rules, key=str):
            if any(rule.matches([path], classes) for path, classes in known.items()):
                continue
            glob = rule.target
            if not any(isinstance(glob, type) or glob.could_match_inside(p) for p in unexplored):
                advice = _suggest(rule, modules, parameters)
                raise ValueError(f"The rule {rule} matches no {noun}. {advice}")


def make_plan(policy: PolicyLike, rules: Any, family: type | None) -> Plan:
    """Checks the user's `rules` for a model whose modules derive from `family`, if it has any."""
    policy, rules = get_policy(policy), {} if rules is None else rules
    if not hasattr(rules, "items"):  # Not every config library's mapping is a Mapping.
        raise TypeError(
            f"rules must map module paths or classes to policies, as in {_EXAMPLE}. Got {rules!r}."
        )
    policy.check_usable()
    return Plan(policy, frozenset(_read_rule(key, own, family) for key, own in rules.items()))


def _read_rule(key: Any, spelling: Any, family: type | None) -> Rule:
    kinds = () if family is None else (family, nnx.Param) if family is nnx.Module else (family,)
    if not isinstance(key, str) and not (isinstance(key, type) and issubclass(key, kinds)):
        classes = f", or, for this model, a subclass of {_name_of(family)}" if family else ""
        noun = "module path" if family else "path of scopes"
        raise TypeError(f"A rule's key must be a {noun}, as in {_EXAMPLE}{classes}. Got {key!r}.")
    try:
        policy = get_policy(spelling)
        policy.check_usable()
        for name in OF_THE_WHOLE_MODEL & policy.options.keys():
            raise ValueError(f"{name}= is for the whole model. Move it to the model's policy.")
    except ValueError as error:
        raise ValueError(f"In the rule for {key!r}: {error}") from None
    return Rule(Glob.compile(key) if isinstance(key, str) else key, policy)


def _name_of(family: type) -> str:
    if family is nnx.Module:
        return "flax.nnx.Module or nnx.Param"
    library = family.__module__.partition(".")[0]
    return "flax.linen.Module" if library == "flax" else f"{library}.Module"


def _suggest(
    rule: Rule,
    modules: Mapping[Path, Collection[type]],
    parameters: Mapping[Path, Collection[type]],
) -> str:
    if not isinstance(rule.key, str):
        known = parameters if issubclass(rule.key, nnx.Variable) else modules
        names = sorted({cls.__qualname__ for classes in known.values() for cls in classes})
        return f"The model's classes are {', '.join(names)}."
    paths = sorted("/".join(path) for path in (*modules, *parameters) if path)
    if not paths:
        return "The model has no submodules or parameters for rules to govern."
    anywhere = Glob.compile(f"**/{rule.key}")
    deeper = [path for path in paths if anywhere.matches([path])]
    nearest = deeper[:5] or difflib.get_close_matches(rule.key, paths, n=5, cutoff=0)
    advice = f" Write {anywhere.text!r} to match at any depth." if deeper else ""
    return f"The nearest paths are {', '.join(map(repr, nearest))}.{advice}"
