"""Where copies are narrower than its operand, max pooling saves each window's choice, in a byte.

A copy would not do: its values tie, and the gradient would go to another value.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mpjax._autocast.context import Context, saved_dtype
from mpjax._jaxpr.graph import Graph, Node, Op, is_narrow, size
from mpjax._ops import thresholds
from mpjax._ops.identities import with_gradient_of
from mpjax._ops.xla_workarounds import materialize

_LARGEST_WINDOW = 16  # Each of its places is a step of the program.


@dataclasses.dataclass(frozen=True)
class _MaxPool(Op):
    """`lax.reduce_window` of a maximum. Of equal values the first is chosen, as there."""

    window: tuple[int, ...]
    strides: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    name = "max_pool"

    def __call__(self, *operands: Any) -> Sequence[Any]:
        x = jnp.asarray(operands[0])
        lowest, fixed = np.array(-np.inf, x.dtype), lax.stop_gradient(x)
        maxima = lax.reduce_window(fixed, lowest, lax.max, self.window, self.strides, self.padding)
        padded = lax.pad(x, lowest, [(*ends, 0) for ends in self.padding])
        places = [
            self._at(padded, start, maxima.shape)
            for start in itertools.product(*map(range, self.window))
        ]
        choice = jnp.zeros_like(maxima, np.int8)
        for number, values in reversed(list(enumerate(places))):
            choice = jnp.where(lax.stop_gradient(values) == maxima, np.int8(number), choice)
        return [with_gradient_of(maxima, lax.select_n(materialize(choice), *places))]

    def _at(self, padded: jax.Array, start: tuple[int, ...], shape: tuple[int, ...]) -> jax.Array:
        """The value at one place of each window."""
        spans = zip(start, shape, self.strides, strict=True)
        ends = [first + (count - 1) * stride + 1 for first, count, stride in spans]
        return lax.slice(padded, start, ends, self.strides)


def with_saved_choices(graph: Graph, context: Context) -> Graph:
    def replacement(node: Node, _: Graph) -> list[Node] | None:
        if node.name != "reduce_window_max":
            return None
        policy = context.policy_at(node)
        is_int8 = policy.options.get("saved") == "int8" and is_narrow(node.result)
        if not (is_int8 or saved_dtype(policy).itemsize < policy.compute_dtype.itemsize):
            return None
        window, params = tuple(node.params["window_dimensions"]), node.params
        is_plain = {*params["base_dilation"], *params["window_dilation"]} == {1}
        is_large = thresholds.INT8_ELEMENTS <= size(node.inputs[0]) < math.inf and size(node.result)
        is_small_window = 1 < math.prod(window) <= _LARGEST_WINDOW
        if not (is_plain and is_large and is_small_window):
            return None
        op = _MaxPool(window, tuple(params["window_strides"]), tuple(params["padding"]))
        return [node.beside(op, node.inputs, node.outputs)]

    return graph.splice(replacement)
