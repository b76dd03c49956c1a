"""One call of a wrapped linen module."""

from collections.abc import Callable
from typing import Any

import jax
from flax import linen
from flax.core import Scope

from mpjax._autocast.transform import run_under
from mpjax._modules import values
from mpjax._modules.linen_lift import Address, Lifted, by_address, is_bound, lifted_call
from mpjax._modules.linen_paths import Survey
from mpjax._modules.placement import Placement, marked

_WORDS_FOR_STATISTICS = frozenset({"stats", "statistics", "ema"})


def call_under_policy(
    module: linen.Module,
    placement: Placement,
    plain_class: Callable[[linen.Module], type],
    method: Callable[[linen.Module, Any], Any],
    arguments: Any,
    *,
    is_whole_model: bool = False,
    is_rerun: bool = False,
) -> Any:
    """Runs `method` on a plain copy of the bound `module`, and keeps what it writes.

    Args:
        module: The wrapped module.
        placement: Its place in the model.
        plain_class: The class for the copy of each bound module that takes part.
        method: A function of the module and `arguments`.
        arguments: Any pytree, which may hold other bound modules.
        is_whole_model: Whether this call is all of an `init`, so that it meets every submodule.
        is_rerun: Whether to run under the policy even though the module is being initialised.
    """
    policy = placement.plan.policy

    def run(lifted: Lifted) -> tuple[Any, dict[Address, Any]]:
        is_initializing = module.is_initializing() or (
            module.is_mutable_collection("params") and not jax.tree.leaves(lifted.parameters)
        )
        survey = Survey(module, placement, is_initializing=is_initializing)

        def copy_module(bound: linen.Module, fields: dict[str, Any], scope: Scope) -> linen.Module:
            copy = plain_class(bound)(**fields, parent=scope)
            survey.claim(copy)
            return copy

        def body(call: Any) -> Any:
            path = module.path
            with linen.intercept_methods(survey.intercept), marked(path, survey.ruled(path)):
                return method(*call)

        def on_wide_inputs(parameters: Any, state: Any, rngs: Any, call: Any) -> Any:
            state = values.as_authored(state, lifted.state)
            return lifted.run(body, (parameters, state, rngs, call), copy_module)

        inputs = (lifted.parameters, lifted.state, lifted.rngs, (module, arguments))
        if is_initializing and not is_rerun:
            # Untraced, so that parameters start from the very values that the original's do.
            result, written = on_wide_inputs(*values.widen(inputs, policy))
            if not placement.path and "params" not in module.variables:
                survey.check_all_rules_match(is_whole_model=is_whole_model)
        else:
            result, written = run_under(policy, on_wide_inputs, *inputs)
        return result, _settle(written, lifted, survey)

    result = lifted_call((module, arguments), run)
    if any(map(is_bound, jax.tree.leaves(result))):
        return _rerun_accessor(result, module, method, arguments)
    return jax.tree.map(lambda leaf: values.finish_result(leaf, policy), result)


def store_new_parameters(parameters: dict[Any, Any], paths: list[Any], survey: Survey) -> dict:
    """Casts freshly initialised `parameters`, which lie at `paths`, to their storage dtypes."""
    pending = {
        key: ("/".join(map(str, path)), value, policy)
        for (key, value), path in zip(parameters.items(), paths, strict=True)
        if (policy := survey.storage_policy(path))
    }
    return dict(zip(pending, values.store(list(pending.values())), strict=True))


def _settle(written: dict[Address, Any], lifted: Lifted, survey: Survey) -> dict[Address, Any]:
    """Gives each written variable the dtype that it is kept in."""
    if not written:
        return written
    before = by_address(lifted.parameters) | by_address(lifted.state)
    updated = {
        address: values.next_state(value, before[address], is_statistic=_is_statistic(address))
        for address, value in written.items()
        if address in before
    }
    new = {a: value for a, value in written.items() if a[1] == "params" and a not in before}
    return written | updated | store_new_parameters(new, list(map(lifted.path_of, new)), survey)


def _is_statistic(address: Address) -> bool:
    return not _WORDS_FOR_STATISTICS.isdisjoint(address[1].split("_"))


def _rerun_accessor(
    result: Any, module: linen.Module, method: Callable[..., Any], arguments: Any
) -> Any:
    """The copy's submodules died with the call, so takes the module's own, which are wrapped."""
    if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(result)):
        raise TypeError(
            f"A method of the wrapped {type(module).__name__} returned both arrays and bound "
            "modules or variables, which cannot leave a traced call together. Return the "
            "modules from a method of their own."
        )
    return method(module, arguments)
