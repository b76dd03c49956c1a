"""A recomputed region: cheap wide steps, whose derivative is taken from 16-bit saved values.

Rounding their intermediates would overflow or stall, and keeping them in f32 would lose the memory
that 16 bits save. So the backward pass computes them again, inside its own kernels. The forward
pass reads nothing that is saved: what is saved changes no result.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from mpjax._jaxpr import flow
from mpjax._jaxpr.graph import Graph, Node, Op, Var, is_inexact
from mpjax._jaxpr.replay import apply, as_function, replay, replaying
from mpjax._ops.identities import backward_barrier, materialize, with_gradient_of

LARGE = 1024  # Elements. Less is not worth a barrier, or the time that a region takes to trace.


@dataclasses.dataclass(frozen=True)
class NormalizedCopy:
    """How a norm's wide operand is saved: as the normalized values, but for a factor.

    Rounding those costs no more than rounding the norm's result, which the next matmul does.

    Attributes:
        shape: The operand's shape where the norm sums it.
        axes: The axes that it sums over.
    """

    shape: tuple[Any, ...]
    axes: tuple[int, ...]
    is_centred: bool
    dtype: Any

    def save(self, x: jax.Array) -> tuple[jax.Array, Any, Any]:
        x, mean, scale = x.reshape(self.shape), None, None
        fixed = jax.lax.stop_gradient(x)
        if self.is_centred:
            mean = fixed.mean(self.axes, keepdims=True)
            x = x - mean
        if jnp.finfo(self.dtype).nexp < jnp.finfo(x.dtype).nexp:
            power = jnp.square(fixed).mean(self.axes, keepdims=True)
            scale = jnp.sqrt(jnp.where(power > 0, power, 1))
            x = x * (1 / scale)
        return materialize(x.astype(self.dtype)), mean, scale

    def restore(self, saved: tuple[jax.Array, Any, Any], aval: Any) -> jax.Array:
        values, mean, scale = saved
        x = values.astype(aval.dtype)
        x = x if scale is None else x * scale
        return (x if mean is None else x + mean).reshape(aval.shape)


@dataclasses.dataclass(frozen=True)
class Recomputed(Op):
    """Takes the inputs of `region`, and then those of `restore`, which it only saves.

    Attributes:
        region: What it computes.
        restore: Gives the inputs of `region` from what is saved of them.
        copies: For each input of `restore`, the copy to save in its place, if any.
        twin: An op of the same structure, whose traced derivative this one shares.
    """

    region: Graph
    restore: Graph
    copies: tuple[NormalizedCopy | None, ...]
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
        saved = [
            x if copy is None else copy.save(x)
            for x, copy in zip(primals[count:], self.copies, strict=True)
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
        region, restore, copies, summed = self.region, self.restore, self.copies, self._sums

        def derivative(saved: list[Any], sums: list[Any], tangents: dict[int, Any]) -> list[Any]:
            saved = jax.tree.map(_read_again, saved)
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

            def of_moving(moving: dict[int, Any]) -> list[Any]:
                operands = [moving.get(i, x) for i, x in enumerate(args)]
                return as_function(region, with_known_sums)(*operands)

            _, results = jax.jvp(of_moving, ({i: args[i] for i in tangents},), (tangents,))
            moves = _moving_outputs(region, [i in tangents for i in range(len(args))])
            return [t if is_moving else None for t, is_moving in zip(results, moves, strict=True)]

        return jax.checkpoint(derivative, prevent_cse=False)


def _read_again(x: Any) -> Any:
    elements = jnp.size(x)
    return x if isinstance(elements, int) and elements < LARGE else backward_barrier(x)


def _moving_outputs(region: Graph, inputs: list[bool]) -> tuple[bool, ...]:
    """A tangent of zeros would make what reads a mask or a table differentiate it."""

    def step(node: Node, moves: flow.Facts[bool]) -> bool:
        is_open = node.name != "stop_gradient" and any(map(is_inexact, node.outputs))
        return is_open and moves.union(node.inputs)

    return flow.forward(region, inputs, False, step).of(region.outputs)
