"""Rounding to a float format, and its bit patterns.

Nothing here casts to the narrow dtype. XLA's GPU compiler deletes a cast down and up again,
`lax.reduce_precision` flushes subnormals, and so does the CPU's float arithmetic. Integer
arithmetic on the bits of an f32 or f64 "carrier" has none of these faults, and fuses.
"""

import functools
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import lax

OCTAVE = 2**23  # The step in an f32's bits that doubles it.
EXPONENT_MASK = 0xFF * OCTAVE
F32_BIAS = 127


class Encoding(NamedTuple):
    """How a float format lays out its bits.

    `specials` is "ieee" (the top exponent holds infinity and NaN), "fn" (all ones is NaN),
    "fnuz" (what would be -0 is NaN) or "none". An unsigned format has no zero either.
    """

    exponent_bits: int
    mantissa_bits: int
    bias: int
    max: float
    specials: Literal["ieee", "fn", "fnuz", "none"]
    signed: bool = True

    @property
    def sign_shift(self) -> int:
        return self.exponent_bits + self.mantissa_bits

    @property
    def smallest_normal(self) -> float:
        return 2.0 ** (self.signed - self.bias)

    @property
    def smallest_subnormal(self) -> float:
        return self.smallest_normal * 2.0**-self.mantissa_bits

    @property
    def code_dtype(self) -> np.dtype:
        bits = self.sign_shift + self.signed
        return np.dtype(f"uint{next(n for n in (8, 16, 32, 64) if n >= bits)}")

    @property
    def infinity_code(self) -> int:
        return (2**self.exponent_bits - 1) << self.mantissa_bits

    @property
    def nan_code(self) -> int:
        if self.specials == "ieee":
            return self.infinity_code | 1 << (self.mantissa_bits - 1)
        if self.specials == "none":
            return 0xFF  # Outside the format, so that a NaN is not taken for a number.
        return 2**self.sign_shift - (self.specials == "fn")


def encoding_of(dtype: Any) -> Encoding:
    """A dtype's name ends in what it lacks: "fn" has no infinity, and "fnuz" no -0 either."""
    info, name = ml_dtypes.finfo(dtype), np.dtype(dtype).name
    specials: Any = next((end for end in ("fnuz", "fn") if end in name), "ieee")
    specials, signed = "none" if info.bits == 4 else specials, bool(info.min < 0)
    return Encoding(info.nexp, info.nmant, signed - info.minexp, float(info.max), specials, signed)


def bits_of(value: Any) -> jax.Array:
    """For a positive f32 these grow as its logarithm does, and in straight pieces."""
    return lax.bitcast_convert_type(value, np.int32)


def from_bits(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, np.float32)


def exponent_of(x: jax.Array) -> jax.Array:
    """That of a positive f32."""
    return (bits_of(x) >> 23) - F32_BIAS


def power_of_two(exponent: jax.Array) -> jax.Array:
    """As an f32, or zero below its range."""
    return from_bits((jnp.clip(exponent, -F32_BIAS, F32_BIAS) + F32_BIAS) << 23)


def inverse(scale: jax.Array) -> jax.Array:
    """The inverse of a power of two, exactly on any device."""
    return from_bits(2 * F32_BIAS * OCTAVE - bits_of(scale))


class _Carrier:
    """The f32 or f64 that holds a format's values."""

    def __init__(self, dtype: Any) -> None:
        info = np.finfo(dtype)
        self.dtype = info.dtype
        self.uint = np.dtype(f"uint{info.bits}").type
        self.mantissa_bits = int(info.nmant)
        self.bias = int(info.maxexp) - 1
        self.sign_shift = info.bits - 1
        self.sign_mask = self.uint(1 << self.sign_shift)

    def bits_of(self, value: float) -> Any:
        return np.array(value, self.dtype).view(self.uint)[()]

    def split(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The sign bit and the magnitude's bits, which sort as the magnitudes do."""
        bits = lax.bitcast_convert_type(x, self.uint)
        return bits & self.sign_mask, bits & ~self.sign_mask

    def to_float(self, bits: jax.Array) -> jax.Array:
        return lax.bitcast_convert_type(bits, self.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def round_to(x: jax.Array, encoding: Encoding, saturate: bool) -> jax.Array:
    """Rounds an f32 or f64 array to the nearest value of a format, with ties to even."""
    carrier = _Carrier(x.dtype)
    dropped = carrier.mantissa_bits - encoding.mantissa_bits
    if dropped <= 0:
        return x
    sign, magnitude = carrier.split(x)
    infinity, nan, largest = map(carrier.bits_of, (np.inf, np.nan, encoding.max))

    just_under_half = (1 << (dropped - 1)) - 1
    # With no mantissa, the last place is the leading 1. That is odd, so every tie goes up.
    is_odd = (magnitude >> dropped) & 1 if encoding.mantissa_bits else 1
    rounded = (magnitude + just_under_half + is_odd) >> dropped << dropped
    if not encoding.signed:
        smallest = carrier.bits_of(encoding.smallest_normal)
        first_tie = carrier.bits_of(1.5 * encoding.smallest_normal)
        rounded = jnp.where(magnitude < first_tie, smallest, rounded)
    elif encoding.bias != carrier.bias:
        step = encoding.smallest_subnormal
        subnormal = jnp.rint(lax.abs(x) * (1 / step)) * step
        is_subnormal = magnitude < carrier.bits_of(encoding.smallest_normal)
        rounded = jnp.where(is_subnormal, lax.bitcast_convert_type(subnormal, sign.dtype), rounded)

    has_infinity = encoding.specials == "ieee"
    overflowed = infinity if has_infinity and not saturate else largest
    rounded = jnp.where(rounded > largest, overflowed, rounded)
    rounded = jnp.where(magnitude >= infinity, magnitude if has_infinity else nan, rounded)
    if not encoding.signed:
        return carrier.to_float(jnp.where((sign != 0) & (magnitude != 0), nan, rounded))
    if encoding.specials == "fnuz":
        sign = jnp.where(rounded == 0, 0, sign)
    return carrier.to_float(sign | rounded)


@round_to.defjvp
def _pass_tangent_through(
    encoding: Encoding, saturate: bool, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    return round_to(primals[0], encoding, saturate), tangents[0]


def encode(x: jax.Array, encoding: Encoding) -> jax.Array:
    """The bit patterns of values that are already in the format."""
    carrier = _Carrier(x.dtype)
    sign, magnitude = carrier.split(x)
    infinity = carrier.bits_of(np.inf)
    code = magnitude >> (carrier.mantissa_bits - encoding.mantissa_bits)
    if encoding.bias != carrier.bias:
        code -= (carrier.bias - encoding.bias) << encoding.mantissa_bits
        subnormal = (lax.abs(x) * (1 / encoding.smallest_subnormal)).astype(carrier.uint)
        code = jnp.where(magnitude < carrier.bits_of(encoding.smallest_normal), subnormal, code)
    code = jnp.where(magnitude == infinity, carrier.uint(encoding.infinity_code), code)
    code |= sign >> (carrier.sign_shift - encoding.sign_shift)
    code = jnp.where(magnitude > infinity, carrier.uint(encoding.nan_code), code)
    return code.astype(encoding.code_dtype)


def decode(code: jax.Array, encoding: Encoding, dtype: Any) -> jax.Array:
    """The values of a format's bit patterns, held in `dtype`, which is f32 or f64."""
    carrier = _Carrier(dtype)
    code = code.astype(carrier.uint)
    unsigned = code & carrier.uint(2**encoding.sign_shift - 1)
    magnitude = unsigned << (carrier.mantissa_bits - encoding.mantissa_bits)
    if not encoding.signed:
        magnitude = jnp.maximum(magnitude, carrier.bits_of(encoding.smallest_normal))
    elif encoding.bias != carrier.bias:
        magnitude += (carrier.bias - encoding.bias) << carrier.mantissa_bits
        _, subnormal = carrier.split(unsigned.astype(dtype) * encoding.smallest_subnormal)
        magnitude = jnp.where(unsigned < 2**encoding.mantissa_bits, subnormal, magnitude)

    is_nan = code > carrier.uint(2 ** (encoding.sign_shift + encoding.signed) - 1)
    if encoding.specials == "ieee":
        infinity_code = carrier.uint(encoding.infinity_code)
        magnitude = jnp.where(unsigned == infinity_code, carrier.bits_of(np.inf), magnitude)
        is_nan |= unsigned > infinity_code
    else:
        is_nan |= (unsigned if encoding.specials == "fn" else code) == encoding.nan_code
    sign = code >> encoding.sign_shift << carrier.sign_shift
    return carrier.to_float(jnp.where(is_nan, carrier.bits_of(np.nan), sign | magnitude))
