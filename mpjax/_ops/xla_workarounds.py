"""Identities that keep XLA from undoing what saves memory. Each names the habit that it avoids.

`tests/compilers/test_workarounds.py` compiles a step with and without each. One whose test fails
on a new release may no longer be needed.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad

from mpjax._jaxpr.graph import Lifted
from mpjax._ops.identities import identity

GPUS = ("cuda", "rocm")
ACCELERATORS = (*GPUS, "tpu")
EVERYWHERE = (*ACCELERATORS, "cpu")
MANY_CLASSES = 2**14


def wait(x: jax.Array, *awaited: jax.Array, on: tuple[str, ...] = GPUS) -> jax.Array:
    """Returns `x`, whose readers XLA can neither merge with earlier ones nor run before `awaited`.

    It avoids these habits, each on the platforms that the caller names:

    - A GPU merges a recomputation with the forward pass, and keeps its f32 intermediates. The
      barrier of `jax.checkpoint` would hold the cotangents too, and stop them from fusing.
    - A GPU keeps a wide value, and makes its int8 codes only in the backward pass.
    - A CPU decodes all that `saved=int8` saves in the forward pass, and keeps the wide results.
    - All merge a frozen matrix's two dequantizations, or run those of all the layers first.
    """
    return _wait_p.bind(x, *awaited, on=on)


def has_a_first_element(aval: Any) -> bool:
    """Whether every device can read one by its index, as a CPU must to wait for the array."""
    mesh = aval.sharding.mesh
    is_filled = isinstance(aval.size, int) and aval.size > 0
    return is_filled and not (mesh.explicit_axes or mesh.manual_axes)


def _waiting(platform: str, x: jax.Array, *awaited: jax.Array, on: tuple[str, ...]) -> jax.Array:
    if platform not in on:
        return x
    if platform != "cpu" or not all(has_a_first_element(jax.typeof(a)) for a in (x, *awaited)):
        return lax.optimization_barrier((x, *awaited))[0]
    # A CPU drops barriers before it schedules. It does not know that no NaN is negative.
    for first in (array[(0,) * array.ndim] for array in awaited):
        x = jnp.where(jnp.isnan(first) & (first < 0), jnp.zeros_like(x), x)
    return x


def _wait_jvp(primals: Sequence[Any], tangents: Sequence[Any], *, on: Any) -> tuple[Any, Any]:
    is_zero = isinstance(tangents[0], ad.Zero)
    return wait(*primals, on=on), tangents[0] if is_zero else wait(tangents[0], on=on)


_wait_p = identity("mpjax_wait", {each: functools.partial(_waiting, each) for each in EVERYWHERE})
ad.deflinear2(_wait_p, lambda cotangent, _, *, on: [wait(cotangent, on=on)])
ad.primitive_jvps[_wait_p] = _wait_jvp


@dataclasses.dataclass(frozen=True)
class Wait(Lifted):
    """`wait`, as a node."""

    on: tuple[str, ...]
    name = "wait"
    primitive = _wait_p


def materialize(x: jax.Array) -> jax.Array:
    """Returns `x`, which a compiler must write to memory. Its derivative is left free.

    A compiler would compute a 16-bit copy again from its f32 source, and so keep the source.
    """
    return _materialize_p.bind(x)


def _scattered_into(x: jax.Array) -> jax.Array:
    """A scatter that writes nothing. A CPU fuses none, and JAX 0.10 would drop a barrier."""
    if not (x.ndim and has_a_first_element(jax.typeof(x))):
        return x
    bits = lax.bitcast_convert_type(x, jnp.dtype(f"uint{8 * x.dtype.itemsize}"))
    outside = tuple(jnp.full(2, n) for n in x.shape)  # One index would make it a slice's update.
    return lax.bitcast_convert_type(bits.at[outside].set(0, mode="drop"), x.dtype)


_materialize_p = identity(
    "mpjax_materialize",
    {**dict.fromkeys(ACCELERATORS, lax.optimization_barrier), "cpu": _scattered_into},
)
ad.defjvp(_materialize_p, lambda tangent, _: tangent)


def computed_once(x: jax.Array) -> jax.Array:
    """Returns `x`, a float array or a flag, which a CPU computes in a kernel of its own.

    XLA copies a cheap value's arithmetic into every kernel that reads it, however long that is.
    It repeats no division, so `x` is divided by ones. JAX 0.10 drops a barrier before it fuses.
    """
    return _computed_once_p.bind(x)


def _over_one(x: jax.Array) -> jax.Array:
    if x.dtype == bool:
        return _over_one(x.astype(jnp.float32)) > 0.5
    return x / jnp.where(jnp.isnan(x), x, 1)


_computed_once_p = identity("mpjax_computed_once", {"cpu": _over_one})
ad.defjvp(_computed_once_p, lambda tangent, _: tangent)

_kept_narrow_p = identity(
    "mpjax_kept_narrow",
    {**dict.fromkeys(GPUS, lambda x: lax.reduce_precision(x, 8, 7)), "tpu": materialize},
)
ad.deflinear2(_kept_narrow_p, lambda cotangent, _: [_kept_narrow_p.bind(cotangent)])


@dataclasses.dataclass(frozen=True)
class KeptNarrow(Lifted):
    """Gives its bf16 operand. A compiler would delete the casts around it, and its cotangent's.

    Unlike `materialize`, it leaves a GPU's compiler free to fuse.
    """

    name = "kept_narrow"
    primitive = _kept_narrow_p


def _rounded_if_cotangent(x: jax.Array, *, dtype: Any, is_cotangent: bool, **_: Any) -> jax.Array:
    return lax.optimization_barrier(x.astype(dtype)).astype(x.dtype) if is_cotangent else x


def _rounded_on_a_tpu(
    x: jax.Array, *, dtype: Any, is_cotangent: bool, is_result: bool
) -> jax.Array:
    """A TPU computes a cotangent inside each matmul that reads it. That pays, but for logits."""
    is_logits = is_result and isinstance(x.shape[-1], int) and x.shape[-1] >= MANY_CLASSES
    return _rounded_if_cotangent(x, dtype=dtype, is_cotangent=is_cotangent and is_logits)


def _transpose_rounding(cotangent: Any, _: Any, *, is_cotangent: bool, **params: Any) -> list[Any]:
    return [_round_cotangent_p.bind(cotangent, is_cotangent=not is_cotangent, **params)]


_round_cotangent_p = identity(
    "mpjax_round_cotangent",
    {**dict.fromkeys(GPUS, _rounded_if_cotangent), "tpu": _rounded_on_a_tpu},
)
ad.deflinear2(_round_cotangent_p, _transpose_rounding)


@dataclasses.dataclass(frozen=True)
class RoundCotangent(Lifted):
    """Gives its operand, whose cotangent reaches an accelerator's memory in `dtype`.

    A compiler would write a wide cotangent out too, for the sum that gives a bias its gradient.
    """

    dtype: Any
    is_result: bool
    is_cotangent: bool = False
    name = "round_cotangent"
    primitive = _round_cotangent_p
