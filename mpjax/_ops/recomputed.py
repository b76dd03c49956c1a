"""A recomputed region: cheap wide steps, whose derivative is taken from 16-bit saved values.

Rounding their intermediates would overflow or stall, and keeping them in f32 would lose the memory
that 16 bits save. So the backward pass computes them again, inside its own kernels. The forward
pass reads nothing that is saved: what is saved changes no result.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from mpjax._jaxpr import compat, flow
from mpjax._jaxpr.graph import Graph, Node, Op, Var, is_inexact
from mpjax._jaxpr.replay import apply, as_function, replay, replaying, with_records
from mpjax._jaxpr.structure import Structure
from mpjax._jaxpr.tracing import varying
from mpjax._ops import thresholds
from mpjax._ops.copies import INT8, Copy
from mpjax._ops.identities import with_gradient_of
from mpjax._ops.xla_workarounds import ACCELERATORS, wait


@dataclasses.dataclass(frozen=True)
class Recomputed(Op):
    """Takes the inputs of `region`, and then those of `restore`, which it only saves.

    Attributes:
        region: What it computes.
        restore: Gives the inputs of `region` from what is saved of them.
        copies: For each input of `restore`, the copy to save in its place, if any.
        takes_int8: For each of them, whether `saved=int8` asks for codes and all steps bear them.
        waits: Whether a barrier keeps the recomputation back until its cotangent is there.
        is_apart: Whether a barrier keeps the compiler from merging it with the first computation.
        encodes_first: Whether its 16-bit results wait for its codes. A GPU's compiler may otherwise
            keep their wide source, and make them in the backward pass.
        twin: An op of the same structure, whose traced derivative this one shares.
    """

    region: Graph
    restore: Graph
    copies: tuple[Copy | None, ...]
    takes_int8: tuple[bool, ...] = ()
    waits: bool = False
    is_apart: bool = True
    encodes_first: bool = False
    twin: "Recomputed | None" = dataclasses.field(default=None, compare=False)
    name = "recomputed"

    def __call__(self, *operands: Any) -> Sequence[Any]:
        count = len(self.region.inputs)
        call = jax.custom_jvp(lambda *operands: replay(self.region, operands[:count]))
        call.defjvp(self._jvp, symbolic_zeros=True)
        return call(*operands)

    def __str__(self) -> str:
        return f"recomputed[{' '.join(node.name for node in self.region.nodes)}]"

    def _jvp(self, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        count, outputs = len(self.region.inputs), self.region.outputs
        with_sums = self.region.replace(outputs=(*outputs, *self._sums))
        values = replay(with_sums, primals[:count])
        results, sums = values[: len(outputs)], values[len(outputs) :]
        saved: list[Any] = [
            x if copy is None else copy.save(x)
            for x, copy in zip(primals[count:], self.copies, strict=True)
        ]
        if self.encodes_first:
            codes = [x for x in saved if jax.typeof(x).dtype == INT8]
            results = [
                wait(x, *codes, on=ACCELERATORS) if jax.typeof(x).dtype.itemsize == 2 else x
                for x in results
            ]
        given = {i: t for i, t in enumerate(tangents[:count]) if not isinstance(t, SymbolicZero)}
        with replaying(self.region.nodes[-1]):
            derivatives = (self.twin or self)._derivative(saved, sums, given)
        return results, [
            SymbolicZero(jax.typeof(result).to_tangent_aval()) if tangent is None else tangent
            for result, tangent in zip(results, derivatives, strict=True)
        ]

    @functools.cached_property
    def _sums(self) -> list[Var]:
        """They are small, and computing them again would take a pass over memory.

        An extremum is not saved. Its gradient goes where the operand equals it, so both must come
        from one pass.
        """
        return [node.result for node in self.region.nodes if node.name == "reduce_sum"]

    @functools.cached_property
    def _derivative(self) -> Callable[..., list[Any]]:
        # Its twins are other layers, so each call gives it a record.
        region, restore = (with_records(graph, None) for graph in (self.region, self.restore))
        copies, summed = self.copies, self._sums

        def derivative(saved: list[Any], sums: list[Any], tangents: dict[int, Any]) -> list[Any]:
            saved = jax.tree.map(_read_again, saved) if self.is_apart else saved
            kept = [
                x if copy is None else copy.restore(x, var.aval)
                for x, copy, var in zip(saved, copies, restore.inputs, strict=True)
            ]
            args, known = replay(restore, kept), dict(zip(summed, sums, strict=True))

            def with_known_sums(node: Node, operands: list[Any]) -> Sequence[Any]:
                results = apply(node, operands)
                if node.result in known:
                    return [with_gradient_of(known[node.result], results[0])]
                return results

            of_moving = varying(as_function(region, with_known_sums), args, tangents)
            _, results = jax.jvp(of_moving, [args[i] for i in tangents], [*tangents.values()])
            moves = _moving_outputs(region, [i in tangents for i in range(len(args))])
            return [t if is_moving else None for t, is_moving in zip(results, moves, strict=True)]

        return compat.checkpoint(derivative, prevent_cse=self.waits)


def sharing_traces(op: Recomputed, twins: dict[Hashable, Recomputed]) -> Recomputed:
    """`op`, with the first in `twins` that has its structure as its twin."""
    structures = (Structure(with_records(graph, None)).key for graph in (op.region, op.restore))
    twin = twins.setdefault((*structures, op.copies, op.waits, op.is_apart), op)
    return op if twin is op else dataclasses.replace(op, twin=twin)


def _read_again(x: Any) -> Any:
    elements = jnp.size(x)
    is_small = isinstance(elements, int) and elements < thresholds.RECOMPUTED_ELEMENTS
    return x if is_small else wait(x)


def _moving_outputs(region: Graph, inputs: list[bool]) -> tuple[bool, ...]:
    """A tangent of zeros would make what reads a mask or a table differentiate it."""

    def step(node: Node, moves: flow.Facts[bool]) -> bool:
        is_open = node.name != "stop_gradient" and any(map(is_inexact, node.outputs))
        return is_open and moves.union(node.inputs)

    return flow.forward(region, inputs, False, step).of(region.outputs)
