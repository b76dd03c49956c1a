"""A stand-in for cuDNN's two kernels, which a CPU runs below JAX's own wrapper.

It rounds where they round, computes its gradients from what they save, insists on their limits,
and has their reported faults. As in them, a bias is added, and only flags and lengths select.
"""

import contextlib
import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import pytest
from jax import lax
from jax._src.cudnn import fused_attention_stablehlo as wrapper
from jax.interpreters import mlir

from mpjax._ops import thresholds
from mpjax._ops.attention import cudnn, cudnn_call, lowering

F32 = jnp.float32
VERSION = 92401


class Call(NamedTuple):
    """A call that was lowered.

    Attributes:
        options: Which of "causal", "window", "lengths", "bias" and "bias gradient" it has.
    """

    queries: tuple[int, ...]
    keys: tuple[int, ...]
    dtype: Any
    options: set[str]


@contextlib.contextmanager
def on_the_cpu():
    """Yields a list that gets each `Call`."""
    calls = []
    kernels = {
        wrapper._dot_product_attention_fwd_p: _forward,
        wrapper._dot_product_attention_bwd_p: _backward,
    }
    for primitive, kernel in kernels.items():
        rule = mlir.lower_fun(functools.partial(_launch, kernel, calls))
        mlir.register_lowering(primitive, rule, platform="cpu")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(wrapper, "check_cudnn_version", lambda: VERSION)
        patch.setattr(cudnn, "is_installed", lambda: True)
        patch.setattr(cudnn_call, "version", lambda: VERSION)
        patch.setattr(lowering, "takes_cudnn", lambda *args: cudnn.refusal(*args[:2]) is None)
        yield calls


def _launch(kernel, calls, q, k, v, bias, _, lengths, *rest, variadic_args, mask_type, **params):
    window, saved = params["sliding_window_length"], rest[4:]
    flags = {
        "causal": "CAUSAL" in mask_type.name,
        "window": window,
        "lengths": "PADDING" in mask_type.name,
        "bias": variadic_args[0],
        "bias gradient": variadic_args[1] and saved,
    }
    options = {name for name, is_set in flags.items() if is_set}
    calls.append(Call(q.shape, k.shape, q.dtype, options))
    _check_limits(q, k, v, bias, options)

    behind = jnp.arange(q.shape[1])[:, None] - jnp.arange(k.shape[1])
    is_seen = ((behind >= 0) | ("causal" not in options)) & (behind < (window or q.shape[1]))
    is_real = jnp.arange(k.shape[1]) < (lengths[:, None] if "lengths" in options else jnp.inf)
    logits = _product("bqhd,bkhd->bhqk", q, _for_each_head(k, q)) * params["scale"]
    logits += bias.astype(F32) if "bias" in options else 0
    logits = jnp.where(is_seen & is_real.reshape(-1, 1, 1, k.shape[1]), logits, -jnp.inf)
    results = kernel(logits, q, k, v, bias, is_real, options, params["scale"], *saved)
    return results if params.get("is_training", True) else results[:1]


def _check_limits(q, k, v, bias, options):
    batch, rows, heads, depth = q.shape
    assert k.shape == v.shape and depth % 8 == 0 and max(batch, heads) <= thresholds.CUDNN_BATCH
    assert "window" not in options or ("causal" in options and rows <= k.shape[1])
    if "bias" in options:
        assert bias.shape[0] in (1, batch) and bias.shape[1] in (1, heads)
        assert bias.shape[2:] == (rows, k.shape[1]) and bias.dtype == q.dtype


def _product(spec, x, y):
    return jnp.einsum(spec, x.astype(F32), y.astype(F32), precision="highest")


def _for_each_head(x, q):
    return jnp.repeat(x, q.shape[2] // x.shape[2], 2)


def _forward(logits, q, k, v, bias, is_real, options, scale):
    peak = logits.max(-1, keepdims=True)
    if "bias" in options:  # A row that a mask leaves no key is NaN.
        has_key = ((logits > -jnp.inf) & (bias > -3e4)).any(-1, keepdims=True)
        peak = jnp.where(has_key, peak, jnp.nan)
    terms = jnp.exp(logits - peak)
    total = terms.sum(-1, keepdims=True)
    result = _product("bhqk,bkhd->bhqd", terms.astype(q.dtype), _for_each_head(v, q)) / total
    return [result.swapaxes(1, 2).astype(q.dtype), (peak + jnp.log(total))[..., 0]]


def _backward(logits, q, k, v, bias, is_real, options, scale, statistics, result, cotangent):
    weights = jnp.exp(logits - statistics[..., None])
    mean = _product("bqhd,bqhd->bhq", cotangent, result)[..., None]
    of_logits = weights * (_product("bqhd,bkhd->bhqk", cotangent, _for_each_head(v, q)) - mean)
    of_scores = (of_logits * scale).astype(q.dtype)
    dq = _product("bhqk,bkhd->bqhd", of_scores, _for_each_head(k, q))
    dk = _product("bhqk,bqhd->bkhd", of_scores, q)
    dv = _product("bhqk,bqhd->bkhd", weights.astype(q.dtype), cotangent)
    hides_tail = "causal" in options and "bias" not in options and q.shape[1] <= k.shape[1]
    if k.shape[1] % 128 == 64 and not hides_tail:  # Hopper scores 64 more keys as zero.
        dq = jnp.where(lax.exp(-statistics).swapaxes(1, 2)[..., None] < jnp.inf, dq, jnp.nan)
    # It need not write the padding's.
    dk, dv = (
        jnp.where(is_real[..., None, None], x.reshape(*k.shape[:3], -1, k.shape[3]).sum(3), jnp.nan)
        for x in (dk, dv)
    )
    gradients = [dq, dk, dv]
    if "bias gradient" in options:
        shared = tuple(axis for axis in (0, 1) if bias.shape[axis] == 1)
        gradients.append(of_logits.sum(shared, keepdims=True))
    return [x.astype(q.dtype) for x in gradients]
