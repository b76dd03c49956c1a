"""The primitive for a head with its loss. How many chunks it takes is chosen at lowering."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax.interpreters import ad, batching, mlir

from mpjax._formats.devices import with_auto_axes
from mpjax._jaxpr.compat import CheckedPrimitive
from mpjax._jaxpr.graph import Op
from mpjax._ops import primitives, thresholds
from mpjax._ops.chunked.loop import Loop

chunked_p = CheckedPrimitive("mpjax_chunked")


def chunk_count(loop: Loop, platform: str | None, devices: int = 1) -> int:
    """A power of two, which divides most batches."""
    least = thresholds.CHUNKS.get(platform or "", thresholds.CPU_CHUNK)
    rows = loop.base.numbers.size // devices
    count = min(rows * loop.width // least.logits, rows // least.rows)
    return 1 << max(count.bit_length() - 1, 0)


@dataclasses.dataclass(frozen=True)
class Chunked(Op):
    loop: Loop
    name = "chunked"

    def __call__(self, *operands: Any) -> Sequence[Any]:
        chex.assert_equal(len(operands), len(self.loop.operands))
        shardings = [aval.sharding for aval in self.loop.avals]
        return with_auto_axes(self._run, shardings)(*map(jnp.asarray, operands))

    def _run(self, *operands: jax.Array) -> list[jax.Array]:
        steps = jax.make_jaxpr(functools.partial(_run, self.loop))(*operands)
        return chunked_p.bind_checked(steps, *operands, loop=self.loop)


def _abstract_eval(*avals: Any, loop: Loop, **_: Any) -> list[Any]:
    # A constant, such as a mask of banned classes, has no mesh.
    shardings = (aval.sharding for aval in avals if not aval.sharding.mesh.empty)
    sharding = next(shardings, avals[0].sharding).update(spec=jax.P())
    return [aval.update(sharding=sharding, weak_type=False) for aval in loop.avals]


def _run(loop: Loop, *operands: jax.Array) -> list[jax.Array]:
    """For a transformation, which comes before the platform is known, and may be `checkify`."""
    return loop.run(chunk_count(loop, None), *operands, is_lowered=False)


def _lower(context: Any, *operands: Any, platform: str | None, loop: Loop, **_: Any) -> Any:
    devices = getattr(context.module_context.axis_context, "num_devices", 1)
    run = functools.partial(loop.run, chunk_count(loop, platform, devices), is_lowered=True)
    return mlir.lower_fun(run, multiple_results=True)(context, *operands)


def _jvp(primals: Any, tangents: Any, *, loop: Loop, **_: Any) -> Any:
    tangents = tuple(map(ad.instantiate_zeros, tangents))
    return jax.jvp(functools.partial(_run, loop), tuple(primals), tangents)


def _batch(axis: Any, operands: Any, dims: Any, *, loop: Loop, **params: Any) -> Any:
    if all(dim is None for dim in dims):
        return chunked_p.bind(*operands, loop=loop, **params), [None] * len(loop.avals)
    return jax.vmap(functools.partial(_run, loop), tuple(dims))(*operands), [0] * len(loop.avals)


chunked_p.def_abstract_eval(_abstract_eval)
ad.primitive_jvps[chunked_p] = _jvp
batching.fancy_primitive_batchers[chunked_p] = _batch
primitives.lower_by_platform(chunked_p, _lower)
chunked_p.def_impl(lambda *operands, loop, **_: _run(loop, *operands))  # A loop is used once.
