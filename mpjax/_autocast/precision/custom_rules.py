"""Functions with a rule of their author's, which is kept and put under the policy too.

Replacing only the body would leave it wide under `grad` or `vmap`, which run the rule instead.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad

from mpjax._autocast.context import Context
from mpjax._autocast.precision.facts import LASTING, RETURNED, Demand, Origin
from mpjax._jaxpr import compat, kinds
from mpjax._jaxpr.control import has_rule
from mpjax._jaxpr.graph import Node, Op, is_ref, shape_of
from mpjax._jaxpr.replay import bind, replay
from mpjax._jaxpr.tracing import trace, varying


def may_multiply(node: Node) -> bool:
    """Whether `node` has a rule that may run a matmul. A backward pass is not yet traced."""
    return has_rule(node) and kinds.holds(node, kinds.MATMULS | {"custom_vjp_call"})


def under_policy(node: Node, context: Context) -> Node:
    (kind,) = (kind for kind in (_Jvp, _Vjp, _Vmap) if kind.name == node.name)
    return node.replace(op=kind(node.replace(bodies=()), context), params={})


@dataclasses.dataclass(frozen=True)
class _Ruled(Op):
    """`original`, with its body and its rule under `context`."""

    original: Node
    context: Context

    def _run(
        self, fn: Callable, args: Any, origins: Sequence[Origin], demands: Sequence[Demand]
    ) -> Any:
        """`fn(*args)` under the policy. Nothing is asked of results beyond `demands`."""
        leaves, structure = jax.tree.flatten(args)
        # A ref is closed over, so that a forward rule saves the very one that it was given.
        traced = [i for i, leaf in enumerate(leaves) if not isinstance(leaf, jax.Ref)]
        on_arrays = varying(lambda *xs: fn(*jax.tree.unflatten(structure, xs)), leaves, traced)
        arrays = [leaves[i] for i in traced]
        with compat.own_tracebacks():
            graph, rebuild = trace(on_arrays, arrays)
        demands = [*demands, *[Demand.NONE] * len(graph.outputs)][: len(graph.outputs)]
        context = self.context.replace(
            origins=tuple(origins[i] for i in traced), demands=tuple(demands), is_planned=False
        )
        return rebuild(replay(context.passes(graph, context), arrays))

    def _bind(self, *args: Any) -> list[Any]:
        return bind(self.original, args)


class _Jvp(_Ruled):
    name = "custom_jvp_call"

    def __call__(self, *operands: Any) -> Sequence[Any]:
        call = jax.custom_jvp(operands[0])
        call.defjvp(self._rule, symbolic_zeros=True)
        return call(*operands[1:])

    def _rule(self, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]

        def original(primals: Sequence[Any], tangents: list[Any]) -> Any:
            moved = [primals[i] for i in moving]
            results, derivatives = jax.jvp(varying(self._bind, primals, moving), moved, tangents)
            return results, [d if _is_inexact(d) else None for d in derivatives]

        origins, demands = self.context.origins, self.context.demands
        results, derivatives = self._run(
            original,
            (primals, [tangents[i] for i in moving]),
            (*origins, *(origins[i] for i in moving)),
            demands,
        )
        return results, [
            np.zeros(jnp.shape(result), jax.dtypes.float0) if derivative is None else derivative
            for result, derivative in zip(results, derivatives, strict=True)
        ]


class _Vjp(_Ruled):
    name = "custom_vjp_call"

    def __call__(self, *operands: Any) -> Sequence[Any]:
        call = jax.custom_vjp(operands[0])
        has_refs = any(map(is_ref, self.original.inputs))
        compat.define_vjp(call, self._forward, self._backward, has_refs=has_refs)
        return call(*operands[1:])

    def _forward(self, *primals: Any) -> tuple[list[Any], Any]:
        moving = [i for i, primal in enumerate(primals) if primal.perturbed]

        def original(*values: Any) -> Any:
            return jax.vjp(varying(self._bind, values, moving), *(values[i] for i in moving))

        values = [primal.value for primal in primals]
        results, pullback = self._run(original, values, self.context.origins, self.context.demands)
        # The keys carry which arguments move, as structure and not as data.
        return results, (pullback, dict.fromkeys(moving))

    def _backward(self, saved: Any, cotangents: Sequence[Any]) -> tuple[Any, ...]:
        pullback, moving = saved

        def original(pullback: Callable, dense: list[Any]) -> Any:
            return pullback(
                [
                    np.zeros(shape_of(var), jax.dtypes.float0) if cotangent is None else cotangent
                    for var, cotangent in zip(self.original.outputs, dense, strict=True)
                ]
            )

        args = pullback, [_dense(cotangent) for cotangent in cotangents]
        origin = Origin.INPUT | Origin.MATMUL
        for of_operand in self.context.origins:
            origin |= of_operand & LASTING
        origins = [origin] * len(jax.tree.leaves(args))
        gradients = self._run(original, args, origins, [RETURNED] * len(moving))
        by_position = dict(zip(sorted(moving), gradients, strict=True))
        return tuple(by_position.get(i) for i in range(len(self.original.inputs)))


class _Vmap(_Ruled):
    name = "custom_vmap_call"

    def __call__(self, *operands: Any) -> Sequence[Any]:
        call = jax.custom_batching.custom_vmap(operands[0])
        call.def_vmap(self._rule)
        return call(*operands[1:])

    def _rule(self, size: int, is_batched: Sequence[bool], *args: Any) -> tuple[Any, Any]:
        axes = tuple(0 if yes else None for yes in is_batched)
        original = jax.vmap(self._bind, axes, axis_size=size)
        results = self._run(original, args, self.context.origins, self.context.demands)
        return results, [True] * len(results)


def _is_inexact(value: Any) -> bool:
    return bool(jnp.issubdtype(value.dtype, jnp.inexact))


def _dense(cotangent: Any) -> Any:
    if not _is_inexact(cotangent):
        return None
    if isinstance(cotangent, SymbolicZero):
        return ad.zeros_like_aval(cotangent.aval)
    return cotangent
