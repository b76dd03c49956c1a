"""The checks of each precision's matmuls."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mpjax._formats import Precision
from mpjax._formats.devices import runs_natively
from mpjax._formats.precision import ROWS
from mpjax._modules import autocast
from mpjax._tools.check.comparison import Outcome, both_passes, error, errors, normal

BUDGETS = {precision: row.error for precision, row in ROWS.items() if row.error}


def matmul(precision: Precision) -> Outcome:
    """NumPy is the reference, so that the device's own f32 is checked too."""
    x, w, cotangent = normal((256, 512), (512, 256), (256, 256))
    result, gradients = both_passes(autocast(jnp.matmul, f"{precision}/f32"), (x, w), cotangent)
    expected = cotangent @ w.T, x.T @ cotangent
    return _outcome(precision, (error(result, x @ w), error(gradients, expected)))


def far_range() -> Outcome:
    """An f16 layer on tokens, weights and cotangents far outside f16's range, token by token."""
    x, w, cotangent = normal((256, 512), (512, 256), (256, 256))
    sizes = np.logspace(-15, 15, len(x), dtype=np.float32)[:, None]
    x, w, cotangent = x * sizes, w * np.float32(1e-10), cotangent / sizes * np.float32(1e8)
    result, (of_x, of_w) = both_passes(autocast(jnp.matmul, "f16/f32"), (x, w), cotangent)
    values = error(result / sizes, x @ w / sizes)
    gradients = error((of_x * sizes, of_w), (cotangent @ w.T * sizes, x.T @ cotangent))
    return _outcome(Precision.FP16, (values, gradients))


def convolution(precision: Precision) -> Outcome:
    convolve = functools.partial(lax.conv, window_strides=(1, 1), padding="SAME")
    arrays = normal((4, 32, 16, 16), (32, 32, 3, 3))
    return _outcome(precision, errors(autocast(convolve, f"{precision}/f32"), convolve, arrays))


def long_sum(precision: Precision) -> Outcome:
    """Every format holds zeros and ones, and only a wide sum counts this many of them.

    It is a weight's gradient, whose operands no format rotates.
    """
    x, cotangent = ((each > -1.5).astype(np.float32) for each in normal((2**15, 32), (2**15, 32)))
    layer = autocast(jnp.matmul, f"{precision}/f32")
    gradient = jax.grad(lambda w, x, cotangent: (layer(x, w) * cotangent).sum())
    counts = jax.jit(gradient)(np.ones((32, 32), np.float32), x, cotangent)
    return Outcome(_back_end(precision), error(counts, x.T @ cotangent), None, 1e-5)


def _outcome(precision: Precision, found: tuple[float, float]) -> Outcome:
    least, most = BUDGETS[precision]
    if precision is Precision.TF32 and jax.default_backend() == "tpu":
        least = 0.0  # Its three bf16 passes are more precise.
    return Outcome(_back_end(precision), *found, most, least)


def _back_end(precision: Precision) -> str:
    return "native" if runs_natively(precision) else "emulated"
