"""A Haiku function's `init` and `apply` under a policy."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import haiku as hk
import jax

from mpjax._modules import kv_caches, storage, values
from mpjax._modules.haiku.paths import PathRecorder, function_of, path_of
from mpjax._modules.libraries import Split, check_first_argument, owner_of, split_first
from mpjax._modules.placement import Placement
from mpjax._modules.pure_call import Finish, call_pure
from mpjax._modules.rules import Path, Plan
from mpjax._modules.values import next_states

FAMILY = hk.Module


def wrap(model: Any, plan: Plan) -> Any:
    has_state = isinstance(model, hk.TransformedWithState | hk.MultiTransformedWithState)
    model = unwrap(model)

    def under_plan(fn: Callable[..., Any], run: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(fn)  # Haiku reads the signature, and what it keeps on the function.
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return run(fn, plan, has_state, *args, **kwargs)

        vars(wrapped).update(_mpjax_original=fn, _mpjax_plan=plan)
        return wrapped

    applies = jax.tree.map(lambda fn: under_plan(fn, _apply), model.apply)
    return type(model)(under_plan(model.init, _init), applies)


def unwrap(model: Any) -> Any:
    if len({hasattr(fn, "_mpjax_original") for fn in jax.tree.leaves(model)}) > 1:
        raise TypeError(
            "This Haiku function was changed after wrap, so its policy cannot be replaced or "
            "removed. Call wrap last, as in mpjax.wrap(hk.without_apply_rng(hk.transform(fn)), "
            "policy)."
        )
    return jax.tree.map(lambda fn: getattr(fn, "_mpjax_original", fn), model)


def placement_of(model: Any) -> Placement | None:
    plan = getattr(model.init, "_mpjax_plan", None)
    return None if plan is None else Placement(plan)


def split(model: Any, args: tuple[Any, ...]) -> Split:
    check_first_argument(args, "Haiku", "params")
    return split_first(model, args, lambda keys: "/".join(path_of(owner_of(keys))))


def takes_state(fn: Any) -> bool:
    """Whether `fn` is the `apply` of a `TransformedWithState`, by the signature Haiku gives it."""
    try:
        second = list(inspect.signature(fn).parameters.values())[1]
    except (IndexError, TypeError, ValueError):
        return False
    return second.name == "state" and second.annotation == hk.State | None


def next_state(new: Any, old: Any) -> Any:
    return _filled(new, next_states(_by_path(new), _by_path(old)))


def _init(init: Callable, plan: Plan, has_state: bool, /, *args: Any, **kwargs: Any) -> Any:
    """Haiku's layers make their parameters and state in the dtype of their inputs."""

    def run(args: Any, kwargs: Any) -> tuple[PathRecorder, Any]:
        recorder = PathRecorder(plan, None)
        return recorder, recorder.call(init, *args, **kwargs)

    recorder, made = values.initialize(run, (args, kwargs), plan.policy)
    params, state = made if has_state else (made, None)
    recorder.check_all_rules_match(params)

    def rerun(entries: Any, state: Any, rng: Any, args: Any, kwargs: Any) -> Any:
        apply = hk.transform_with_state(function_of(init)).apply
        return apply(_filled(params, entries), state, rng, *args, **kwargs)[0]

    pending = {
        (module, name): ((*path_of(module), name), value, recorder.storage_policy(module, name))
        for (module, name), value in _by_path(params).items()
    }
    others = {name: value for name, value in kwargs.items() if name != "rng"}
    inputs = values.widen((args[1:], others), plan.policy)
    trace = storage.tracing(rerun, state, jax.random.key(0), *inputs)
    params = _filled(params, storage.store(pending, plan, recorder.classes, trace))
    return (params, _narrow_caches(state, recorder)) if has_state else params


def _narrow_caches(state: Any, recorder: PathRecorder) -> Any:
    held = _by_path(state)
    narrow = kv_caches.as_provisional(
        {path: value for path, value in held.items() if kv_caches.is_named(path)},
        lambda path: kv_caches.may_narrow(recorder.placement_at(path_of(path[0])).policy),
    )
    return _filled(state, held | narrow)


def _apply(apply: Callable, plan: Plan, has_state: bool, /, *args: Any, **kwargs: Any) -> Any:
    names = ("params", "state")[: 1 + has_state]
    given = [*args[: len(names)], *(kwargs.pop(n) for n in names[len(args) :] if n in kwargs)]
    if len(given) < len(names):
        raise TypeError(f"apply takes {' and '.join(names)} first, as init returns them.")

    def run(boundary: Any, parameters: Any, states: Any, /, *args: Any, **kwargs: Any) -> Any:
        recorder = PathRecorder(plan, parameters or {}, boundary)
        result = recorder.call(apply, parameters, *states, *args, **kwargs)
        return (result[0], _Written(result[1])) if has_state else result

    def leaving(written: _Written, _: Any) -> _Written:
        old, new = _by_path(given[1]), _by_path(written.state)
        rounded = {path: values.rounded_like(x, old.get(path)) for path, x in new.items()}
        return _Written(_filled(written.state, rounded))

    def settled(written: _Written, _: Finish) -> _Written:
        return _Written(next_state(written.state, given[1]))

    inputs = given[0], given[1:], (args[len(names) :], kwargs)
    result = call_pure(plan, [run], inputs, (_Written,), leaving, settled)
    return (result[0], result[1].state) if has_state else result


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class _Written:
    state: Any


def _by_path(variables: Mapping[str, Any] | None) -> dict[Path, Any]:
    return {(m, name): x for m, own in (variables or {}).items() for name, x in own.items()}


def _filled(variables: Mapping[str, Any], by_path: Mapping[Path, Any]) -> Any:
    return {m: {name: by_path[m, name] for name in own} for m, own in variables.items()}
