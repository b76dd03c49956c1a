import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mpjax
from tests.architectures.cases import INPUTS, arguments, loss_of, run
from tests.architectures.work import EXEMPT, matmul_work
from tests.marks import slow_but

LOSS_SCALE = 256.0
ERROR_BUDGETS = {"f16": 0.01, "bf16": 0.04}


@functools.cache
def trace(architecture, matmul_precision=None, **precision):
    """The forward pass, and the forward and backward passes together."""
    loss = jax.jit(loss_of(architecture, **precision))
    both = jax.jit(jax.value_and_grad(lambda *args: LOSS_SCALE * loss(*args)))
    with jax.default_matmul_precision(matmul_precision):
        return loss.trace(*arguments(architecture)), both.trace(*arguments(architecture))


@pytest.fixture(autouse=True)
def default_precision():
    """A matmul with a precision is exempt from the counts, so none may get one from a setting."""
    with jax.default_matmul_precision(None):
        yield


@functools.cache
def gradient(architecture, **precision):
    _, grads = run(trace(architecture, **precision)[1], *arguments(architecture))
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(grads)]).astype(np.float64)


def gradient_error(architecture, **precision):
    true_f32 = {} if jax.default_backend() == "cpu" else {"matmul_precision": "highest"}
    exact = gradient(architecture, **true_f32)
    return np.linalg.norm(gradient(architecture, **precision) - exact) / np.linalg.norm(exact)


@functools.cache
def work_by_pass(architecture, **precision):
    traces = trace(architecture, **precision)
    forward, both = (matmul_work(traced, exempt=not precision) for traced in traces)
    return {"forward": forward, "backward": both - forward}


def narrow_shares(architecture, compute, **precision):
    """What may stay wide is read from the f32 program, so that mpjax cannot excuse itself."""
    plain = work_by_pass(architecture)
    return {
        name: work[compute] / (work.total() - plain[name][EXEMPT])
        for name, work in work_by_pass(architecture, **precision).items()
    }


@pytest.mark.thorough
@pytest.mark.parametrize("compute", ["f16", pytest.param("bf16", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "architecture",
    slow_but(list(INPUTS)[::2], INPUTS),
    ids=lambda architecture: architecture.__name__,
)
def test_matmuls_are_narrow_and_gradients_right(architecture, compute):
    policy = mpjax.get_policy(f"{compute}/f32")
    shares = narrow_shares(architecture, compute, policy=policy)
    assert min(shares.values()) >= 0.99, shares
    assert max(shares.values()) <= 1, "a product that should stay wide was narrowed"

    error = gradient_error(architecture, policy=policy)
    assert error > 0
    if not error <= ERROR_BUDGETS[compute]:  # Then the model has to be an ill-conditioned one.
        assert error <= gradient_error(architecture, dtype=policy.compute_dtype)


def test_work_is_counted_through_loops_calls_and_convolutions():
    def program(x, image):
        x, _ = jax.lax.scan(lambda x, _: (jax.jit(jnp.matmul)(x, x), None), x, length=5)
        narrow = x.astype(jnp.float16)
        features = jax.lax.conv(image, jnp.ones((7, 2, 3, 3), image.dtype), (1, 1), "VALID")
        return narrow[:3] @ narrow, jnp.dot(x, x, precision="highest"), x[:, :1] @ x[:1], features

    traced = jax.jit(program).trace(jnp.ones((4, 4)), jnp.ones((1, 2, 5, 5), jnp.bfloat16))
    assert matmul_work(traced, exempt=True) == {
        "f32": 5 * 4 * 4 * 4,
        "f16": 3 * 4 * 4,
        "bf16": (7 * 3 * 3) * (2 * 3 * 3),
        EXEMPT: 4 * 4 * 4,
    }
