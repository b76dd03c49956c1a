"""Which matmuls go narrow, and what they compute."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import mpjax
from mpjax._formats import devices
from mpjax._ops.matmul.primitive import dot
from tests.autocast.checks import W, X, error, matmul_dtypes, matmuls, normal, rounded
from tests.devices import make_mesh


def matmul(x, w):
    return x @ w


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_both_passes_round_their_operands_and_accumulate_wide(dtype):
    x, w, g = normal(4096, 32), normal(32, 8, seed=1), normal(4096, 8, seed=2)
    fn = mpjax.autocast(matmul, f"{dtype.__name__}/f32")
    result, (dx, dw) = jax.jit(lambda x, w: (fn(x, w), jax.vjp(fn, x, w)[1](g)))(x, w)
    x, w, g = (rounded(a, dtype) for a in (x, w, g))
    assert error(result, x @ w) < 1e-6
    assert error(dx, g @ w.T) < 1e-6
    assert error(dw, x.T @ g) < 1e-5


@pytest.mark.parametrize("tail", [lambda y: y / 2 + 1, jax.nn.log_softmax, jax.nn.softmax])
def test_logits_far_from_zero_are_not_rounded(tail):
    x, w = np.ones((1, 32), "f"), np.pad(np.float32([[-70, -70], [0.125, 0]]), ((0, 30), (0, 0)))
    result = jax.jit(mpjax.autocast(lambda x, w: tail(x @ w), "bf16/f32"))(x, w)
    np.testing.assert_allclose(result, tail(x @ w), rtol=1e-6)


def test_a_weight_gradient_beyond_f16_is_finite():
    fn = mpjax.autocast(lambda w: (jnp.full((4096, 32), 100.0) @ w).sum(), "f16/f32")
    np.testing.assert_array_equal(jax.jit(jax.grad(fn))(jnp.ones((32, 32))), 409600)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, w: (x / np.sqrt(32.0) + np.ones(32, np.float32)) @ w,
        lambda x, w: jnp.dot(x > 0, w),
        lambda x, w: jnp.dot(x, w, precision="default"),
        lambda x, w: jnp.einsum("ti,io->ot", x, w),
        lambda x, w: lax.conv(x.reshape(1, 8, 12, 16), w.reshape(32, 8, 2, 2), (2, 2), "SAME"),
        lambda x, w: lax.conv_transpose(x[None], w.reshape(1, 32, 32), (2,), "SAME"),
        lambda x, w: lax.ragged_dot(x, jnp.stack([w, -w]), jnp.array([40, 8])),
    ],
)
def test_matmuls_are_narrow_forward_and_backward(fn):
    def step(fn):
        return jax.value_and_grad(lambda x, w: (fn(x, w) ** 2).sum(), (0, 1))

    narrow = step(mpjax.autocast(fn, "bf16/f32"))
    assert matmuls(narrow, X, W).keys() == {"bf16"}
    assert error(jax.jit(narrow)(X, W)[1], jax.jit(step(fn))(X, W)[1]) < 1e-2


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, w: jnp.dot(x, w, precision="highest"),
        lambda x, w: jnp.einsum("i,j->ij", x[0], w[0]),
        lambda x, w: x[:, :1] @ w[:1],
        lambda x, w: jnp.linalg.pinv(x),
        lambda x, w: jnp.linalg.lstsq(x, x[:, 0])[0],
        lambda x, w: jax.scipy.linalg.expm(w),
        lambda x, w: jax.scipy.sparse.linalg.cg(lambda v: w @ (w.T @ v) + v, x[0])[0],
        lambda x, w: jnp.abs(jnp.fft.fft(x) @ w),
        lambda x, w: jnp.dot(*[jnp.full((32, 32), 100, "int8")] * 2, preferred_element_type="f"),
        lambda x, w: (x * 999).astype(int) @ (w * 999).astype(int),
    ],
)
def test_these_stay_wide(fn):
    assert error(jax.jit(mpjax.autocast(fn, "bf16/f32"))(X, W), jax.jit(fn)(X, W)) < 1e-6


@pytest.mark.parametrize("policy", ["f16/f32", "tf32/f32"])
def test_a_result_that_its_author_narrowed(policy):
    def fn(x, w):
        y = jnp.dot(x, w, preferred_element_type=jnp.bfloat16)
        return (y + y.astype(jnp.bfloat16)[0]) @ w

    assert error(jax.jit(mpjax.autocast(fn, policy))(X, W), jax.jit(fn)(X, W)) < 1e-2


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, w: lax.conv(x[:0, None], w[:1, None, :3], (1,), "SAME"),
        lambda x, w: jax.nn.softmax(x @ w[:, :0]) @ w[:0],
    ],
)
def test_empty_operands(fn):
    loss = mpjax.autocast(lambda w: fn(X, w).sum(), "bf16/f32")
    np.testing.assert_array_equal(jax.jit(jax.grad(loss))(W), 0)


def test_an_ambient_precision_is_not_taken_for_the_authors():
    with jax.default_matmul_precision("highest"):
        assert matmuls(mpjax.autocast(matmul, "bf16/f32"), X, W) == {"bf16": 1}


@pytest.mark.parametrize(
    ("policy", "ambient", "precision"),
    [
        ("f32/f32", None, "HIGHEST"),
        ("f32/f32", "bfloat16", "HIGHEST"),
        ("off", None, "DEFAULT"),
        ("off", "high", "HIGH"),
    ],
)
def test_f32_is_true_f32_and_off_leaves_jax_alone(policy, ambient, precision):
    step = jax.grad(lambda x, w: jnp.sin(mpjax.autocast(matmul, policy)(x, w)).sum(), (0, 1))
    with jax.default_matmul_precision(ambient):
        text = jax.jit(step).lower(X, W).as_text()
    assert text.count(f"precision = [{precision}, {precision}]") == 3


@pytest.mark.parametrize("policy", ["f32/f32", "f16/f32", "bf16/f32"])
def test_an_authors_narrowing_cast_stands(policy):
    def fn(x, w):
        return jnp.dot(x.astype(jnp.bfloat16), w.astype(jnp.bfloat16), preferred_element_type="f")

    expected = rounded(X, jnp.bfloat16) @ rounded(W, jnp.bfloat16)
    assert error(jax.jit(mpjax.autocast(fn, policy))(X, W), expected) < 1e-6


@pytest.mark.parametrize(
    ("inner", "dtype"), [("f32/f32", "f32"), ("off", "f32"), ("f16/f32", "f16")]
)
@pytest.mark.parametrize("between", [lambda f: f, jax.jit, jax.checkpoint])
def test_the_innermost_autocast_wins(inner, dtype, between):
    region = between(mpjax.autocast(matmul, inner))
    fn = mpjax.autocast(lambda x, w: region(x @ w, w).sum(), "bf16/f32")
    assert matmuls(jax.value_and_grad(fn, (0, 1)), X, W) == {"bf16": 3, dtype: 3}


@pytest.mark.parametrize("platform", ["cuda", "rocm", "tpu", "cpu"])
@pytest.mark.parametrize("dtype", ["bf16", "f16"])
def test_each_platform_gets_narrow_matmuls(platform, dtype):
    def loss(x, w):
        y = lax.conv(jnp.tanh(x @ w).reshape(1, 8, 12, 16), w.reshape(32, 8, 2, 2), (1, 1), "SAME")
        return (y**2).sum()

    step = jax.jit(jax.grad(mpjax.autocast(loss, f"{dtype}/f32"), (0, 1)))
    text = jax.export.export(step, platforms=[platform])(X, W).mlir_module()
    assert matmul_dtypes(text) == {dtype: 6}


@pytest.mark.cpu
def test_a_cpu_with_bf16_gets_its_kernel_for_every_dot(monkeypatch):
    def loss(x, w):
        h = (x @ w).reshape(2, 128, 2, 128)
        return (jnp.einsum("bqhd,bkhd->bhqk", h, jnp.tanh(h)) ** 2).sum()

    x, w = normal(2, 128, 256), normal(256, 256, seed=1, scale=1 / 16)
    monkeypatch.setattr(devices, "runs_natively", lambda *_: True)
    step = jax.jit(jax.grad(mpjax.autocast(loss, "bf16/f32"), (0, 1))).lower(x, w).compile()
    text = step.as_text()
    entry = text[text.index("ENTRY") :]
    operands = {line.split()[0]: line.split()[2] for line in text.splitlines() if " = " in line}
    dots = [line.split(" dot(")[1].split(",")[0] for line in text.splitlines() if " dot(" in line]
    assert " dot(" not in entry  # One that is not in a library fusion runs in f32.
    assert [operands[name][:4] for name in dots] == ["bf16"] * 6
    assert error(step(x, w), jax.jit(jax.grad(loss, (0, 1)))(x, w)) < 1e-2


def test_a_loop_over_sharded_examples_has_a_kernel_for_its_gradient():
    def loss(w, x):
        return lax.map(lambda x: jnp.tanh(x @ w.T).sum(), x[:, None]).sum()

    mesh = make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,))
    w, x = normal(128, 32) / 8, normal(2, 12, 32, seed=1)
    sharded = jax.device_put(x, jax.NamedSharding(mesh, jax.P("data")))
    gradient = jax.jit(jax.grad(mpjax.autocast(loss, "bf16/f32")))(w, sharded)
    assert 1e-4 < error(gradient, jax.jit(jax.grad(loss))(w, x)) < 0.01


@pytest.mark.parametrize("rows", [5, 6, 7])
def test_a_sum_over_a_slice_of_a_few_rows_compiles(rows):
    """On a CPU with AVX2 alone, LLVM aborts if the slice and its transposition are one loop."""

    def weights_gradient(x, i, g):
        rows = lax.dynamic_index_in_dim(x, i, 1, keepdims=False)
        return dot(rows, g, (((0, 1), (0, 1)), ((), ())), mpjax.Precision.BF16, jnp.float32)

    x, g = (normal(rows, *shape).astype(jnp.bfloat16) for shape in [(4, 1, 32), (1, 128)])
    expected = np.float64(x[:, 1, 0]).T @ np.float64(g[:, 0])
    assert error(jax.jit(weights_gradient)(x, 1, g), expected) < 1e-6
