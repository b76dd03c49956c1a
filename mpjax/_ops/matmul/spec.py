"""What a narrow matmul computes, and how much work that is."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from mpjax._formats import Precision
from mpjax._jaxpr import kinds
from mpjax._jaxpr.graph import Node, dtype_of, shape_of
from mpjax._jaxpr.tracing import trace
from mpjax._ops.dot_axes import operand_axes, sides_of, size_of
from mpjax._ops.quantized.support import quantizers_of

RESULT = 2  # Its place, after the operands'.
HIGHEST = (lax.Precision.HIGHEST, lax.Precision.HIGHEST)


class Splitting(NamedTuple):
    """How an f32 layer may run as a few 16-bit matmuls. See `split.py`.

    Attributes:
        precision: That of the parts, which is the storage's.
        weight: The place of the layer's weight among the two operands and the result.
        rounds_gradient: Whether the weight's gradient needs only the digits of a saved activation.
        exact: The operand whose values are known to fit `precision`, if there is one.
    """

    precision: Precision
    weight: int
    rounds_gradient: bool
    exact: int | None = None

    def rearranged(self, places: Sequence[int]) -> "Splitting":
        exact = places.index(self.exact) if self.exact in places[:RESULT] else None
        return self._replace(weight=places.index(self.weight), exact=exact)


@dataclasses.dataclass(frozen=True)
class MatmulSpec:
    """The one parameter of the primitive. Operands may be wide: the lowering rounds them.

    Attributes:
        base: JAX's own primitive.
        gradient_operand: Which operand is a cotangent. fp8 gives it more range.
        amaxes: The operands of a quantized dot whose amaxes follow them as further operands.
        weight: Under f16, the place of a layer's weight among the two operands and the result.
        likely_weight: The same by a guess, which is all that a plain function allows. It may be
            the batch, so nothing is scaled as a weight by it.
        scores: Under f16, that of attention's scores or weights, and else of the forward result.
            Where it is an operand, the sum is over tokens, and it takes up the other's scales.
        rounded: Under f16, whether the operands' cotangents and the result have only its digits.
            Their dtypes do not say, since they stay wide.
        weight_fits: Whether that weight is codes from `encode_weight` already.
        splitting: Set for an f32 layer whose weight is stored in 16 bits.
    """

    base: core.Primitive
    base_params: tuple[tuple[str, Any], ...]
    precision: Precision
    out_dtype: np.dtype
    gradient_operand: int | None = None
    amaxes: tuple[int, ...] = ()
    weight: int | None = None
    likely_weight: int | None = None
    scores: int = RESULT
    rounded: tuple[bool, ...] = (False, False, False)
    weight_fits: bool = False
    splitting: Splitting | None = None

    @property
    def params(self) -> dict[str, Any]:
        return dict(self.base_params)

    @property
    def operand_dtype(self) -> np.dtype:
        """The dtype that a program can cast an operand to, and change no result."""
        if self.precision is Precision.FP16:
            return np.dtype(np.float32)
        return (Precision.BF16 if self.precision.is_scaled else self.precision).jax_dtype

    @property
    def is_wide(self) -> bool:
        """Whether it rounds nothing. Such a matmul is ours to be fused, split or tiled."""
        return self.precision in (Precision.FP32, Precision.FP64)

    @property
    def has_batch_axes(self) -> bool:
        """Whether this dot has any. If not, a layer's weight or its gradient has one scale."""
        return bool(self.params["dimension_numbers"][1][0])

    def split(self, operands: Sequence[Any]) -> tuple[list[Any], dict[int, Any]]:
        """The operands of `base`, and the amaxes by their operands' places."""
        count = len(operands) - len(self.amaxes)
        return list(operands[:count]), dict(zip(self.amaxes, operands[count:], strict=True))

    def scaled_axes(self, ranks: Sequence[int]) -> dict[int, tuple[int, ...]]:
        """For each operand that can be handed an amax, the axes that share a scale."""
        if self.base is not lax.dot_general_p:
            return {}
        both = operand_axes(ranks[0], ranks[1], self.params["dimension_numbers"])
        if self.weight in (0, 1):
            weight = both[self.weight]
            return {self.weight: tuple(sorted(weight.free + weight.contracting))}
        if not self.precision.is_scaled:
            return {}
        quantizer = quantizers_of(self.precision, None, None)[0]
        return (
            {} if quantizer.block else dict(enumerate(axes.scaled_by(quantizer) for axes in both))
        )

    def features(self, place: int, ranks: Sequence[int]) -> tuple[int, ...]:
        """The axes of an f16 layer's activation or result that one token has. Empty if unknown."""
        if self.likely_weight not in (0, 1) or self.base is not lax.dot_general_p:
            return ()
        sides = sides_of(self.params, ranks[0], ranks[1])
        if place != RESULT:
            return tuple(sorted(sides[place].summed))
        weight = sides[self.likely_weight]
        return tuple(ranks[-1] + weight.kept[axis] for axis in weight.free)

    def rearranged(self, places: Sequence[int]) -> "MatmulSpec":
        """With the roles that this one has at `places` for its operands and its result."""
        weight, likely = (
            None if x is None else places.index(x) for x in (self.weight, self.likely_weight)
        )
        scores = places.index(self.scores)
        rounded = tuple(self.rounded[place] for place in places)
        return dataclasses.replace(
            self,
            weight=weight,
            likely_weight=likely,
            scores=scores,
            rounded=rounded,
            splitting=self.splitting and self.splitting.rearranged(places),
        )

    @property
    def exact(self) -> int | None:
        """The operand of an f32 layer that is known to hold only 16-bit values."""
        return self.splitting.exact if self.splitting else None

    def with_exact(self, place: int | None) -> "MatmulSpec":
        if not self.splitting or place == self.exact:
            return self
        return dataclasses.replace(self, splitting=self.splitting._replace(exact=place))

    def bind_base(self, *operands: Any, **changes: Any) -> jax.Array:
        return self.base.bind(*operands, **{**self.params, **changes})

    def reference(self, lhs: Any, rhs: Any, *rest: Any) -> jax.Array:
        """The result with nothing rounded, in true f32 or wider."""
        dtype = jnp.result_type(np.float32, lhs, rhs)
        lhs, rhs = (jnp.asarray(x).astype(dtype) for x in (lhs, rhs))
        result = self.bind_base(*self.split([lhs, rhs, *rest])[0], precision=HIGHEST)
        return result.astype(jnp.promote_types(self.out_dtype, np.float32))

    def __repr__(self) -> str:
        return f"{self.base.name}:{self.precision}"


def spec_of(node: Node, precision: Precision, out_dtype: Any) -> MatmulSpec:
    """Our form of `node`, a matmul of JAX's. A wide one keeps the `precision` that it asks for."""
    asked = node.params["precision"] if precision in (Precision.FP32, Precision.FP64) else None
    params = {**node.params, "precision": asked, "preferred_element_type": None}
    return MatmulSpec(node.op, tuple(params.items()), precision, np.dtype(out_dtype))


def dot_spec(lhs: Any, rhs: Any, numbers: Any, precision: Precision, out_dtype: Any) -> MatmulSpec:
    """Our form of `lax.dot_general` on these arrays. In f32 it is true f32."""
    dot = functools.partial(lax.dot_general, dimension_numbers=numbers, precision=HIGHEST)
    graph, _ = trace(dot, in_f32([jax.typeof(lhs), jax.typeof(rhs)]))
    return spec_of(graph.nodes[-1], precision, out_dtype)


def in_f32(avals: Sequence[Any]) -> tuple[Any, ...]:
    """JAX's rules see f32 operands, so that they add no casts of their own."""
    factors = [aval.update(dtype=np.dtype(np.float32), weak_type=False) for aval in avals[:2]]
    return (*factors, *avals[2:])


def flops(node: Node) -> int:
    """The floating-point operations of a matmul, ours or JAX's."""
    name, params = kinds.as_jaxs_own(node)
    lhs, rhs = map(shape_of, node.inputs[:2])
    _, right = sides_of(params, len(lhs), len(rhs))
    if name == "conv_general_dilated":
        terms = size_of(rhs, right.summed)
        return 2 * math.prod(shape_of(node.result)) * terms // math.prod(params["lhs_dilation"])
    return 2 * math.prod(lhs) * size_of(rhs, right.free)


def f16_layer(node: Node) -> MatmulSpec | None:
    """The spec of `node`, if it is a dot of an f16 layer that takes and gives f32."""
    spec = kinds.matmul_spec(node)
    if spec is None or spec.weight is None or spec.base is not lax.dot_general_p:
        return None
    is_wide = all(dtype_of(atom) == np.float32 for atom in (*node.inputs[:2], node.result))
    return spec if is_wide and spec.precision is Precision.FP16 else None


def scalable_layer(node: Node) -> MatmulSpec | None:
    """`f16_layer`, if a pass may place its scales. Under an explicit mesh, only a lowering can."""
    avals: Any = (atom.aval for atom in (*node.inputs[:2], *node.outputs))
    spec = f16_layer(node)
    return None if spec is None or any(x.sharding.mesh.explicit_axes for x in avals) else spec
