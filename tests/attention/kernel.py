"""A stand-in for cuDNN's kernels, with which the CPU runs all that mpjax puts around them.

It saves what they save, computes its gradients from that alone, and insists on their limits.
"""

import contextlib
import functools

import jax
import jax.numpy as jnp
import pytest

from mpjax._ops import thresholds
from mpjax._ops.attention import cudnn, cudnn_call, lowering

F32 = jnp.float32


@contextlib.contextmanager
def on_the_cpu():
    """Yields a list that gets the queries' shape and the options of each call that is traced."""
    calls = []

    def attend(q, k, v, bias=None, mask=None, key_value_seq_lengths=None, **options):
        lengths = key_value_seq_lengths
        given = {"bias": bias, "mask": mask, "lengths": lengths, **options}
        calls.append((q.shape, {name: x for name, x in given.items() if x is not None}))
        if mask is not None:
            assert bias is None
            lowest = -(2.0**41) if q.dtype == jnp.bfloat16 else -(2.0**15)
            bias = jnp.where(mask, 0, lowest).astype(q.dtype)
        _check_limits(q, k, v, bias, options)
        return _kernel(tuple(options.items()), mask is None, q, k, v, bias, lengths)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cudnn, "_attend", attend)
        patch.setattr(cudnn_call, "_takes_a_window_beside_a_bias", lambda: True)
        patch.setattr(lowering, "takes_cudnn", lambda spec, *_: not cudnn._unsupported(spec))
        yield calls


def _check_limits(q, k, v, bias, options):
    batch, rows, heads, depth = q.shape
    assert k.shape == v.shape and k.shape[::3] == (batch, depth) and heads % k.shape[2] == 0
    assert depth % 8 == 0 and max(batch, heads) <= thresholds.CUDNN_BATCH
    assert rows % 2 == k.shape[1] % 2 == 0
    assert "local_window_size" not in options or (options["is_causal"] and rows <= k.shape[1])
    if bias is not None:
        assert bias.shape[0] in (1, batch) and bias.shape[1] in (1, heads)
        assert bias.shape[2:] == (rows, k.shape[1]) and bias.dtype == q.dtype
        assert k.shape[1] % 128 != 64


def _for_each_head(x, q):
    return jnp.repeat(x.astype(F32), q.shape[2] // x.shape[2], 2)


def _logits(options, q, k, bias, lengths):
    logits = jnp.einsum("bqhd,bkhd->bhqk", q.astype(F32), _for_each_head(k, q)) * options["scale"]
    behind = jnp.arange(q.shape[1])[:, None] - jnp.arange(k.shape[1])
    is_seen = (behind >= 0) | (not options["is_causal"])
    is_seen &= behind <= options.get("local_window_size", q.shape[1:])[0]
    if lengths is not None:
        is_seen &= jnp.arange(k.shape[1]) < lengths[:, None, None, None]
    if bias is not None:  # cuDNN gives NaN for a row that a mask leaves no key.
        is_seen &= (is_seen & (bias > -3e4)).any(-1, keepdims=True)
        logits += bias.astype(F32)
    return jnp.where(is_seen, logits, -jnp.inf)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _kernel(options, has_bias_gradient, *arrays):
    return _forward(options, has_bias_gradient, *arrays)[0]


def _forward(options, _, q, k, v, bias, lengths):
    logits = _logits(dict(options), q, k, bias, lengths)
    statistics = jax.nn.logsumexp(logits, -1)
    weights = jnp.exp(logits - statistics[..., None])
    result = jnp.einsum("bhqk,bkhd->bqhd", weights, _for_each_head(v, q)).astype(q.dtype)
    return result, (q, k, v, bias, lengths, statistics, result)


def _backward(options, has_bias_gradient, saved, cotangent):
    q, k, v, bias, lengths, statistics, result = saved
    options, cotangent = dict(options), cotangent.astype(F32)
    weights = jnp.exp(_logits(options, q, k, bias, lengths) - statistics[..., None])
    mean = jnp.einsum("bqhd,bqhd->bhq", cotangent, result.astype(F32))[..., None]
    of_logits = weights * (jnp.einsum("bqhd,bkhd->bhqk", cotangent, _for_each_head(v, q)) - mean)
    dq = jnp.einsum("bhqk,bkhd->bqhd", of_logits, _for_each_head(k, q)) * options["scale"]
    dk = jnp.einsum("bhqk,bqhd->bkhd", of_logits, q.astype(F32)) * options["scale"]
    dv = jnp.einsum("bhqk,bqhd->bkhd", weights, cotangent)
    dk, dv = (x.reshape(*k.shape[:3], -1, k.shape[3]).sum(3) for x in (dk, dv))
    if lengths is not None:  # It need not write the padding's.
        is_real = (jnp.arange(k.shape[1]) < lengths[:, None])[..., None, None]
        dk, dv = (jnp.where(is_real, x, jnp.nan) for x in (dk, dv))
    of_bias = None
    if bias is not None and has_bias_gradient:
        shared = tuple(axis for axis in (0, 1) if bias.shape[axis] == 1)
        of_bias = of_logits.sum(shared, keepdims=True).astype(q.dtype)
    return *(x.astype(q.dtype) for x in (dq, dk, dv)), of_bias, None


_kernel.defvjp(_forward, _backward)
