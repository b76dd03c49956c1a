"""What a pattern is, and the kind of pattern whose derivative follows from its result."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp

from mpjax._autocast.precision.facts import DIRECT, Demand, Origin
from mpjax._jaxpr import compat
from mpjax._jaxpr.graph import Graph, Node, Op, Var, like
from mpjax._jaxpr.inlining import extract, free_variables
from mpjax._jaxpr.record import BLANK
from mpjax._jaxpr.replay import replay
from mpjax._ops.copies import F16, Restore
from mpjax._ops.xla_workarounds import wait


@dataclasses.dataclass(frozen=True)
class Pattern(Op):
    """Some steps as one operation on its first operand. Its value is that of the author's steps.

    Attributes:
        steps: Those steps.
        dtype: The 16-bit dtype of what it saves for the backward pass, once that is assigned.
    """

    steps: Graph
    dtype: Any = dataclasses.field(default=None, kw_only=True)

    @classmethod
    @abc.abstractmethod
    def match(cls, graph: Graph, last: Node) -> Node | None:
        """The node to put in place of `last`, if the pattern ends there."""

    @abc.abstractmethod
    def can_save_narrow(self, graph: Graph, node: Node, demand: Demand) -> bool:
        """Whether 16 bits serve its derivative, given the demand on its result."""

    @classmethod
    def collapse(cls, operand: Var, nodes: Sequence[Node], *fields: Any) -> Node:
        inputs = list(dict.fromkeys([operand, *free_variables(nodes)]))
        last = nodes[-1]
        own = [node.replace(record=BLANK) for node in nodes]
        return last.beside(cls(extract(own, inputs, last.outputs), *fields), inputs, last.outputs)

    def origin(self, of_operands: Origin) -> Origin:
        return of_operands

    def demand(self, on_result: Demand) -> Demand:
        return on_result & ~DIRECT | Demand.COMPUTED

    def saving(self, node: Node, dtype: Any) -> Node:
        """`node`, set to save what it needs in `dtype`."""
        return node.replace(op=dataclasses.replace(self, dtype=dtype))

    def __call__(self, *operands: Any) -> Sequence[Any]:
        return replay(self.steps, operands)


@dataclasses.dataclass(frozen=True)
class FromResult(Pattern):
    """Saves only its rounded result. It returns that as well, since the next matmul saves it.

    Attributes:
        restore: Under f16, it reads a copy of the result instead, from the last operands.
    """

    restore: Restore | None = dataclasses.field(default=None, kw_only=True)
    saves_its_result = True

    @abc.abstractmethod
    def derivative(self, result: jax.Array, tangent: jax.Array) -> jax.Array:
        """The wide tangent of the result, from the rounded result and the operand's tangent."""

    def saving(self, node: Node, dtype: Any) -> Node:
        rounded = () if dtype == F16 else (like(node.result, dtype),)
        return super().saving(node, dtype).replace(outputs=(node.result, *rounded))

    def __call__(self, *operands: Any) -> Sequence[Any]:
        if self.restore is not None:
            return [self._beside_its_copy(*operands)]
        if self.dtype is None or self.dtype == F16:
            return super().__call__(*operands)

        @jax.custom_jvp
        def call(*operands: Any) -> tuple[jax.Array, jax.Array]:
            (result,) = replay(self.steps, operands)
            return result, jnp.asarray(result).astype(self.dtype)

        @call.defjvp
        def jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
            results = call(*primals)
            tangent = _derivative(self._without_steps)(results[1:], tangents[0])
            return results, (tangent, tangent.astype(self.dtype))

        return call(*operands)

    def _beside_its_copy(self, *operands: Any) -> jax.Array:
        count = len(self.steps.inputs)
        call = jax.custom_jvp(lambda *operands: replay(self.steps, operands[:count])[0])

        @call.defjvp
        def jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
            return call(*primals), _derivative(self._without_steps)(primals[count:], tangents[0])

        return call(*operands)

    @property
    def _without_steps(self) -> Self:
        """Equal for all layers, so that they share one trace."""
        return dataclasses.replace(self, steps=_NO_STEPS)


_NO_STEPS = Graph((), (), ())


@functools.lru_cache(maxsize=64)
def _derivative(pattern: FromResult) -> Callable[[Sequence[Any], jax.Array], jax.Array]:
    def derivative(saved: Sequence[Any], tangent: jax.Array) -> jax.Array:
        saved = [wait(saved[0]), *saved[1:]]
        (result,) = pattern.restore(*saved) if pattern.restore else saved
        return pattern.derivative(result, tangent)

    return compat.checkpoint(derivative, prevent_cse=False)
