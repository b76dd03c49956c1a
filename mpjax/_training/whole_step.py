"""Tracing a loss with its gradient, so that all of the step can be read and rewritten."""

import functools
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from mpjax._autocast.memory.casts import narrow_inside, widen_inside, widen_outside
from mpjax._autocast.misses import missed_rewrites
from mpjax._autocast.precision.splitting import mark_exact_weights
from mpjax._autocast.rewrites.heads import checkpoint_tails, chunk_heads, has_chunks, saves_logits
from mpjax._jaxpr.compat import current_trace, is_traced_by, split_consts
from mpjax._jaxpr.graph import Graph, Node, Var, variables
from mpjax._jaxpr.hoisting import hoisting
from mpjax._jaxpr.inlining import free_variables
from mpjax._jaxpr.record import Rewrite
from mpjax._jaxpr.replay import apply, as_function, bind, replay
from mpjax._jaxpr.shortcut import jvp_of_perturbed
from mpjax._jaxpr.tracing import NEEDS_A_VALUE, trace
from mpjax._modules.containers import Arguments, call_keeping_containers
from mpjax._modules.nnx.call import Flattened
from mpjax._training.codes import apart_from_refs, has_codes, missed_codes, share_codes
from mpjax._training.loss_heads import may_have_own_head, with_own_heads
from mpjax._training.rescaling import with_true_cotangents
from mpjax._training.scales import open_f16_layers
from mpjax._training.scheduling import widen_apart
from mpjax._training.stacks import stack_codes

# Each takes the graph of a differentiated step, and returns one like it.
STEP_PASSES = (
    # The weights that were widened to be differentiated pass through scans in 16 bits.
    functools.partial(widen_inside, has_gradients_to_come=False),
    widen_outside,
    narrow_inside,
    mark_exact_weights,
    chunk_heads,
    widen_apart,
    share_codes,
    stack_codes,
)


def rewrite_step(graph: Graph) -> Graph:
    """Returns a differentiated step as it is compiled."""
    for rewrite in STEP_PASSES:
        graph = rewrite(graph)
    return graph


def run_step(
    step: Callable[..., Any],
    loss_fn: Callable[..., Any],
    scale: jax.Array | None,
    arguments: Arguments,
    *,
    has_nnx: bool,
    is_compiled: bool,
) -> Any:
    """The scaled gradients and the result that `step(loss_fn, scale, *args, **kwargs)` gives.

    A step that reads the values of its arrays is simply called.
    """
    args, kwargs = arguments
    if jax.config.jax_disable_jit or not (is_compiled or scale is not None):
        return step(loss_fn, scale, *args, **kwargs)
    hoisted = hoisting(loss_fn, keeps_copies=is_compiled)
    gradients: list[Any] = []  # They go past the containers, to be the trace's first outputs.

    def without_gradients(given: tuple[Any, Any], /, *args: Any, **kwargs: Any) -> Any:
        grads, result = step(*given, *args, **kwargs)
        gradients.append(grads)
        return result

    def run_traced(call: Callable[[Any], Any]) -> Any:
        counts = []

        def trace_with(loss_fn: Callable[..., Any]) -> tuple[Graph, Any]:
            def with_gradients(scale: Any) -> tuple[Any, Any]:
                result = call((loss_fn, scale))
                counts.append(len(jax.tree.leaves(gradients[-1])))
                return gradients.pop(), result

            return trace(with_gradients, [scale], keeps_ambient_precision=True)

        graph, rebuild = trace_with(hoisted)
        if is_compiled and has_heads_to_prepare(graph):
            graph, rebuild = trace_with(with_prepared_heads(hoisted, has_nnx=has_nnx))
        graph, inputs = graph.pruned(), [] if scale is None else [scale]
        if scale is not None:
            graph = with_true_cotangents(graph, counts[-1])
        outputs = _run_rewritten(graph, inputs) if is_compiled else replay(graph, inputs, _apply)
        grads, result = rebuild(_as_arrays(outputs))
        gradients.append(grads)
        return result

    try:
        result = _on_copies(run_traced, without_gradients, arguments, has_nnx)
        return gradients.pop(), result
    except NEEDS_A_VALUE:
        pass
    return step(loss_fn, scale, *args, **kwargs)


def has_heads_to_prepare(step: Graph) -> bool:
    """Whether the loss is to be traced again, through `with_prepared_heads`."""
    return saves_logits(step) or may_have_own_head(step)


def with_prepared_heads(loss_fn: Callable[..., Any], *, has_nnx: bool) -> Callable[..., Any]:
    """`loss_fn`, with the changes to its heads that must come before it is differentiated.

    One that it multiplies by itself goes under its model's policy. One in a loop or a `shard_map`
    is checkpointed with its loss, and one whose logits leave a checkpoint is moved out of it.
    """

    def run_traced(call: Callable[[Any], Any]) -> Any:
        is_parameter = functools.partial(is_traced_by, current_trace())
        graph, rebuild = trace(call, [None], keeps_ambient_precision=True)
        graph = checkpoint_tails(with_own_heads(graph, is_parameter))
        return rebuild(_as_arrays(replay(graph, [], _apply)))

    @functools.wraps(loss_fn)
    def prepared(*args: Any, **kwargs: Any) -> Any:
        def method(_: None, /, *args: Any, **kwargs: Any) -> Any:
            return loss_fn(*args, **kwargs)

        return _on_copies(run_traced, method, (args, kwargs), has_nnx)

    return prepared


def _on_copies(
    run: Callable[[Any], Any], method: Callable[..., Any], arguments: Arguments, has_nnx: bool
) -> Any:
    """`run` traces `lambda first: method(first, *args, **kwargs)`. What that changes is kept."""

    def call(boxed: Callable[[Any, Any], Any], tree: Any) -> Any:
        if not has_nnx:
            return run(lambda first: boxed(first, tree))
        flat = Flattened(None, tree, keeps_dtypes=False)
        packed = run(lambda first: flat.call(lambda _, copy: boxed(first, copy), {}))
        return flat.write_back(packed)

    return call_keeping_containers(call, method, arguments)


def _as_arrays(outputs: list[Any]) -> list[jax.Array]:
    return [x if isinstance(x, jax.Array) else jnp.asarray(x) for x in outputs]


def _run_rewritten(graph: Graph, inputs: list[Any]) -> list[Any]:
    if parts := apart_from_refs(graph):
        return _run_in_parts(graph, inputs, parts)
    rewritten = rewrite_step(graph)
    for warning in (*missed_rewrites(rewritten, Rewrite.HEAD), *missed_codes(rewritten)):
        warnings.warn(warning, stacklevel=2)
    if graph.uses_refs():  # JAX cannot compile a `custom_jvp` that does.
        return replay(rewritten, inputs, _apply)
    opened = open_f16_layers(rewritten)
    if opened is rewritten and not (has_chunks(rewritten) or has_codes(rewritten)):
        return replay(rewritten, inputs, _apply)
    # The rewrite has dropped derivatives, so the step's own derivative is the original's. JAX runs
    # either the function or its rule, so each effect happens once.
    traced = {var: x for var, x in graph.consts.items() if isinstance(x, jax.core.Tracer)}
    run, original = (as_function(_taking(each, traced), _apply) for each in (opened, graph))
    call = jax.custom_jvp(run)
    call.defjvp(functools.partial(jvp_of_perturbed, original), symbolic_zeros=True)
    return call(*traced.values(), *inputs)


def _run_in_parts(graph: Graph, inputs: list[Any], parts: Sequence[list[Node]]) -> list[Any]:
    """Runs each part as a step of its own, so that one with no refs gets every rewrite."""
    values = {**graph.consts, **dict(zip(graph.inputs, inputs, strict=True))}
    read = {var for nodes in parts for var in free_variables(nodes)} | {*variables(graph.outputs)}
    for nodes in parts:
        outputs = tuple(var for node in nodes for var in node.outputs if var in read)
        part = Graph((), tuple(nodes), outputs, {var: values[var] for var in free_variables(nodes)})
        values.update(zip(outputs, _run_rewritten(part, []), strict=True))
    return replay(Graph((), (), graph.outputs, values), [])


def _taking(graph: Graph, names: Collection[Var]) -> Graph:
    """`graph` with these constants as its first inputs, so that it holds none of their tracers."""
    consts = {var: x for var, x in graph.consts.items() if var not in names}
    return graph.replace(inputs=(*names, *graph.inputs), consts=consts)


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
