"""Attention through cuDNN's fused kernels, by way of `jax.nn.dot_product_attention`."""

import dataclasses
import functools
import os
import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mpjax._formats import Precision, devices
from mpjax._jaxpr.graph import Node
from mpjax._jaxpr.replay import bind, replay
from mpjax._jaxpr.tracing import trace, varying
from mpjax._ops import thresholds
from mpjax._ops.attention.cudnn_call import LOWEST_BIAS, Call, Operands, Rest, padded_depth, version
from mpjax._ops.attention.partitioning import Signature, in_pieces
from mpjax._ops.attention.spec import (
    ABSORBING,
    COARSE,
    MARGIN,
    Arrays,
    AttentionSpec,
    Mask,
    Scale,
    is_bias,
    score_bound,
)

_F32 = np.dtype(np.float32)
_HIGHEST_SINK = 1e30  # It stays finite in the kernel's own units.
_LARGEST_STATISTIC = 2.0**14  # The backward kernel's weights are as coarse as its rounding in f32.
_LEAST_SHARE = 2.0**-12  # Of the keys, beside a sink. With less, their weights underflow in f16.
_DETERMINISTIC = r"--xla_gpu_(deterministic_ops|exclude_nondeterministic_ops)(?!=(?i:false|0))"


def refusal(spec: AttentionSpec, avals: Sequence[Any]) -> str | None:
    """Why cuDNN cannot take this attention, or None if it can."""
    device = devices.first_device("cuda")
    if not is_installed():
        return "cuDNN is not installed"
    if device is not None and not devices.runs_natively(Precision.BF16, device):
        return "cuDNN needs an Ampere card or a later one"
    if version() in (91000, 91001):
        return "cuDNN 9.10.0 and 9.10.1 have faulty kernels, which an upgrade mends"
    is_deterministic = re.search(_DETERMINISTIC, os.environ.get("XLA_FLAGS", ""))
    if is_deterministic and _is_blackwell() and version() < 91800:
        return "cuDNN is deterministic on this card only from release 9.18"
    if reason := _unsupported(spec):
        return reason
    if not all(isinstance(size, int) and size for aval in avals for size in aval.shape):
        return "a size is symbolic or zero"
    # JAX allows 256 on later cards too, where the backward kernel does not.
    if padded_depth(avals) > (most := 256 if devices.is_hopper(device) else 128):
        return f"cuDNN trains no heads above {most} on this card"
    shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]
    try:  # JAX knows further limits of this cuDNN and this card.
        jax.eval_shape(Cudnn(spec).forward, shapes)
    except NotImplementedError as error:
        return f"cuDNN refuses it ({str(error).rstrip('.')})"
    return None


def has_pass(spec: AttentionSpec, moving: Sequence[int] | None) -> bool:
    """Whether cuDNN has the forward pass, or with `moving`, the backward pass.

    On Blackwell it refuses a bias's gradient under `xla_gpu_deterministic_ops`. That may be among
    the compiler's options, which a lowering cannot see.
    """
    return not (_has_bias_gradient(spec, moving or ()) and _is_blackwell())


def _is_blackwell() -> bool:
    return getattr(devices.first_device("cuda"), "compute_capability", "").startswith("10.")


def _has_bias_gradient(spec: AttentionSpec, moving: Sequence[int]) -> bool:
    return any(is_bias(step) and step.extra + 3 in moving for step in spec.before)  # type: ignore


def _unsupported(spec: AttentionSpec) -> str | None:
    if spec.is_wide:
        return "cuDNN has only 16-bit kernels"
    if spec.changes_weights:
        return "cuDNN takes no dropout or other step after the softmax"
    for step in spec.other_steps:
        if isinstance(step, Mask) and not step.is_added:
            return "a mask's fill is too mild for cuDNN"
        if not (isinstance(step, Scale | Mask) or is_bias(step)):
            return "cuDNN takes no soft-cap or varying scale"
    return None if 0 < spec.scale < np.inf else "its scale is not positive"


@functools.cache
def is_installed() -> bool:
    x = jax.ShapeDtypeStruct((1, 16, 1, 16), jnp.bfloat16)
    try:
        jax.eval_shape(_attend, x, x, x)
    except RuntimeError:
        return False
    return True


@dataclasses.dataclass(frozen=True)
class Cudnn:
    """A back end, for one card. It gives the keys that a hard mask strikes no weight."""

    spec: AttentionSpec

    def forward(self, arrays: Arrays) -> tuple[jax.Array, jax.Array]:
        """The result, and the logarithm of each row's denominator, or NaN if it may be wrong."""
        return self._in_pieces(self._forward, arrays, None)

    def backward(
        self, arrays: Arrays, moving: Sequence[int], saved: Any, cotangent: jax.Array
    ) -> list[jax.Array]:
        compute = functools.partial(self._backward, moving)
        return list(self._in_pieces(compute, arrays, moving, *saved, cotangent))

    def _in_pieces(self, compute: Any, arrays: Arrays, moving: Any, *others: jax.Array) -> Any:
        signature, groups = Signature.of(arrays, moving), Call(self.spec, arrays).axes
        return in_pieces(compute, signature, groups, thresholds.CUDNN_BATCH, *arrays, *others)

    def _forward(self, *arrays: jax.Array) -> tuple[jax.Array, jax.Array]:
        call = Call(self.spec, arrays)
        operands, rest = call.arguments(*arrays)
        result, statistics = call.read(*_traced_call(call, operands, rest)[:2])
        is_right = abs(statistics) < _LARGEST_STATISTIC
        if operands.bias is not None or rest.mask is not None:  # A large score outweighs a mask.
            highest = score_bound(*arrays[:2]) * self.spec.scale + LOWEST_BIAS[self.spec.dtype.name]
            is_right &= highest + MARGIN < statistics
        if rest.peak is not None:  # The kernel does not see it round the scores.
            size = abs(rest.peak[..., 0])
            is_right &= (size < COARSE) | (size >= -ABSORBING)
        if self.spec.sink is not None:  # It takes its share from all keys alike.
            sink = self._sink(arrays, rest)
            share = jax.nn.sigmoid(statistics[..., None] - sink)
            result = result.astype(_F32) * share
            if self.spec.is_scaled:
                is_right &= share[..., 0] > _LEAST_SHARE
            statistics = jnp.logaddexp(statistics, sink[..., 0])
        elif rest.peak is not None and not self.spec.after:
            result = jnp.where(rest.peak == -jnp.inf, jnp.nan, result)
        return result.astype(self.spec.out_dtype), jnp.where(is_right, statistics, jnp.nan)

    def _backward(self, moving: Sequence[int], *given: jax.Array) -> list[jax.Array]:
        *arrays, result, statistics, cotangent = given
        spec, call = self.spec, Call(self.spec, arrays)
        prepare = varying(call.arguments, arrays, moving)
        operands, to_arrays, rest = jax.vjp(prepare, *(arrays[i] for i in moving), has_aux=True)
        *_, backward = _traced_call(call, operands, rest)
        # A row that was put right may hold NaN. If that matters, the gradients are replaced.
        finite = result if rest.peak is None else jnp.where(jnp.isfinite(result), result, 0)
        saved = call.like_queries(finite), call.like_statistics(statistics)
        found = backward(*saved, call.like_queries(cotangent), _has_bias_gradient(spec, moving))
        gradients = list(to_arrays(found))
        if spec.sink is not None and spec.sink + 3 in moving:
            sink, place = arrays[spec.sink + 3], moving.index(spec.sink + 3)
            weight = jnp.exp(self._sink(arrays, rest) - statistics[..., None])
            rows = -weight * (cotangent.astype(_F32) * finite.astype(_F32)).sum(-1, keepdims=True)
            shared = tuple(axis for axis, size in enumerate(sink.shape) if size == 1)
            gradients[place] += rows.sum(shared, keepdims=True).astype(sink.dtype)
        return gradients

    def _sink(self, arrays: Arrays, rest: Rest) -> jax.Array:
        """Its logit, on the footing of those in the kernel."""
        sink = arrays[3:][self.spec.sink or 0].astype(_F32)
        return jnp.minimum(sink if rest.peak is None else sink - rest.peak, _HIGHEST_SINK)


def _traced_call(call: Call, operands: Operands, rest: Rest) -> tuple[jax.Array, jax.Array, Any]:
    """The result, the statistics and the backward pass, from the leaves of a call's pullback.

    JAX gives out the statistics in 16 bits only, and has no backward call of its own.
    """
    options = {"mask": rest.mask, "key_value_seq_lengths": rest.lengths, **call.options}
    own, pullback = jax.vjp(functools.partial(_attend, **options), *operands)
    leaves, structure = jax.tree.flatten(pullback)
    at_result = [i for i, x in enumerate(leaves) if x is own]
    at_statistics = [i for i, x in enumerate(leaves) if x.ndim == 3 and x.dtype == _F32]
    if len(at_result) != 1 or len(at_statistics) != 1:
        raise NotImplementedError("this JAX saves other arrays for the backward kernel")

    def backward(result: Any, statistics: Any, cotangent: Any, has_bias_gradient: bool) -> Operands:
        # With the forward pass's own results in their places, the traced call is dropped.
        leaves[at_result[0]], leaves[at_statistics[0]] = result, statistics
        graph, rebuild = trace(jax.tree.unflatten(structure, leaves), [cotangent])
        run = bind if has_bias_gradient else _without_bias_gradient
        found = Operands(*rebuild(replay(graph, [cotangent], run)))
        if rest.lengths is not None:  # cuDNN need not write those of the padding.
            is_real = jnp.arange(found.keys.shape[1], dtype=np.int32)[None] < rest.lengths[:, None]
            keys, values = (jnp.where(is_real[..., None, None], x, 0) for x in found[1:3])
            found = found._replace(keys=keys, values=values)
        return found

    return own, leaves[at_statistics[0]], backward


def _without_bias_gradient(node: Node, operands: list[Any]) -> Sequence[Any]:
    """Runs a step of JAX's backward pass, which asks the kernel for the gradient of any bias.

    JAX 0.10 does so for a mask too. That takes a workspace as large as the scores.
    """
    if node.params.get("variadic_args") != (True, True):  # Whether it has a bias, and a gradient.
        return bind(node, operands)
    gradients = bind(node, operands, variadic_args=(True, False))
    return [*gradients, jnp.zeros_like(operands[3])]


def _attend(*arrays: Any, **options: Any) -> jax.Array:
    return jax.nn.dot_product_attention(*arrays, **options, implementation="cudnn")
