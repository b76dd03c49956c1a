"""Which back end runs an attention on each platform."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from mpjax._jaxpr import compat
from mpjax._ops import thresholds
from mpjax._ops.attention import cudnn, saved
from mpjax._ops.attention.blocks import Blocks
from mpjax._ops.attention.checked import Checked, empty_row_logit
from mpjax._ops.attention.coded import Coded, decoded, for_a_kernel, of_codes, shift
from mpjax._ops.attention.partitioning import Compute, Signature, lower_plainly, partitioned
from mpjax._ops.attention.spec import AttentionSpec, BackEnd, Band, Mask
from mpjax._ops.xla_workarounds import EVERYWHERE, wait


def block_count(avals: Sequence[Any], platform: str | None) -> int:
    blocking = _blocking(platform)
    queries, keys = avals[0].shape, avals[1].shape
    scores = math.prod(size for size in (*queries[:-1], keys[-2]) if isinstance(size, int))
    if scores < blocking.fewest_scores:
        return 1
    return max(1, min(queries[-2] // blocking.fewest_rows, blocking.most_blocks))


def takes_cudnn(spec: AttentionSpec, avals: Sequence[Any], platform: str | None) -> bool:
    return platform == "cuda" and cudnn.refusal(spec, avals) is None


def describe_back_end(spec: AttentionSpec, avals: Sequence[Any], platform: str) -> str:
    """In words, for a report."""
    reason = cudnn.refusal(spec, avals) if platform == "cuda" else ""
    mesh = avals[0].sharding.mesh
    if reason is None and mesh.manual_axes and len(mesh.manual_axes) < len(mesh.axis_names):
        reason = "cuDNN cannot run in a shard_map that leaves an axis automatic"
    if reason is None:
        has_all = cudnn.has_pass(spec, range(len(avals)))
        return "cuDNN" if has_all else "cuDNN, with blocks for the backward pass of a learned bias"
    count = block_count(avals, platform)
    blocks = f"{count} blocks in plain JAX" if count > 1 else "1 block in plain JAX"
    return f"{blocks}, as {reason}" if reason else blocks


def lower(
    platform: str | None, context: Any, *operands: Any, spec: AttentionSpec, moving: Any = None
) -> Any:
    """The forward pass, or with `moving`, the backward pass."""
    arrays = context.avals_in if moving is None else context.avals_in[: -1 - saved.count(spec)]
    # cuDNN's calls are not among those that JAX promises to keep loading.
    may_call_kernel = not compat.is_export(context) and compat.takes_custom_partitioning(context)
    if may_call_kernel and takes_cudnn(spec, arrays, platform) and cudnn.has_pass(spec, moving):
        compute: Compute = functools.partial(_by_cudnn, spec, moving)
        return lower_plainly(compute, compat.with_numbered_devices(context), *operands)
    back_end = _in_blocks(spec, arrays, platform)
    is_cut_on_a_cpu = platform == "cpu" and block_count(arrays, platform) > 1
    compute = functools.partial(by_blocks, back_end, moving, is_contiguous=is_cut_on_a_cpu)
    if moving is not None and spec.is_wide:
        compute = functools.partial(_after_the_cotangent, compute)
    return lower_plainly(compute, context, *operands)


def by_blocks(
    back_end: BackEnd, moving: Any, *operands: jax.Array, is_contiguous: bool = False
) -> Sequence[jax.Array]:
    """A pass in plain JAX, whose matmuls scale their operands by themselves under f16."""
    spec = back_end.spec
    arrays: Sequence[jax.Array] = operands
    if moving is not None:
        arrays, kept = saved.read(spec, operands[:-1], is_decoded=True)
    if is_contiguous:
        arrays = (*map(_contiguous, arrays[:3]), *arrays[3:])
    if moving is not None:
        return back_end.backward(arrays, moving, kept, operands[-1])
    result, statistics = back_end.forward(arrays)
    return result, statistics, *saved.encoded(spec, *operands[:3], result)


def _after_the_cotangent(compute: Compute, *operands: jax.Array) -> Sequence[jax.Array]:
    """Left free, a compiler computes the weights in the forward pass, and keeps them wide."""
    waiting = (wait(x, operands[-1], on=EVERYWHERE) for x in operands[:3])
    return compute(*waiting, *operands[3:])


def _by_cudnn(spec: AttentionSpec, moving: Any, *operands: jax.Array) -> Sequence[jax.Array]:
    given: Sequence[Any] = operands
    if moving is not None:
        arrays, kept = saved.read(spec, operands[:-1], is_decoded=False)
        given = *arrays, *kept, operands[-1]
    elif spec.is_scaled:
        given = *for_a_kernel(operands[:3], shift(spec)), *operands[3:]
    leaves, structure = jax.tree.flatten(given)
    back_end = Checked(spec, cudnn.Cudnn(of_codes(spec) if spec.is_scaled else spec))

    def on_one_card(*leaves: jax.Array) -> Sequence[jax.Array]:
        own = jax.tree.unflatten(structure, leaves)
        if moving is None:
            return jax.tree.leaves(back_end.forward(own))
        return back_end.backward(own[:-3], moving, own[-3:-1], own[-1])

    has_band = any(isinstance(s, Mask) and s.condition.band for s in spec.before)
    signature = Signature.of(given if moving is None else given[:-3], moving)
    found = partitioned(on_one_card, signature, can_cut_rows=not has_band)(*leaves)
    if moving is not None or not spec.is_scaled:
        return found
    result = Coded(*found[:2])
    return decoded(result), found[2], *saved.held(*given[:3], result)


def exact_blocks(spec: AttentionSpec, avals: Sequence[Any], platform: str | None) -> Blocks:
    """Blocks that skip no key."""
    return Blocks(spec, block_count(avals, platform), _blocking(platform).most_shapes)


def _in_blocks(spec: AttentionSpec, avals: Sequence[Any], platform: str | None) -> BackEnd:
    exact, lengths = exact_blocks(spec, avals, platform), (avals[0].shape[-2], avals[1].shape[-2])
    band, condition = spec.band(*lengths), spec.condition
    # Padding often empties rows. With no formula for those, all would be computed twice.
    is_wasted = (condition.extras or condition.lengths) and empty_row_logit(spec) is None
    # What a fill absorbs, and so which keys may be skipped, is known only for logits in f32.
    is_f64 = spec.logits_dtype.itemsize > 4
    if exact.count == 1 or band == Band.whole(*lengths) or is_wasted or is_f64:
        return exact
    return Checked(spec, Blocks(spec, exact.count, exact.most_shapes, band))


def _contiguous(x: jax.Array) -> jax.Array:
    """Left free, the CPU's compiler transposes the heads anew for each block that it cuts."""
    return lax.optimization_barrier(x.reshape(*x.shape[:-2], -1)).reshape(x.shape)


def _blocking(platform: str | None) -> thresholds.Blocking:
    return thresholds.BLOCKING.get(platform or "", thresholds.CPU_BLOCKING)
