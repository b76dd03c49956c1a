"""One call of a wrapped linen module."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen
from flax.core import Scope

from mpjax._autocast import BoundaryCast, PolicyResult, run_under
from mpjax._autocast.rewrites.dequantization import placeholder
from mpjax._modules import kv_caches, storage, values
from mpjax._modules.linen.lift import Address, Lifted, by_address, is_bound, lifted_call
from mpjax._modules.linen.paths import PathRecorder
from mpjax._modules.placement import Placement, call_marked
from mpjax._policy.frozen_trees import dequantize_all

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

    def run(lifted: Lifted) -> tuple[PolicyResult, dict[Address, Any]]:
        is_initializing = module.is_initializing() or (
            module.is_mutable_collection("params") and not jax.tree.leaves(lifted.parameters)
        )
        new_recorder = functools.partial(
            PathRecorder, module, placement, is_initializing=is_initializing
        )
        recorder, state = new_recorder(), by_address(lifted.state)

        def on_inputs(boundary: BoundaryCast | None, parameters: Any, *rest: Any) -> Any:
            return on_wide(boundary, dequantize_all(parameters, placeholder), *rest)

        def on_wide(boundary: BoundaryCast | None, *inputs: Any) -> Any:
            own = recorder if boundary is None else new_recorder(boundary=boundary)

            def copy_module(bound: linen.Module, fields: Any, scope: Scope) -> linen.Module:
                copy = plain_class(bound)(**fields, parent=scope)
                own.claim(copy)
                return copy

            def body(call: Any) -> Any:
                with linen.intercept_methods(own.intercept):
                    return call_marked(module.path, own.ruled(module.path), None, method, call, {})

            result, written = lifted.run(body, inputs, copy_module)
            return result, {a: values.rounded_like(v, state.get(a)) for a, v in written.items()}

        def next_call(variables: dict[Address, Any]) -> Any:
            after = lifted.after(written | variables)
            return run_under(policy, [on_inputs], *after, *inputs[2:]).result[0]

        def rerun(parameters: dict[Address, Any], *rest: Any) -> Any:
            with lifted.keeping_rng_counts():
                given = (dequantize_all(lifted.after(created | parameters)[0]), *rest)
                return on_wide(None, *values.widen(given, policy))[0]

        inputs = (lifted.parameters, lifted.state, lifted.rngs, (module, arguments))
        if is_initializing and not is_rerun:
            parameters = values.widen(dequantize_all(lifted.parameters), policy)
            start = functools.partial(on_wide, None, parameters, lifted.state)
            returned = PolicyResult(values.initialize(start, inputs[2:], policy))
            if not placement.path and "params" not in module.variables:
                paths = [lifted.path_of(a) for a in returned.result[1] if a[1] == "params"]
                recorder.check_all_rules_match(paths, is_whole_model=is_whole_model)
        else:
            returned = placement.plan.run([on_inputs], *inputs)
        before, written = by_address(lifted.parameters) | state, returned.result[1]
        created = {a: value for a, value in written.items() if a[1] == "params" and a not in before}
        written = written | {
            a: values.next_state(value, before[a], is_statistic=_is_statistic(a))
            for a, value in written.items()
            if a in before
        }
        trace = storage.tracing(rerun, lifted.state, *inputs[2:])
        written |= recorder.store(created, lifted.path_of, trace)
        new = {a: value for a, value in written.items() if a not in state}
        return returned, written | _narrow_caches(new, lifted, recorder, next_call)

    returned = lifted_call((module, arguments), run)
    result, _ = returned.result
    if any(map(is_bound, jax.tree.leaves(result))):
        return _rerun_accessor(result, module, method, arguments)
    return jax.tree.map(lambda leaf: values.finish_result(leaf, policy, returned), result)


def _narrow_caches(
    new: dict[Address, Any], lifted: Lifted, recorder: PathRecorder, next_call: Callable
) -> dict[Address, Any]:
    """Rounds each new cache that the next call would only round. Failing that, a named pair."""
    wide = {
        address: value
        for address, value in new.items()
        if "cache" in address[1].lower() and kv_caches.is_wide(value)
        if (policy := recorder.module_policy(lifted.path_of(address)))
        and kv_caches.may_narrow(policy)
    }
    if not wide:
        return {}
    with lifted.keeping_rng_counts():
        roundings = kv_caches.find_roundings(next_call, wide)
    proven = {a: value for a, value in wide.items() if roundings[a] == {jnp.dtype(jnp.bfloat16)}}
    unseen = kv_caches.as_provisional(wide, lambda address: not roundings[address])
    return jax.tree.map(lambda x: x.astype(jnp.bfloat16), proven) | unseen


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
