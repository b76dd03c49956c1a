"""The forms in which an activation is saved for the backward pass."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from mpjax._formats.rounding import OCTAVE, bits_of, from_bits
from mpjax._jaxpr.graph import Node, Op, Var
from mpjax._jaxpr.tracing import trace_in_place_of
from mpjax._ops import scaled
from mpjax._ops.identities import with_gradient_of
from mpjax._ops.xla_workarounds import materialize

INT8, F16, BITS = np.dtype(np.int8), np.dtype(np.float16), np.dtype(np.bool_)
# The levels start at the code 1, so that what rounds to zero keeps the sign that a ReLU reads.
_LEVELS, _INFINITY, _NAN = 125, 127, -128
_LARGEST = np.float32(2.0**126)
_SMALLEST = np.float32(2.0**-100)


@dataclasses.dataclass(frozen=True)
class Copy:
    """A value in `dtype`. A norm's operand is normalized first, but for a factor.

    Rounding that costs no more than rounding the norm's result, which the next matmul does.
    A mask's copy, in `BITS`, has eight values in a byte.

    Attributes:
        shape: The value's shape where the norm sums it.
        axes: The axes that it sums over.
    """

    shape: tuple[Any, ...]
    axes: tuple[int, ...]
    is_centred: bool
    dtype: Any

    def is_a_cast(self, wide: Any) -> bool:
        """Whether a plain cast makes it from a value of this dtype."""
        return self.dtype == jnp.bfloat16 and wide == np.float32 and not self.is_centred

    @functools.partial(
        jax.jit, static_argnums=(0, 2)
    )  # A transposition skips a call that it cannot use.
    def save(self, x: jax.Array, is_in_derivative: bool = False) -> tuple[Any, Any, Any, Any]:
        """Returns the codes, and the mean, the scale and the unit that they are under, if any."""
        if self.dtype == BITS:
            return materialize(jnp.packbits(x, -1)), None, None, None
        x, mean, scale, unit = x.reshape(self.shape), None, None, None
        if x.dtype == np.float64:  # It is brought into f32's range.
            unit = jnp.where(jnp.isfinite(x), abs(x), 0).max(self.axes, keepdims=True, initial=0)
            unit = lax.stop_gradient(jnp.where(unit > 0, unit, 1))
            x = x / unit
        fixed = lax.stop_gradient(x)
        if self.is_centred:
            mean = fixed.mean(self.axes, keepdims=True)
            x = x - mean
        if self.dtype == F16:
            # Centring doubles a magnitude at most, so both reductions read `x` in one pass.
            scale = scaled.scale_for(scaled.amax(fixed, self.axes) * (1 + self.is_centred))
            return _held(x, scale), mean, scale, unit
        if self.dtype != INT8:
            return materialize(x.astype(self.dtype)), mean, None, unit
        if self.axes != (len(self.shape) - 1,):  # A batch norm needs a scale for each column.
            power = jnp.square(fixed).mean(self.axes, keepdims=True)
            if mean is not None:
                power = jnp.maximum(power - jnp.square(mean), 1e-6 * power)
            scale = jnp.sqrt(jnp.where(power > 0, power, 1))
            x = x * (1 / scale)
        return (_encode_for_good if is_in_derivative else _encode)(x), mean, scale, unit

    def restore(self, saved: Sequence[Any], aval: Any) -> jax.Array:
        values, mean, scale, unit = saved
        if self.dtype == BITS:
            return jnp.unpackbits(values, -1).astype(bool)
        tiny = np.float32(max(_SMALLEST, np.float32(jnp.finfo(aval.dtype).smallest_subnormal)))
        if self.dtype == F16:
            x = _released(values, scale, aval.dtype)
        else:
            x = (_decode(tiny, *values) if self.dtype == INT8 else values).astype(aval.dtype)
            x = x if scale is None else x * scale
        x = x if mean is None else x + mean
        return (x if unit is None else x * unit).reshape(aval.shape)


@dataclasses.dataclass(frozen=True)
class Save(Op):
    """Gives the arrays of a copy. `is_in_derivative` says that a derivative rule makes it."""

    copy: Copy
    is_in_derivative: bool = False
    name = "save"

    def __call__(self, *operands: Any) -> Sequence[Any]:
        return jax.tree.leaves(self.copy.save(jnp.asarray(operands[0]), self.is_in_derivative))


@dataclasses.dataclass(frozen=True)
class Restore(Op):
    """Gives a value of type `aval` from the leaves of a copy, which has this `structure`."""

    copy: Copy
    structure: Any
    aval: Any
    name = "restore"

    def __call__(self, *operands: Any) -> Sequence[Any]:
        return [self.copy.restore(jax.tree.unflatten(self.structure, operands), self.aval)]


def saved_as(var: Var, copy: Copy, near: Any) -> tuple[Node, Node]:
    """Returns the node that makes a copy of `var`, and one that gives `var` back from it."""
    found = []

    def save(x: jax.Array) -> None:
        found.append(jax.tree.map(jax.typeof, copy.save(x, False)))

    node = near.beside(Save(copy), [var], [])
    trace_in_place_of(node, save)
    avals, structure = jax.tree.flatten(found[0])
    parts = tuple(map(Var, avals))
    return node.replace(outputs=parts), near.beside(
        Restore(copy, structure, var.aval), parts, [var]
    )


def _held(x: jax.Array, scale: jax.Array) -> jax.Array:
    """The f16 codes of `x`, in an array whose dtype is bf16.

    A second derivative passes through what is saved, in its dtype and under no scale. In bf16 it
    has f32's range. The bits are safe there: no number of f16's is a NaN of bf16's.
    """
    codes = lax.bitcast_convert_type(scaled.encode(lax.stop_gradient(x), scale), jnp.bfloat16)
    return with_gradient_of(materialize(codes), x, is_opaque=True)


def _released(held: jax.Array, scale: jax.Array, dtype: Any) -> jax.Array:
    """The values of f16 codes that are held in a bf16 array, with the derivative of that."""
    codes = lax.bitcast_convert_type(lax.stop_gradient(held), F16)
    return with_gradient_of((codes.astype(np.float32) * scale).astype(dtype), held, is_opaque=True)


def _range(typical: jax.Array, largest: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A row's offset and the bits between its codes, from the upper halves of two f32s."""
    offset, top = (from_bits(half.astype(np.int32) << 16) for half in (typical, largest))
    span = jnp.maximum(bits_of(offset + top) - bits_of(offset), 1)
    return offset, span.astype(np.float32) / _LEVELS


@jax.jit
def _codes(x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """A mu-law for each row: codes are evenly spaced up to its geometric mean, and in ratio above.

    So an outlier takes a few codes from the rest of its row, where a linear scale would take all.
    """
    x = x.astype(np.float32)
    size = jnp.where(jnp.isfinite(x), jnp.minimum(jnp.abs(x), _LARGEST), 0)
    largest = bits_of(size.max(-1, keepdims=True))
    count = (size > 0).sum(-1, np.float32, keepdims=True)
    mean = bits_of(size).sum(-1, np.float32, keepdims=True) / jnp.maximum(count, 1)
    typical = jnp.maximum(mean.astype(np.int32), largest - 20 * OCTAVE).clip(bits_of(_SMALLEST))
    scales = (typical >> 16).astype(np.int16), ((largest + 0xFFFF) >> 16).astype(np.int16)
    offset, step = _range(*scales)
    level = jnp.round((bits_of(offset + size) - bits_of(offset)).astype(np.float32) / step)
    level = jnp.where(jnp.isinf(x), _INFINITY, level + 1)
    codes = jnp.where(jnp.isnan(x), _NAN, jnp.sign(x) * level)
    return lax.optimization_barrier(codes.astype(INT8)), *scales


@jax.jit
def _decode(tiny: jax.Array, codes: jax.Array, *scales: jax.Array) -> jax.Array:
    offset, step = _range(*scales)
    signed = codes.astype(np.float32)
    level = jnp.abs(signed)
    size = from_bits(bits_of(offset) + ((level - 1) * step).astype(np.int32)) - offset
    size = jnp.where(level == _INFINITY, np.float32(np.inf), jnp.maximum(size, tiny))
    return jnp.where(codes == _NAN, np.float32(np.nan), jnp.sign(signed) * size)


# Codes have no derivative. That is right for a gradient, which only reads them, and for no other.
_encode, _encode_for_good = jax.custom_jvp(_codes), jax.custom_jvp(_codes)


def _first_derivative(primals: Any, _: Any) -> Any:
    saved = _encode_for_good(*primals)
    return saved, tuple(SymbolicZero(jax.typeof(x).to_tangent_aval()) for x in saved)


def _second_derivative(primals: Any, tangents: Any) -> Any:
    if isinstance(tangents[0], SymbolicZero):
        return _first_derivative(primals, tangents)
    raise NotImplementedError(
        "Under saved=int8 a model has only first derivatives, since what it saves has none of its "
        "own. Remove saved=int8 from the policy for a loss that holds a gradient."
    )


_encode.defjvp(_first_derivative, symbolic_zeros=True)
_encode_for_good.defjvp(_second_derivative, symbolic_zeros=True)
