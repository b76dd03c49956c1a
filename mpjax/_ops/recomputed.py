"""A recomputed region: some steps whose derivative is taken at values made from what is saved.

Rounding their intermediates would overflow or stall, and keeping them in f32 would lose the memory
that 16 bits save. So the backward pass computes them again, inside its own kernels. The forward
pass reads nothing that is saved: what is saved changes no result.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from mpjax._jaxpr import compat, flow
from mpjax._jaxpr.graph import Graph, Node, Op, is_inexact
from mpjax._jaxpr.replay import apply, as_function, replay, replaying, with_records
from mpjax._jaxpr.structure import Structure
from mpjax._jaxpr.tracing import varying
from mpjax._ops.copies import INT8, Save
from mpjax._ops.delayed import delayed
from mpjax._ops.identities import with_gradient_of
from mpjax._ops.xla_workarounds import ACCELERATORS, wait


class FromResult(Op):
    """An operation whose derivative follows from its result."""

    @abc.abstractmethod
    def derivative(self, result: jax.Array, tangent: jax.Array) -> jax.Array:
        """Returns the tangent of the result, from a copy of it and the first operand's tangent."""


@dataclasses.dataclass(frozen=True)
class Recomputed(Op):
    """Runs `region`, whose derivative reads stand-ins for some of its values.

    Attributes:
        region: Its outputs are the results, then what is saved, and last what has a stand-in.
        restore: Gives the stand-ins from what is saved.
        is_late: For each saved value, whether a CPU must wait for the cotangent to read it.
        waits: Whether a barrier makes every platform wait for that.
        encodes_first: Whether its 16-bit results wait for its codes. A GPU's compiler may otherwise
            keep their wide source, and make them in the backward pass.
        twin: An op of the same structure, whose traced derivative this one shares.
    """

    region: Graph
    restore: Graph
    is_late: tuple[bool, ...]
    waits: bool = False
    encodes_first: bool = False
    twin: "Recomputed | None" = dataclasses.field(default=None, compare=False)
    name = "recomputed"

    def __call__(self, *operands: Any) -> Sequence[Any]:
        call = jax.custom_jvp(lambda *operands: replay(self._forward, operands))
        call.defjvp(self._jvp, symbolic_zeros=True)
        return call(*operands)

    def __str__(self) -> str:
        return f"recomputed[{' '.join(node.name for node in self.region.nodes)}]"

    @functools.cached_property
    def _forward(self) -> Graph:
        count = len(self.region.outputs) - len(self.restore.inputs) - len(self.restore.outputs)
        return self.region.replace(outputs=self.region.outputs[:count]).pruned()

    def _jvp(self, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        values, count = replay(self.region, primals, _in_rule), len(self._forward.outputs)
        results, saved = values[:count], values[count : count + len(self.restore.inputs)]
        if self.encodes_first:
            codes = [x for x in saved if jax.typeof(x).dtype == INT8]
            results = [
                wait(x, *codes, on=ACCELERATORS) if jax.typeof(x).dtype == jnp.bfloat16 else x
                for x in results
            ]
        given = {i: t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}
        is_late = (*[False] * len(primals), *self.is_late)
        with replaying(self.region.nodes[-1]):
            found = delayed((self.twin or self)._derivative, [*primals, *saved], given, is_late)
        return results, or_zeros(results, found)

    @functools.cached_property
    def _derivative(self) -> Callable[..., list[Any]]:
        # Its twins are other layers, so each call gives it a record.
        region, restore = (with_records(graph, None) for graph in (self._forward, self.restore))
        count = len(region.inputs)
        targets = self.region.outputs[len(self.region.outputs) - len(restore.outputs) :]

        def derivative(arrays: list[Any], tangents: dict[int, Any]) -> list[Any]:
            known = dict(zip(targets, replay(restore, arrays[count:]), strict=True))
            moves = find_differentiated(region, [i in tangents for i in range(count)])

            def at_stand_ins(node: Node, operands: list[Any]) -> Sequence[Any]:
                if isinstance(node.op, FromResult) and node.result in known:
                    # It is linear, so its tangent is the derivative, and its value is never read.
                    results: Any = [node.op.derivative(known[node.result], operands[0])]
                else:
                    results = apply(node, operands)
                return [
                    x if v not in known else with_gradient_of(known[v], x) if moves[v] else known[v]
                    for v, x in zip(node.outputs, results, strict=True)
                ]

            # JAX saves an operand itself only if it has no stand-in and is read all the same.
            args = [known.get(var, x) for var, x in zip(region.inputs, arrays, strict=False)]
            of_moving = varying(as_function(region, at_stand_ins), args, tangents)
            _, results = jax.jvp(of_moving, [args[i] for i in tangents], [*tangents.values()])
            return [t if moves[v] else None for t, v in zip(results, region.outputs, strict=True)]

        return compat.checkpoint(derivative, prevent_cse=self.waits)


def _in_rule(node: Node, operands: list[Any]) -> Sequence[Any]:
    is_codes = isinstance(node.op, Save) and node.op.copy.dtype == INT8
    return Save(node.op.copy, True)(*operands) if is_codes else apply(node, operands)


def sharing_traces(op: Recomputed, twins: dict[Hashable, Recomputed]) -> Recomputed:
    """`op`, with the first in `twins` that has its structure as its twin."""
    structures = (Structure(graph, has_records=False).key for graph in (op.region, op.restore))
    twin = twins.setdefault((*structures, op.waits), op)
    return op if twin is op else dataclasses.replace(op, twin=twin)


def or_zeros(results: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
    """Puts a symbolic zero for None. Real zeros would make what reads a mask differentiate it."""
    return [
        SymbolicZero(jax.typeof(result).to_tangent_aval()) if tangent is None else tangent
        for result, tangent in zip(results, tangents, strict=True)
    ]


def find_differentiated(
    graph: Graph, inputs: Sequence[bool], of_tracers: bool = False
) -> flow.Facts[bool]:
    """Returns whether each value has a derivative by the marked inputs, or by a tracer's."""

    def step(node: Node, moves: flow.Facts[bool]) -> list[bool]:
        is_open = node.name != "stop_gradient" and moves.union(node.inputs)
        return [is_open and is_inexact(var) for var in node.outputs]

    seeds = [is_so and is_inexact(var) for var, is_so in zip(graph.inputs, inputs, strict=True)]
    is_traced = (lambda x: isinstance(x, jax.core.Tracer)) if of_tracers else None
    return flow.forward(graph, seeds, False, step, is_traced)
