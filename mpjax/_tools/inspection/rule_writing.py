"""Few rules that put just the given modules in f32."""

import collections
import functools
import json
import re
from collections.abc import Collection, Mapping
from typing import Any

from mpjax._modules.globs import escape_path
from mpjax._modules.placement import Placements
from mpjax._modules.rules import Path, make_plan
from mpjax._policy.options import OF_THE_WHOLE_MODEL
from mpjax._policy.policy import PrecisionPolicy, variant_of


def wide_policy(policy: PrecisionPolicy) -> str:
    """The policy that widens a module of a model under `policy`, and narrows nothing."""
    return "f64/f64" if policy.compute_dtype.itemsize > 4 else "f32/f32"


def write_rules(
    is_wide: Mapping[str, bool], modules: Collection[str], policy: PrecisionPolicy
) -> dict[str, str]:
    """Rules for `wrap`.

    Args:
        is_wide: What each module must be. For one that is not listed, either will do.
        modules: The paths of all modules, on none of which two rules may tie.
        policy: The model's policy, for a narrow module inside a wide one.
    """
    wanted = {_split(path): wide for path, wide in is_wide.items()}
    if all(wanted.values()) and len(wanted) > 1:
        return {"**": wide_policy(policy)}
    rules = {_key(path): wide for path, wide in _fewest(wanted).items()}
    for generalise in (any_number, _any_child, lambda key: _any_child(any_number(key))):
        groups = collections.defaultdict(list)
        for key, wide in rules.items():
            groups[generalise(key), wide].append(key)
        for (glob, wide), keys in groups.items():
            merged = {key: state for key, state in rules.items() if key not in keys} | {glob: wide}
            if len(keys) > 1 and _gives(merged, wanted, modules):
                rules = merged
    narrow = str(variant_of(policy, **dict.fromkeys(OF_THE_WHOLE_MODEL)))
    return {key: wide_policy(policy) if rules[key] else narrow for key in sorted(rules)}


def _fewest(wanted: Mapping[Path, bool]) -> dict[Path, bool]:
    """The fewest rules on exact paths. Of two ways, it takes the one with the deeper rules."""
    children = collections.defaultdict(set)
    for path in wanted:
        for depth in range(len(path)):
            children[path[:depth]].add(path[: depth + 1])

    @functools.cache
    def best(path: Path, inherited: bool) -> dict[Path, bool]:
        options = []
        # A wide rule on the whole model would take in what nobody has looked at.
        free = [inherited, not inherited] if path else [inherited]
        for state in [wanted[path]] if path in wanted else free:
            rules = {} if state == inherited else {path: state}
            for child in sorted(children[path]):
                rules |= best(child, state)
            options.append(rules)
        return min(options, key=len)

    return best((), False)


def _gives(
    rules: Mapping[str, bool], wanted: Mapping[Path, bool], modules: Collection[str]
) -> bool:
    """Whether `rules` mean what is wanted, and tie on no module."""
    policies = {True: PrecisionPolicy.FP32FP32, False: PrecisionPolicy.BF16FP32}
    plan = make_plan(policies[False], {key: policies[wide] for key, wide in rules.items()}, None)
    placements = Placements(plan)
    try:
        found = {path: placements[path].policy for path in (*map(_split, modules), *wanted)}
    except ValueError:
        return False
    return all(found[path] is policies[wide] for path, wide in wanted.items())


def _split(path: str) -> Path:
    return tuple(path.split("/")) if path else ()


def _key(path: Path) -> str:
    return escape_path("/".join(path))


def any_number(key: str) -> str:
    """The glob for a path in all layers: its first number, which is the layer's, becomes `*`."""
    return re.sub(r"\d+", "*", key, count=1)


def _any_child(key: str) -> str:
    return re.sub(r"[^/]+$", "*", key)


def line_to_paste(template: str, policy: PrecisionPolicy, rules: Mapping[Any, str]) -> str:
    keys = (json.dumps(key) if isinstance(key, str) else key.__qualname__ for key in rules)
    items = ", ".join(f'{key}: "{value}"' for key, value in zip(keys, rules.values(), strict=True))
    return "    model = " + template.format(f'"{policy}", rules={{{items}}}')
