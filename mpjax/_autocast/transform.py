"""The entries through which `autocast` runs a function, and `wrap` a model."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from mpjax._autocast.attempts import Traceable
from mpjax._autocast.context import Context
from mpjax._autocast.passes import run_passes
from mpjax._autocast.precision.facts import RETURNED, Demand, Origin
from mpjax._autocast.precision.matmul_rules import ambient_precision
from mpjax._autocast.precision.requests import BoundaryCast
from mpjax._autocast.rewrites.experts import returns_rounded_experts
from mpjax._autocast.state import state_dtypes, trace_with_state, weakly_typed_outputs
from mpjax._jaxpr.compat import holds_numpy_array
from mpjax._jaxpr.graph import Graph
from mpjax._jaxpr.name_stacks import recording
from mpjax._jaxpr.record import Record
from mpjax._jaxpr.replay import as_function
from mpjax._jaxpr.tracing import is_traced
from mpjax._ops import taylor
from mpjax._policy.leaves import cast, weakly_typed
from mpjax._policy.policy import PrecisionPolicy
from mpjax._policy.roles import Fields

Mark = Callable[[Graph], Graph]


@dataclasses.dataclass(frozen=True)
class PolicyResult:
    """A function's result under a policy.

    Attributes:
        result: With its arrays wide, but for `buffers`.
        buffers: Those of its arrays that only write into a 16-bit argument, and keep its dtype.
        state: Those that derive from a wide argument of their own shape, each with its dtype.
        weak: Those that the caller's code may expect in 16 bits. They are wide but weakly typed,
            so that they promote no 16-bit matmul or buffer that they meet.
        warnings: What the user is to be told of it.
    """

    result: Any
    buffers: Sequence[jax.Array] = ()
    state: Sequence[tuple[jax.Array, Any]] = ()
    weak: Sequence[jax.Array] = ()
    warnings: Sequence[Warning] = ()

    def finish(self, leaf: Any, dtype: Any) -> Any:
        """One floating array of the result in `dtype`, unless it is a buffer or wider state."""

        def is_among(arrays: Sequence[jax.Array]) -> bool:
            return any(leaf is array for array in arrays)

        if is_among(self.buffers):
            return leaf
        if given := [own for array, own in self.state if array is leaf]:
            return cast(leaf, jnp.promote_types(dtype, given[0]))
        is_weak = dtype.itemsize >= 4 and is_among(self.weak)
        return weakly_typed(leaf, dtype) if is_weak else cast(leaf, dtype)


def run_function(
    policy: PrecisionPolicy, fn: Callable, args: Any, kwargs: Any, roles: Fields, mark: Mark
) -> PolicyResult:
    """Runs `fn(*args, **kwargs)` under `policy`, with what `mark` adds to each trace of it."""

    def call(_: BoundaryCast | None, parameters: Any, state: Any, args: Any, kwargs: Any) -> Any:
        return fn(*args, **kwargs)

    return _run(policy, [call], ((), (), args, kwargs), roles, mark)


def run_under(
    policy: PrecisionPolicy, variants: Sequence[Callable], parameters: Any, state: Any, *args: Any
) -> PolicyResult:
    """Runs the first `variant(boundary, parameters, state, *args)` that traces, under `policy`.

    It may be traced several times. Each module is to be called through `boundary`, if it is given.
    """
    return _run(policy, variants, (parameters, state, *args), None, lambda graph: graph)


def _run(
    policy: PrecisionPolicy, fns: Sequence[Callable], args: tuple, roles: Fields | None, mark: Mark
) -> PolicyResult:
    """`roles` is None for a model."""
    policy.check_usable()
    leaves, structure = jax.tree.flatten_with_path(args)
    paths = [path for path, leaf in leaves if is_traced(leaf)]
    arrays = [_as_array(leaf) for _, leaf in leaves if is_traced(leaf)]

    def on_arrays(fn: Callable, arrays: Sequence[Any], boundary: BoundaryCast | None) -> Any:
        remaining = iter(arrays)
        given = [next(remaining) if is_traced(leaf) else leaf for _, leaf in leaves]
        return fn(boundary, *jax.tree.unflatten(structure, given))

    parameters, state = (frozenset(i for i, p in enumerate(paths) if p[0].idx == n) for n in (0, 1))
    fields = frozenset(i for i, p in enumerate(paths) if roles is not None and roles.keeps_wide(p))
    variants = [functools.partial(on_arrays, fn) for fn in fns]
    call = Traceable(variants, arrays, policy, parameters, state, fields)
    call, traced = trace_with_state(call)
    graph, rebuild, attempt, buffers = traced
    carried_dtypes = state_dtypes(call, traced, is_model=roles is None)
    weak = weakly_typed_outputs(call, traced, is_model=roles is None)
    arrays = list(call.arrays)
    call.forget_traces()

    def origin(position: int) -> Origin:
        if position in parameters:
            return Origin.PARAMETER
        if position in state:
            return Origin.STATE
        return Origin.INPUT | Origin.FIELD if position in fields else Origin.INPUT

    def trace_narrow() -> Graph | None:
        narrow = call.trace_narrow(attempt.variant, has_modules=roles is None)
        return narrow and mark(narrow)

    warnings: list[Warning] = []
    is_for_jet = taylor.is_for_jet(graph)
    is_cast = roles is not None and not carried_dtypes
    is_rounded = is_cast and returns_rounded_experts(graph, rebuild, policy)
    context = Context(
        policy,
        origins=tuple(map(origin, range(len(arrays)))),
        demands=(Demand.MATMUL if is_rounded else RETURNED,) * len(graph.outputs),
        passes=run_passes,
        knows_parameters=roles is None,
        is_traced=any(isinstance(x, jax.core.Tracer) for x in (*arrays, *_closed_over(graph))),
        is_planned=not is_for_jet,
        ambient_precision=ambient_precision(),
        trace_narrow=trace_narrow,
        warn=warnings.append,
    )
    graph = run_passes(mark(graph), context)
    with recording(Record(written_under=policy)):
        run = as_function(graph)
        found = taylor.run_opened(run, arrays) if is_for_jet else run(*arrays)
        outputs = list(map(_as_array, found))
        for position, dtype in buffers.items():
            outputs[position] = cast(outputs[position], dtype)

    def at(positions: Iterable[int]) -> list[jax.Array]:
        return [outputs[position] for position in positions]

    carried = [(outputs[position], dtype) for position, dtype in carried_dtypes.items()]
    return PolicyResult(rebuild(outputs), at(buffers), carried, at(weak), warnings)


def _closed_over(graph: Graph) -> list[Any]:
    bodies = [graph, *(body for node, _ in graph.walk() for body in node.bodies)]
    return [value for body in bodies for value in body.consts.values()]


def _as_array(x: Any) -> jax.Array:
    if holds_numpy_array(x):  # Under `jit`, JAX's `custom_jvp` fails on it.
        return jnp.copy(x)
    return x if isinstance(x, jax.Array) else jnp.asarray(x)
