"""`inspect`."""

from collections.abc import Callable
from typing import Any

import jax

from mpjax._jaxpr.graph import Graph
from mpjax._jaxpr.replay import as_function, bind
from mpjax._jaxpr.warning_filters import filter_warnings
from mpjax._optimizer.scale import LossScale, resolve_scaling
from mpjax._policy.policy import PrecisionPolicy, variant_of
from mpjax._tools.inspection.advice import advise, advise_statically, first_histogram
from mpjax._tools.inspection.memory import count_memory
from mpjax._tools.inspection.reference import Reference
from mpjax._tools.inspection.report import Report
from mpjax._tools.inspection.rows import measured_rows, static_rows
from mpjax._tools.inspection.subject import (
    Subject,
    check_order,
    is_function,
    line_template,
    read_plan,
    under,
)
from mpjax._training import rewrite_step


def inspect(
    loss_fn: Callable[..., Any],
    model: Any,
    *args: Any,
    loss_scale: LossScale | float | bool | None = None,
) -> Report:
    """Shows what a wrapped model's policy does to each of its modules, and what to change.

    It runs the forward and backward pass under the policy, and once more with nothing rounded,
    which shows the values that the policy loses. The model and the arguments stay as they were.

    Only matmuls, casts to f16 and f16 storage have ranges, and none is taken in a linear solver, a
    kernel or a `while_loop` under `vmap`. Under f16's scales, a value underflows if it is 2**40
    times smaller than another of its token. Work counts a loop of unknown length and each branch
    once. Memory is counted from the trace, without a compiler's temporaries, padding or sharding.

    Example:
        >>> import flax.linen as nn, jax, jax.numpy as jnp, mpjax
        >>> layers = [nn.Dense(32), nn.Dense(8, dtype=jnp.float16)]  # The second casts to f16.
        >>> model = mpjax.wrap(nn.Sequential(layers), "f16/f32")
        >>> x = jnp.full((4, 32), 1e6)
        >>> variables = model.init(jax.random.key(0), x)
        >>> def loss_fn(model, variables, x):
        ...     return model.apply(variables, x).mean()
        >>> mpjax.inspect(loss_fn, model, variables, x).first_overflow
        'layers_1'

    Args:
        loss_fn: `loss_fn(model, *args)` returns a scalar.
        model: A result of `wrap`, or of `autocast`. A plain function's paths are its named
            scopes, and for a matmul outside them its source line.
        *args: What is differentiated comes first, unless the model holds it: linen's variables,
            or the parameters of Haiku or of a plain function. If any array is a
            `jax.ShapeDtypeStruct`, nothing is run, and the report has only memory and work.
        loss_scale: As for `optimizer`. A dynamic scale is taken from its initial value down to
            where it would stop backing off on this batch.

    Returns:
        A report that prints as a table.
    """
    check_order("inspect", loss_fn, model)
    plan = read_plan(model)
    if plan is None:
        raise TypeError(
            "inspect needs the model that wrap returned, to know its policy. Write "
            "mpjax.inspect(loss_fn, mpjax.wrap(model, 'f16/f32'), ...), or for a plain "
            "function mpjax.autocast(fn, 'f16/f32'), with no jit around it."
        )
    scaling = resolve_scaling(loss_scale, plan.policy)
    subject = Subject(loss_fn, model, args)

    def trace_under(policy: PrecisionPolicy) -> Graph:
        def prepare(own: Any) -> Any:
            with filter_warnings("ignore"):  # The caller's `wrap` has given them.
                return under(own, policy, plan.rules_by_key)

        return subject.trace(policy, prepare)

    fused = trace_under(plan.policy) if is_function(model) else subject.trace(plan.policy)
    index = unsaved = subject.index(fused)
    if is_function(model):
        subject.assign_owners_by_use(index.graph)
    step = rewrite_step(fused)
    rows = static_rows(subject, index, step)
    # The first trace has given them, and the user has not asked for the options that are tried.
    with filter_warnings("ignore"):
        memory = count_memory(subject, plan.policy, fused, step, trace_under)
        if subject.is_abstract:
            return Report(plan.policy, rows, advise_statically(rows, index), memory=memory)
        if plan.policy.options.get("saved") == "int8":  # The reference cannot undo 8-bit codes.
            unsaved = subject.index(trace_under(variant_of(plan.policy, saved=None)))

    reference = Reference.run(subject, unsaved, scaling)
    program = jax.jit(as_function(index.graph, bind))
    outcome = reference.measure(lambda scale: program(*subject.parameters, *subject.inputs, scale))
    rows = measured_rows(rows, subject, reference.histograms, outcome)
    first = first_histogram(reference.histograms, lambda each: each.overflow_time(outcome.shift))
    return Report(
        plan.policy,
        rows,
        advise(plan, rows, index, reference, outcome, line_template(model)),
        loss=outcome.loss,
        reference_loss=reference.loss,
        gradient_error=outcome.error(),
        first_overflow=None if first is None else first.probe.path,
        loss_scale=reference.scale(outcome.shift),
        memory=memory,
    )
