"""Running a loss function through a trace, so that all of it can be read."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from mpjax._jaxpr.tracing import NEEDS_A_VALUE, trace
from mpjax._modules.containers import call_keeping_containers
from mpjax._modules.nnx_call import Flattened
from mpjax._modules.nnx_changes import apply_changes
from mpjax._training.labels import replay_with_fused_labels
from mpjax._training.linearity import warn_of_nonlinear_rules


def run_loss(fn: Callable[..., Any], args: Any, kwargs: Any, has_nnx: bool, is_scaled: bool) -> Any:
    """`fn(*args, **kwargs)`. One that reads the values of its arrays is simply called."""
    if jax.config.jax_disable_jit:
        return fn(*args, **kwargs)
    run_traced = functools.partial(_run_traced, is_scaled)

    def call(method: Callable[[Any, Any], Any], arguments: Any) -> Any:
        if not has_nnx:
            return run_traced(lambda: method(None, arguments))
        flat = Flattened(None, arguments)
        result, changes = flat.unpack(run_traced(lambda: flat.call(method, {})))
        apply_changes(changes, flat.objects)
        return result

    try:
        return call_keeping_containers(call, lambda _, *a, **k: fn(*a, **k), (args, kwargs))
    except NEEDS_A_VALUE:
        pass
    return fn(*args, **kwargs)


def _run_traced(is_scaled: bool, thunk: Callable[[], Any]) -> Any:
    graph, rebuild = trace(thunk, [], keeps_ambient_precision=True)
    outputs = replay_with_fused_labels(graph)
    if is_scaled:
        warn_of_nonlinear_rules(graph, outputs)
    return rebuild([x if isinstance(x, jax.Array) else jax.numpy.asarray(x) for x in outputs])
