"""Which values are rounded, for each kind of program that a local rule would get wrong."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import mpjax
from tests.autocast.checks import AROUND, W, X, error, matmuls, normal, strict
from tests.zoo.hosts import Model

KEY = jax.random.key(0)


def narrow(fn, policy="bf16/f32"):
    return strict(mpjax.autocast(fn, policy))


def written_softmax(s, shift=lambda s: s.max(-1, keepdims=True), total=lambda x: x):
    e = jnp.exp(s - shift(s))
    return e / total(e.sum(-1, keepdims=True))


SOFTMAXES = {
    "JAX's": jax.nn.softmax,
    "written": written_softmax,
    "reciprocal": lambda s: (e := jnp.exp(s)) * (1 / e.sum(-1)[:, None]),
    "log_softmax": lambda s: jnp.exp(jax.nn.log_softmax(s)),
    "masked": lambda s: jax.nn.softmax(s, where=np.arange(32) < 30),
}


@pytest.mark.parametrize(("policy", "gap"), [("bf16/f32", 10.5), ("f16/f32", 10.5)])
@pytest.mark.parametrize("form", SOFTMAXES)
def test_the_gradient_of_a_peaked_softmax(form, policy, gap):
    def fn(s, v):
        return 1024 * (SOFTMAXES[form](s) @ v).sum()

    s, v = np.float32([[gap] + [0] * 31]), jnp.ones((32, 32)).at[0].set(2) / 32
    assert error(strict(jax.grad(mpjax.autocast(fn, policy)))(s, v), jax.grad(fn)(s, v)) < 0.02


def centred(h):
    return h - h.mean(-1, keepdims=True)


def inverse_deviation(h):
    return lax.rsqrt(h.var(-1, keepdims=True) + 1e-5)


NEAR_MISSES = {
    "a fixed denominator": lambda s: written_softmax(s, total=lax.stop_gradient),
    "a fixed numerator": lambda s: lax.stop_gradient(jnp.exp(s)) / jnp.exp(s).sum(-1)[:, None],
    "a shift along the other axis": lambda s: written_softmax(s, lambda s: s.max(0, keepdims=True)),
    "a sum along the other axis": lambda s: (e := jnp.exp(s)) / e.sum(0)[:, None],
    "one more in the denominator": lambda s: written_softmax(s, total=lambda x: x + 1),
    "a norm with a fixed factor": lambda s: centred(s) * lax.stop_gradient(inverse_deviation(s)),
    "a norm with a fixed mean": lambda s: (s - lax.stop_gradient(s.mean())) * inverse_deviation(s),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_what_is_nearly_a_pattern_keeps_its_own_derivative(name):
    def fn(s, v):
        return ((NEAR_MISSES[name](s) @ v) * X[:32]).sum()

    s, v = normal(32, 32, seed=3), W
    assert error(strict(jax.grad(mpjax.autocast(fn, "bf16/f32")))(s, v), jax.grad(fn)(s, v)) < 0.01


@pytest.mark.parametrize(
    "norm",
    [
        lambda h: h * inverse_deviation(h) - h.mean(-1, keepdims=True) * inverse_deviation(h),
        lambda h: centred(h * inverse_deviation(h)),
        lambda h: centred(h) / h.std(-1, keepdims=True),
        lambda h: (h - 100) * lax.rsqrt(((h - 100) ** 2).mean(-1, keepdims=True)),
        lambda h: h - 100,
    ],
)
@pytest.mark.parametrize("offset_from", ["stream", "matmul"])
def test_an_offset_cancels_before_anything_is_rounded(norm, offset_from):
    def fn(x, w):
        h = 100 + x + jnp.tanh(x) @ w
        if offset_from == "matmul":
            h = x.at[:, 0].set(1) @ w.at[0].set(100)
        return norm(h) @ w

    def step(fn):
        return strict(lambda x, w: (fn(x, w), jax.grad(lambda x: (fn(x, w) * X).sum())(x)))(X, W)

    result, gradient = map(error, step(mpjax.autocast(fn, "bf16/f32")), step(fn))
    assert result < 0.01
    assert gradient < 0.01


@pytest.mark.parametrize("unroll", [False, True])
def test_small_steps_add_up_past_a_relu_in_both_passes(unroll):
    def step(u, k):
        u = jax.nn.relu(u)
        return u + 1e-3 * lax.conv(u, k, (1,), "SAME")

    def decay(u, k):
        if not unroll:
            return lax.scan(lambda u, _: (step(u, k), None), u, length=8)[0]
        for _ in range(8):
            u = step(u, k)
        return u

    u, k = jnp.ones((1, 32, 16)), -jnp.eye(32)[..., None]
    fn = mpjax.autocast(decay, "bf16/f32")
    for values in strict(lambda u: (fn(u, k), jax.grad(lambda u: fn(u, k).sum())(u)))(u):
        np.testing.assert_allclose(1 - values, 1 - 0.999**8, rtol=0.01)


def block(x, w):
    h = x + x @ w
    h = h * lax.rsqrt((h * h).mean(-1, keepdims=True) + 1e-6) * jnp.linspace(0.5, 1.5, 32)
    return jax.nn.gelu(h @ w + 0.5) @ w


@pytest.mark.thorough
@pytest.mark.parametrize("rows", [1, 31])
def test_a_row_and_its_gradient_do_not_depend_on_the_batch_size(rows):
    fn = mpjax.autocast(block, "bf16/f32")
    both = strict(lambda x: (fn(x, W), jax.grad(lambda x: jnp.sin(fn(x, W)).sum())(x)))
    for few, all_rows in zip(both(X[:rows]), both(X), strict=True):
        assert error(few, all_rows[:rows]) < 3e-4


@pytest.mark.parametrize("around", AROUND)
def test_a_container_at_any_step_changes_no_rounding(around):
    def chain(call):
        def fn(x, w):
            h = call(lambda x: x @ w)(x)
            return call(lambda h: h @ w)(call(jax.nn.gelu)(h) + x)

        return narrow(fn)(X, W)

    assert error(chain(AROUND[around]), chain(lambda f: f)) < 1e-6


@pytest.mark.thorough
def test_an_eager_call_rounds_what_a_compiled_one_does():
    assert error(mpjax.autocast(block, "bf16/f32")(X, W), narrow(block)(X, W)) < 3e-4


@pytest.mark.parametrize("around", AROUND)
@pytest.mark.parametrize("cap", [lambda z: z, lambda z: 300 * jnp.tanh(z / 300)])
def test_logits_keep_their_digits(around, cap):
    def fn(h, e):
        weights = jax.nn.softmax(cap(AROUND[around](lambda h: h @ e)(h)))
        return weights @ jnp.eye(32)

    e = jnp.zeros((32, 32)).at[0].set(-96).at[1].set(jnp.arange(32) / 32)  # Exact in bf16.
    assert error(narrow(fn)(jnp.ones((4, 32)), e), fn(jnp.ones((4, 32)), e)) < 4e-3


def test_attention_logits_beyond_f16_are_finite():
    q, k, v = (normal(1, 64, 1, 64, seed=seed) for seed in range(3))
    q[..., :4], k[..., :4] = 128, 160
    fn = jax.nn.dot_product_attention
    assert error(narrow(fn, "f16/f32")(q, k, v), fn(q, k, v)) < 0.02


SMOOTH = np.sin(np.linspace(0, 3, 1024, dtype=np.float32)).reshape(32, 32)


@pytest.mark.parametrize(
    "fn",
    [
        lambda u: jnp.convolve(u.ravel(), jnp.array([1.0, -2.0, 1.0]), "valid"),
        lambda u: jax.scipy.signal.convolve2d(u, jnp.full((11, 11), 1 / 121), "valid"),
        lambda u: lax.conv_general_dilated(
            u[None], jnp.ones((32, 1, 17)), (1,), "SAME", feature_group_count=32
        ),
        lambda u: u[:, :3] @ W[:3, :3],
        lambda u: u @ jnp.hanning(32),
        lambda u: jnp.vdot(u, u),
        lambda u: u @ jnp.arange(1000, 2024).reshape(32, 32),
        lambda u: (u * 9999).astype(int).astype(float).T @ u,
    ],
)
def test_arithmetic_that_happens_to_be_a_matmul_stays_wide(fn):
    assert error(narrow(fn)(SMOOTH), fn(SMOOTH)) < 1e-5


def dtypes_under_wrap(fn, policy="bf16/f32"):
    variables = jax.eval_shape(Model(fn).init, KEY, X)
    return matmuls(mpjax.wrap(Model(fn), policy).apply, variables, X)


def test_under_wrap_a_matmul_needs_a_weight_or_two_operands_from_layers():
    assert dtypes_under_wrap(lambda x: nn.Dense(32)(x) @ W) == {"bf16": 1, "f32": 1}
    assert dtypes_under_wrap(lambda x: (x @ x.T) @ nn.Dense(32)(x)) == {"bf16": 1, "f32": 2}
    assert dtypes_under_wrap(lambda x: nn.Dense(32)(x) @ nn.Dense(32)(x).T) == {"bf16": 3}
    assert dtypes_under_wrap(lambda x: nn.softmax(nn.Dense(32)(x)) @ W) == {"bf16": 1, "f32": 1}
    assert dtypes_under_wrap(lambda x: nn.softmax(nn.Dense(32)(x) @ x.T) @ x) == {"bf16": 3}


@pytest.mark.parametrize("policy", ["bf16/f32", "fp8/f32"])
@pytest.mark.parametrize(
    "choose",
    [
        lambda z: lax.top_k(jax.nn.softmax(z), 4)[1],
        lambda z: jax.checkpoint(jax.nn.sigmoid)(z).argsort()[:, -4:],
        lambda z: (1 - 2 * z).argmin(-1),
    ],
)
def test_a_small_matmul_that_chooses_gives_the_same_choices(choose, policy):
    def fn(x, w):
        return choose(x @ w)

    x = normal(2048, 32, seed=5)
    np.testing.assert_array_equal(narrow(fn, policy)(x, W), fn(x, W))


def test_a_large_head_stays_narrow_before_an_argmax():
    fn = mpjax.autocast(lambda x, w: (x @ w).argmax(-1), "bf16/f32")
    assert matmuls(fn, X[:1], normal(32, 2048)) == {"bf16": 1}


def test_off_changes_no_dtype():
    x = jnp.ones((2, 32), jnp.bfloat16)
    assert mpjax.autocast(lambda x: x + 1, "off")(x).dtype == x.dtype
    assert mpjax.wrap(Model(jnp.tanh), "off").apply({}, x).dtype == x.dtype
