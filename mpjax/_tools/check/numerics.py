"""The checks of matmuls and storage: a computation under a policy against the same in f32."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from mpjax._formats import Precision
from mpjax._formats.devices import runs_natively
from mpjax._formats.precision import ROWS
from mpjax._modules import autocast
from mpjax._optimizer import optimizer, stats
from mpjax._tools.master import master_weights
from mpjax._training import grad

BUDGETS = {precision: row.error for precision, row in ROWS.items() if row.error}


class Outcome(NamedTuple):
    """Relative errors in norm, each of which must lie between `least` and `most`.

    Attributes:
        back_end: What ran it, in words.
        gradients: The worst gradient's error, if any were taken.
        least: A smaller error means that the device has dropped a rounding.
    """

    back_end: str
    values: float
    gradients: float | None
    most: float
    least: float = 0.0

    @property
    def fault(self) -> str | None:
        errors = [each for each in (self.values, self.gradients) if each is not None]
        if not all(each <= self.most for each in errors):
            return "WRONG"
        return "NOT ROUNDED" if min(errors) < self.least else None


def error(actual: Any, expected: Any) -> float:
    """The worst among the leaves. It is NaN if any is."""

    def of_leaf(x: Any, y: Any) -> Any:
        x, y = np.asarray(x, np.float64), np.asarray(y, np.float64)
        return np.linalg.norm((x - y).ravel()) / np.linalg.norm(y.ravel())

    return float(np.max(jax.tree.leaves(jax.tree.map(of_leaf, actual, expected))))


def normal(*shapes: Sequence[int]) -> list[np.ndarray]:
    generator = np.random.default_rng(len(shapes))
    return [generator.standard_normal(shape, np.float32) for shape in shapes]


def both_passes(fn: Callable[..., Any], arrays: Sequence[Any], cotangent: Any) -> tuple[Any, Any]:
    """The result, and the gradients of its sum weighted by `cotangent`."""

    @jax.jit
    def run(cotangent: Any, *arrays: Any) -> tuple[Any, Any]:
        result, pull_back = jax.vjp(fn, *arrays)
        return result, pull_back(cotangent)

    return run(cotangent, *arrays)


def errors(
    ours: Callable[..., Any], reference: Callable[..., Any], arrays: Sequence[Any]
) -> tuple[float, float]:
    """Those of the result and of the gradients."""
    (cotangent,) = normal(jax.eval_shape(reference, *arrays).shape)
    with jax.default_matmul_precision("highest"):
        result, gradients = both_passes(reference, arrays, cotangent)
    our_result, our_gradients = both_passes(ours, arrays, cotangent)
    return error(our_result, result), error(our_gradients, gradients)


def matmul(precision: Precision, far: int = 0) -> Outcome:
    """Checks a layer token by token against NumPy, so that the device's own f32 is checked too.

    With `far` at 1, the tokens, weights and cotangents are far outside f16's range.
    """
    x, w, cotangent = normal((256, 512), (512, 256), (256, 256))
    sizes = np.logspace(-15 * far, 15 * far, len(x), dtype=np.float32)[:, None]
    x, w, cotangent = x * sizes, w * 1e-10**far, cotangent / sizes * 1e8**far
    result, (of_x, of_w) = both_passes(autocast(jnp.matmul, f"{precision}/f32"), (x, w), cotangent)
    values = error(result / sizes, x @ w / sizes)
    gradients = error((of_x * sizes, of_w), (cotangent @ w.T * sizes, x.T @ cotangent))
    return _outcome(precision, (values, gradients))


def split_layer(storage: Precision) -> Outcome:
    """Checks an f32 layer with a 16-bit weight against f64, on tokens that differ by 1e6.

    Tensor cores may truncate their sums, so it also says how true f32 compares on this device.
    """
    x, w, cotangent = normal((1024, 1024), (1024, 256), (1024, 256))
    sizes = np.logspace(-3, 3, len(x), dtype=np.float32)[:, None]
    x, w, cotangent = x * sizes, w.astype(storage.jax_dtype), cotangent / sizes
    policy, exact = f"f32/{storage}/f32", w.astype(np.float64)
    state = optimizer(optax.sgd(1.0), policy, loss_scale=False).init(w)

    def measured(layer: Callable[..., jax.Array]) -> tuple[tuple[float, float], str]:
        def loss_fn(x: jax.Array, w: jax.Array, cotangent: jax.Array) -> Any:
            return ((result := layer(x, w)) * cotangent).sum(), result

        lowered = jax.jit(grad(loss_fn, state, (0, 1), has_aux=True)).lower(x, w, cotangent)
        (of_x, of_w), result = lowered.compile()(x, w, cotangent)
        wanted = cotangent @ exact.T * sizes, x.T.astype(np.float64) @ cotangent
        found = error(result / sizes, x @ exact / sizes), error((of_x * sizes, of_w), wanted)
        return found, lowered.as_text()

    ours, program = measured(autocast(jnp.matmul, policy))
    plain, _ = measured(functools.partial(jnp.matmul, precision="highest"))
    is_split = re.search(rf"dot_general.*x{storage}>", program)
    ratio = max(np.divide(ours, plain))
    back_end = f"{storage if is_split else 'f32'}, {ratio:.1f}x f32's error"
    return Outcome(back_end, *ours, BUDGETS[Precision.FP32][1])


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


def saved_activations() -> Outcome:
    def mlp(x: jax.Array, up: jax.Array, down: jax.Array) -> jax.Array:
        return jax.nn.gelu(x @ up / 16) @ down

    arrays = normal((256, 256), (256, 512), (512, 256))
    return Outcome("8-bit codes", *errors(autocast(mlp, "bf16/f32,saved=int8"), mlp, arrays), 3e-2)


def small_updates(storage: Precision, rounding: str) -> Outcome:
    """Each update is far below a weight's last place, so plain rounding would lose them all."""
    steps, rate = 256, 2.0**-14
    tx = optimizer(optax.sgd(rate), f"f32/{storage},rounding={rounding}", loss_scale=False)

    def step(_: Any, carry: Any) -> Any:
        weights, state = carry
        updates, state = tx.update(-jnp.ones(weights.shape), state, weights)
        return optax.apply_updates(weights, updates), state

    @jax.jit
    def train(weights: jax.Array) -> jax.Array:
        return master_weights(*lax.fori_loop(0, steps, step, (weights, tx.init(weights))))

    moved = np.float64(train(jnp.ones((256, 256), storage.jax_dtype))) - 1
    return Outcome(rounding, error(moved.mean(), steps * rate), None, 2e-2)


def overflow() -> Outcome:
    """A step whose gradient overflows f16 halves the loss scale, and leaves the weights alone."""
    tx = optimizer(optax.sgd(1.0), "f16/f32")

    def layer(x: jax.Array, w: jax.Array) -> jax.Array:
        """A model's own f16, which only the loss scale guards."""
        return (x.astype(jnp.float16) @ w.astype(jnp.float16)).astype(jnp.float32)

    @jax.jit
    def step(x: jax.Array, w: jax.Array) -> tuple[jax.Array, jax.Array]:
        state = tx.init(w)
        gradient = grad(lambda w: 4 * layer(x, w).sum(), state)(w)
        updates, new_state = tx.update(gradient, state, w)
        return optax.apply_updates(w, updates), stats(new_state).scale / stats(state).scale

    x, w = normal((64, 64), (64, 64))
    return Outcome("loss scale", error(step(x, w), (w, 0.5)), None, 0.0)
