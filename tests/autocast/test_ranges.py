"""Nothing between the matmuls overflows, underflows or stalls where f32 would not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mpjax
from tests.autocast.checks import BUDGET, W, X, error, normal

both = pytest.mark.parametrize("policy", BUDGET)
PROBE = normal(48, 32, seed=7)


def assert_follows_f32(fn, policy, *args, budget=None):
    def step(fn):
        return jax.jit(lambda *a: (fn(*a), jax.grad(lambda *a: (fn(*a) * PROBE).sum(), (0, 1))(*a)))

    (result, grads), expected = step(mpjax.autocast(fn, policy))(*args), step(fn)(*args)
    assert error(result, expected[0]) < (budget or BUDGET[policy])
    for grad, reference in zip(grads, expected[1], strict=True):
        assert error(grad, reference) < (budget or BUDGET[policy])


def rms_norm(x):
    return x / jnp.sqrt((x**2).mean(-1, keepdims=True) + 1e-8)


def layer_norm(x):
    x = x - x.mean(-1, keepdims=True)
    return x * jax.lax.rsqrt((x**2).mean(-1, keepdims=True) + 1e-8)


def written_softmax(x):
    e = jnp.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


@pytest.mark.thorough
@both
@pytest.mark.parametrize("softmax", [jax.nn.softmax, written_softmax])
@pytest.mark.parametrize("fill", [-1e9, np.finfo(np.float32).min])
def test_a_fully_masked_row(policy, softmax, fill):
    mask = np.tri(48, k=-1, dtype=np.float32)

    def attention(x, w):
        q = x @ w
        return softmax(q @ x.T / 8 + (1 - mask) * fill) @ q

    assert_follows_f32(attention, policy, X, W)


@both
def test_a_softmax_that_is_not_only_multiplied_keeps_its_small_values(policy):
    def fn(x, w):
        p = jax.nn.softmax(10 * (x @ w))
        return p @ w + jnp.log(p)

    assert_follows_f32(fn, policy, X, W, budget=5 * BUDGET[policy])


def test_a_written_norm_of_large_activations():
    assert_follows_f32(lambda x, w: rms_norm(x @ w) @ w, "f16/f32", 300 * X, W, budget=1e-2)


def test_a_written_norm_of_a_zero_row():
    x = np.concatenate([np.zeros_like(X[:1]), X[1:]])
    assert_follows_f32(lambda x, w: rms_norm(x @ w) @ w, "f16/f32", x, W, budget=1e-2)


@pytest.mark.thorough
@both
@pytest.mark.parametrize(
    ("norm", "offset", "scale"), [(layer_norm, 300, 1), (rms_norm, 0, 1e6), (rms_norm, 0, 0)]
)
def test_a_residual_stream_of_any_magnitude(policy, norm, offset, scale):
    def fn(x, w):
        stream = x * scale + offset
        for _ in range(2):
            stream = stream + jnp.tanh(x @ w) * max(scale, 1)
            x = norm(stream)
        return x @ w

    assert_follows_f32(fn, policy, X, W)


@both
@pytest.mark.parametrize("loop", ["python", "scan"])
def test_small_steps_add_up(policy, loop):
    def fn(x, w):
        def step(x, _):
            return x + 1e-4 * jnp.tanh(x @ w), None

        end = x
        if loop == "scan":
            end, _ = jax.lax.scan(step, x, length=8)
        for _ in range(8 * (loop == "python")):
            end, _ = step(end, None)
        return end - x

    assert error(jax.jit(mpjax.autocast(fn, policy))(X, W), jax.jit(fn)(X, W)) < BUDGET[policy]


@both
def test_long_sums_and_their_gradients_are_exact(policy):
    def fn(x, bias):
        ones = x @ jnp.full((16, 2), 1 / 16) + bias
        scattered = jax.ops.segment_sum(ones[:, 0], jnp.zeros(len(x), int), 1)
        return ones.sum() + scattered[0] + ones[jnp.zeros(70001, int), 0].sum() / 70001

    step = jax.jit(jax.value_and_grad(mpjax.autocast(fn, policy), 1))
    total, grad = step(jnp.ones((70001, 16)), jnp.zeros(2))
    assert total == 3 * 70001 + 1
    np.testing.assert_allclose(grad, [2 * 70001 + 1, 70001], rtol=1e-5)


def test_the_cotangents_of_many_matmuls_are_summed_wide():
    def fn(x):
        shared = x @ jnp.eye(16)
        return sum((shared @ (jnp.eye(16) * scale)).sum() for scale in (256, *[0.5] * 8, -256))

    grad = jax.jit(jax.grad(mpjax.autocast(fn, "bf16/f32")))(jnp.ones((2, 16)))
    np.testing.assert_array_equal(grad, 4)


@pytest.mark.parametrize(
    "angles", [lambda p, f: jnp.einsum("i,j->ij", p, f), lambda p, f: p[:, None] @ f[None]]
)
def test_distant_positions_keep_distinct_angles(angles):
    positions, frequencies = np.float32([8190, 8191]), np.float32([1, 0.1])
    result = jax.jit(mpjax.autocast(angles, "bf16/f32"))(positions, frequencies)
    np.testing.assert_array_equal(result, np.outer(positions, frequencies))


def test_a_squared_error_of_f16_values_is_wide():
    loss = jax.jit(mpjax.autocast(lambda y: (y**2).mean(), "f32/f16"))(jnp.full(4, 300, "float16"))
    assert (loss.dtype, loss) == (jnp.float32, 90000)


@pytest.mark.thorough
@both
def test_a_loss_that_holds_an_input_gradient(policy):
    def energy(x, w):
        return jax.nn.silu(rms_norm(x + jnp.tanh(x @ w)) @ w).sum()

    def penalty(energy):
        return lambda x, w: ((jax.grad(energy)(x, w) - PROBE) ** 2).mean() * 1024

    expected = jax.jit(jax.grad(penalty(energy), 1))(X, W)
    for loss in (penalty(mpjax.autocast(energy, policy)), mpjax.autocast(penalty(energy), policy)):
        assert error(jax.jit(jax.grad(loss, 1))(X, W), expected) < BUDGET[policy]


def test_f64_values_around_an_f32_network_stay_f64(x64):
    def energy(positions, w):
        return ((positions[1:] - positions[:-1]) @ w).sum() + 1e9

    positions = 1e8 + np.arange(6.0).reshape(3, 2) / 8
    result = jax.jit(mpjax.autocast(energy, "f32/f32"))(positions, np.eye(2, dtype=np.float32))
    assert (result.dtype, result) == (jnp.float64, 1e9 + 1)


def test_f64_compute_widens_stored_values(x64):
    fn = mpjax.autocast(lambda x: ((x + 1e-12) - x).sum() + (x @ x.T).sum() * 0, "f64/f16")
    np.testing.assert_allclose(jax.jit(fn)(jnp.ones((1, 2), "float16")), 2e-12, rtol=1e-3)


def test_a_difference_of_large_values_is_taken_before_a_norm_rounds():
    def fn(x, w):
        stream = 100 * X + x @ w
        return rms_norm(stream - 100 * X) @ w + (stream * 0) @ w

    assert_follows_f32(fn, "bf16/f32", X, W)


def test_an_outlier_channel_does_not_blur_the_others_in_an_rms_norm():
    outlier, gain = 3000 * np.eye(32, dtype="f")[0], np.float32([0.1] + [500] * 31)

    def fn(x, w):
        return rms_norm(x + outlier * np.ones_like(X) + jnp.tanh(x @ w)) * gain @ w

    assert error(jax.jit(mpjax.autocast(fn, "bf16/f32"))(X, W), fn(X, W)) < BUDGET["bf16/f32"]


def test_small_cotangents_are_summed_over_a_broadcast_before_they_are_rounded():
    def loss(w):
        return (((X @ w).reshape(48, 1, 32) + jnp.linspace(0, 1, 1000)[:, None]) ** 2).sum() * 5e-9

    assert error(jax.jit(jax.grad(mpjax.autocast(loss, "f16/f32")))(W), jax.grad(loss)(W)) < 3e-3


@both
@pytest.mark.parametrize("extremum", [jnp.max, jnp.min])
def test_the_whole_gradient_passes_through_an_extremum(policy, extremum):
    fn = mpjax.autocast(lambda bias, x, w: extremum(x @ w * W[0] + bias, 0).sum(), policy)
    np.testing.assert_allclose(jax.grad(jax.jit(fn))(X[0], X, W), 1, rtol=1e-6)
