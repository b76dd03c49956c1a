"""`jax.experimental.jet`: rules for our primitives, and programs that it can run.

It fails on any `custom_jvp` and on a checkpoint. Ours only shape a backward pass, and are opened.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import jet
from jax.extend import core

from mpjax._jaxpr import compat
from mpjax._jaxpr.control import has_rule
from mpjax._jaxpr.graph import Graph, Node
from mpjax._jaxpr.inlining import inline
from mpjax._jaxpr.replay import replay
from mpjax._jaxpr.tracing import trace, varying

Series = Sequence[Sequence[jax.Array]]  # For each operand, its Taylor coefficients from the first.


def is_for_jet(graph: Graph) -> bool:
    """Whether `jet` is about to run `graph`, with no derivative first that needs a rule of it.

    A `jit` between them hides `jet`, as it must: its trace is kept for other uses.
    """
    is_differentiated = False
    for running in compat.open_traces():
        if isinstance(running, jet.JetTrace):
            return not (is_differentiated and any(has_rule(node) for node, _ in graph.walk()))
        is_differentiated |= not compat.is_vmap(running)
    return False


def run_opened(fn: Callable[..., Any], args: Sequence[Any]) -> Any:
    """`fn(*args)`, without its derivative rules and checkpoints."""

    def opened(node: Node) -> Graph | None:
        return node.bodies[0] if has_rule(node) or node.name == "remat2" else None

    graph, rebuild = trace(fn, args, keeps_ambient_precision=True)
    return rebuild(replay(inline(graph, opened), args))


def _define(primitive: core.Primitive, rule: Any) -> None:
    jet.jet_rules[primitive] = rule


def define_copy(primitive: core.Primitive, operand: int = 0) -> None:
    """Its result has the derivatives of one operand."""

    def rule(primals: Sequence[Any], series: Series, **params: Any) -> tuple[Any, Any]:
        result = primitive.bind(*primals, **params)
        return result, [term.astype(result.dtype) for term in series[operand]]

    _define(primitive, rule)


def define_constant(primitive: core.Primitive) -> None:
    """Its results have no derivatives."""

    def rule(primals: Sequence[Any], _: Series, **params: Any) -> tuple[Any, Any]:
        results = primitive.bind(*primals, **params)
        is_several = primitive.multiple_results
        return results, [jet.zero_series] * len(results) if is_several else jet.zero_series

    _define(primitive, rule)


def define_bilinear(primitive: core.Primitive, product: Callable[..., jax.Array]) -> None:
    """It is linear in each of its first two operands. `product` is it, with a wide result."""

    def rule(primals: Sequence[Any], series: Series, **params: Any) -> tuple[Any, Any]:
        result = primitive.bind(*primals, **params)
        lhs, rhs = ([primals[i], *series[i]] for i in (0, 1))

        def coefficient(order: int) -> jax.Array:
            pairs = zip(lhs[: order + 1], rhs[order::-1], strict=True)
            terms = (product(*pair, *primals[2:], **params) for pair in pairs)
            return functools.reduce(jnp.add, terms).astype(result.dtype)

        return result, [coefficient(order) for order in range(1, len(lhs))]

    _define(primitive, rule)


def define_as(primitive: core.Primitive, compute: Callable[..., Any]) -> None:
    """It equals `compute(*operands, **params)`, which is made of what has rules."""

    def rule(primals: Sequence[Any], series: Series, **params: Any) -> tuple[Any, Any]:
        moving = [i for i, x in enumerate(primals) if jnp.issubdtype(x.dtype, jnp.inexact)]
        of_moving = varying(functools.partial(compute, **params), primals, moving)
        given = [primals[i] for i in moving], [list(series[i]) for i in moving]
        return jet.jet(lambda *moved: run_opened(of_moving, moved), *given, factorial_scaled=False)

    _define(primitive, rule)
