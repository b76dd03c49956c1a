"""What `inspect` and `tune` take for a model: one that `wrap` takes, or a plain function."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from mpjax._modules import libraries
from mpjax._modules.functions import Settings, taken_apart
from mpjax._modules.rules import Plan, make_plan
from mpjax._modules.wrapping import plan_of, wrap
from mpjax._policy.policy import PrecisionPolicy
from mpjax._policy.roles import Fields


def check_order(name: str, loss_fn: Any, model: Any) -> None:
    is_model = not is_function(model) or (callable(model) and not isinstance(model, type))
    if not callable(loss_fn) or not is_model or _is_swapped(loss_fn, model):
        raise TypeError(
            f"Write mpjax.{name}(loss_fn, model, *args), with a function and then a module, a "
            "transformed Haiku function or a plain one. Got "
            f"{type(loss_fn).__name__} and {type(model).__name__}."
        )


def _is_swapped(loss_fn: Any, model: Any) -> bool:
    """A loss may be a module too, but then it is not the one under a policy."""
    if libraries.is_equinox(loss_fn):  # As is what `eqx.filter_jit` returns.
        return plan_of(loss_fn) is not None and read_plan(model) is None
    return is_function(model) and (not is_function(loss_fn) or read_plan(loss_fn) is not None)


def is_function(model: Any) -> bool:
    return libraries.adapter_for(model) is None


def read_plan(model: Any) -> Plan | None:
    """The policy and the rules that `wrap` or `autocast` was given."""
    found = is_function(model) and taken_apart(model)
    return found[0].plan if found else plan_of(model)


def under(model: Any, policy: PrecisionPolicy, rules: Mapping[Any, Any]) -> Any:
    """`model` under `policy` in place of any that it had, with its paths marked in a trace."""
    if not is_function(model):
        return wrap(model, policy, rules)
    plan = make_plan(policy, rules, None)
    settings, fn = taken_apart(model) or (Settings(plan, Fields()), model)
    return dataclasses.replace(settings, plan=plan, marks_paths=True).around(fn)


def line_template(model: Any) -> str:
    """The call that puts `model` under a policy, for `line_to_paste`."""
    if not is_function(model):
        return "mpjax.wrap(model, {})"
    found = taken_apart(model)
    fields = ", fields=fields" if found and found[0].roles != Fields() else ""
    return f"mpjax.autocast(fn, {{}}{fields})"


def line_to_paste(template: str, policy: PrecisionPolicy, rules: Mapping[Any, str]) -> str:
    keys = (json.dumps(key) if isinstance(key, str) else key.__qualname__ for key in rules)
    items = ", ".join(f'{key}: "{value}"' for key, value in zip(keys, rules.values(), strict=True))
    return "    model = " + template.format(f'"{policy}", rules={{{items}}}')
