"""Tracing a loss with its gradient, so that all of the step can be read and rewritten."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from mpjax._autocast.heads import has_chunks
from mpjax._autocast.misses import missed_rewrites
from mpjax._jaxpr.compat import split_consts
from mpjax._jaxpr.graph import Graph, Node, Var
from mpjax._jaxpr.record import Rewrite
from mpjax._jaxpr.replay import apply, bind, replay
from mpjax._jaxpr.tracing import NEEDS_A_VALUE, trace
from mpjax._modules.containers import call_keeping_containers
from mpjax._modules.nnx.call import Flattened
from mpjax._modules.nnx.changes import apply_changes
from mpjax._training.passes import rewrite_step
from mpjax._training.rescaling import with_true_cotangents


def run_step(
    step: Callable[..., Any],
    scale: jax.Array | None,
    args: Any,
    kwargs: Any,
    *,
    has_nnx: bool,
    is_compiled: bool,
) -> Any:
    """The scaled gradients and the result that `step(scale, *args, **kwargs)` gives.

    A step that reads the values of its arrays is simply called.
    """
    if jax.config.jax_disable_jit or not (is_compiled or scale is not None):
        return step(scale, *args, **kwargs)
    gradients: list[Any] = []  # They go past the containers, to be the trace's first outputs.

    def without_gradients(*args: Any, **kwargs: Any) -> Any:
        grads, result = step(*args, **kwargs)
        gradients[:] = [grads]
        return result

    def run_traced(fn: Callable[[Any], Any]) -> Any:
        def with_gradients(scale: Any) -> tuple[Any, Any]:
            result = fn(scale)
            return gradients[0], result

        graph, rebuild = trace(with_gradients, [scale], keeps_ambient_precision=True)
        graph, inputs = graph.pruned(), [] if scale is None else [scale]
        if scale is not None:
            graph = with_true_cotangents(graph, len(jax.tree.leaves(gradients)))
        outputs = _run_rewritten(graph, inputs) if is_compiled else replay(graph, inputs, _apply)
        gradients[0], result = rebuild(
            [x if isinstance(x, jax.Array) else jnp.asarray(x) for x in outputs]
        )
        return result

    def call(method: Callable[[Any, Any], Any], arguments: Any) -> Any:
        if not has_nnx:
            return run_traced(lambda scale: method(scale, arguments))
        flat = Flattened(None, arguments)
        packed = run_traced(lambda scale: flat.call(lambda _, tree: method(scale, tree), {}))
        result, changes = flat.unpack(packed)
        apply_changes(changes, flat.objects)
        return result

    try:
        result = call_keeping_containers(call, without_gradients, (args, kwargs))
        return gradients[0], result
    except NEEDS_A_VALUE:
        pass
    return step(scale, *args, **kwargs)


def _run_rewritten(graph: Graph, inputs: list[Any]) -> list[Any]:
    rewritten = rewrite_step(graph)
    for warning in missed_rewrites(rewritten, Rewrite.HEAD):
        warnings.warn(warning, stacklevel=2)
    if not has_chunks(rewritten) or any(node.has_effects for node in graph.nodes):
        return replay(rewritten, inputs, _apply)
    # The rewrite has opened custom derivatives, so the step's own derivative is the original's.
    traced = {var: x for var, x in graph.consts.items() if isinstance(x, jax.core.Tracer)}
    run = jax.custom_jvp(functools.partial(_run, rewritten, list(traced)))
    original = functools.partial(_run, graph, list(traced))
    run.defjvp(lambda primals, tangents: jax.jvp(original, primals, tangents))
    return run(list(traced.values()), inputs)


def _run(graph: Graph, names: list[Var], values: list[Any], inputs: list[Any]) -> list[Any]:
    consts = {**graph.consts, **dict(zip(names, values, strict=True))}
    return replay(graph.replace(consts=consts), inputs, _apply)


def _apply(node: Node, operands: list[Any]) -> Sequence[Any]:
    """A loop or a call keeps the jaxprs that it was traced with, where those still fit."""
    is_as_traced = node.bodies and not any(map(_is_retyped, node.bodies))
    return bind(node, operands) if is_as_traced else apply(node, operands)


def _is_retyped(body: Graph) -> bool:
    if body.origin is None:  # A pass has rewritten it.
        return True
    jaxpr, _ = split_consts(body.origin())
    edges = zip((*body.inputs, *body.outputs), (*jaxpr.invars, *jaxpr.outvars), strict=True)
    inner = (each for node in body.nodes for each in node.bodies)
    return any(new.aval != old.aval for new, old in edges) or any(map(_is_retyped, inner))
