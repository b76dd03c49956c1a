"""tf32 and the scaled kinds, through `autocast` and JAX's transformations."""

import re
from types import SimpleNamespace

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import mpjax
from mpjax._ops.quantized import support
from tests.autocast.test_quantized_dot import KINDS, normal, product
from tests.devices import make_mesh

pytestmark = pytest.mark.filterwarnings("ignore:.* matmuls are emulated:UserWarning")

FP8, INT8, MXFP8 = ONE_OF_EACH_PATH = [mpjax.Precision(k) for k in ("fp8", "int8", "mxfp8")]
X, W, G = normal(40, 64), normal(64, 48), normal(40, 48)


def matmul(kind):
    return mpjax.autocast(jnp.matmul, f"{kind}/f32")


def with_gradients(f):
    def run(x, w, g):
        y, pull_back = jax.vjp(f, x, w)
        return y, *pull_back(g)

    return run


def expected_with_gradients(kind):
    return product(kind, X, W), product(kind, G, W.T, gradient=0), product(kind, X.T, G, gradient=1)


def assert_close(actual, expected):
    """Within two roundings to bf16, several times less than what any kind changes."""
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=2**-7, atol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_all_three_matmuls_are_quantized(kind):
    assert_close(jax.jit(with_gradients(matmul(kind)))(X, W, G), expected_with_gradients(kind))


@pytest.mark.parametrize("kind", ONE_OF_EACH_PATH)
def test_forward_mode_and_per_example_gradients(kind):
    f = matmul(kind)

    @jax.jit
    def run(x, w, g):
        _, tangent = jax.jvp(lambda w: f(x, w), (w,), (w[::-1],))
        each = jax.vmap(jax.grad(lambda w, x, g: f(x, w) @ g), (None, 0, 0))(w, x[:2], g[:2])
        return tangent, jax.vmap(f, (0, None))(x, w), each

    each = [product(kind, X[i][:, None], G[i][None], gradient=1) for i in range(2)]
    assert_close(run(X, W, G), [product(kind, X, W[::-1]), product(kind, X, W), np.stack(each)])


@pytest.mark.parametrize(
    ("kind", "axis_type"), [(FP8, AxisType.Auto), *((k, AxisType.Explicit) for k in (INT8, MXFP8))]
)
def test_data_parallel_gradients_are_the_unsharded_ones(kind, axis_type):
    mesh = make_mesh((4,), ("data",), axis_types=(axis_type,))
    x, g = jax.device_put((X, G), NamedSharding(mesh, P("data")))
    with jax.set_mesh(mesh):
        compiled = jax.jit(with_gradients(matmul(kind))).lower(x, W, g).compile()
        results = compiled(x, W, g)
    assert_close(results, expected_with_gradients(kind))
    if kind is not MXFP8:  # Its blocks of 32 tokens straddle these shards.
        assert "all-gather" not in compiled.as_text()


@pytest.mark.parametrize("kind", [FP8, INT8])
def test_each_shard_of_a_shard_map_has_its_own_scales(kind):
    mesh = make_mesh((2,), ("data",), axis_types=(AxisType.Auto,), devices=jax.devices()[:2])
    x = X * np.repeat(np.float32([1, 2**-30]), 20)[:, None]
    f = jax.shard_map(matmul(kind), mesh=mesh, in_specs=(P("data"), P()), out_specs=P("data"))
    y = np.asarray(jax.jit(f)(x, W))
    assert_close([y[:20], 2**30 * y[20:]], [product(kind, X[:20], W), product(kind, X[20:], W)])


def dot_operands(f, platform, *args):
    """The operand types of each product in `f`, as lowered for a platform."""
    text = jax.export.export(jax.jit(f), platforms=[platform])(*args).mlir_module()
    products = r'dot_general |chlo.ragged_dot|composite "xla.scaled_dot"'
    pattern = rf"(?:{products}).*: \(tensor<\S*x(\w+)>, tensor<\S*x(\w+)>"
    return sorted(" ".join(sorted(pair)) for pair in re.findall(pattern, text))


@pytest.mark.parametrize("platform", ["cuda", "rocm", "tpu"])
@pytest.mark.parametrize("kind", KINDS)
def test_accelerators_are_handed_the_narrow_types(kind, platform):
    found = dot_operands(with_gradients(matmul(kind)), platform, X, W, G)
    for _ in range(2 * (str(kind) == "mxfp4")):  # Its rotations are matmuls.
        found.remove("bf16 bf16")
    if "mx" in str(kind):  # XLA's scaled dot comes with its bf16 fallback.
        element = "f8E4M3FN" if kind is MXFP8 else "f4E2M1FN"
        narrow = [f"{element} {element}"] + [f"{element} f8E4M3FN"] * 2
        assert found == ["bf16 bf16"] * 3 + narrow * (platform != "tpu")
    elif str(kind) == "nvfp4":
        narrow = ["f4E2M1FN f4E2M1FN"] + ["f8E4M3FN f8E4M3FN"] * 2
        assert found == ["bf16 bf16"] * 3 + narrow * (platform != "tpu")
    elif str(kind) == "int8":
        assert found == ["i8 i8"] * 3
    else:
        assert found == ["f8E4M3FN f8E4M3FN"] + ["f8E4M3FN f8E5M2"] * 2


@pytest.mark.parametrize(
    ("platform", "architecture", "kind", "expected"),
    [
        ("rocm", "gfx942", "fp8", ["f8E4M3FNUZ f8E4M3FNUZ"] + ["f8E4M3FNUZ f8E5M2FNUZ"] * 2),
        ("cuda", "9.0", "mxfp8", ["bf16 bf16"] * 3),
    ],
)
def test_the_gpu_at_hand_decides_the_types(platform, architecture, kind, expected, monkeypatch):
    gpu = SimpleNamespace(platform="gpu", compute_capability=architecture, device_kind="a GPU")
    monkeypatch.setattr("mpjax._formats.devices.first_device", lambda platform: gpu)
    assert dot_operands(with_gradients(matmul(kind)), platform, X[:33], W, G[:33]) == expected


@pytest.mark.parametrize("kind", [INT8, MXFP8])
def test_an_export_takes_any_number_of_tokens(kind):
    x, g = jax.export.symbolic_args_specs((X, G), "tokens, _")
    exported = jax.export.export(jax.jit(with_gradients(matmul(kind))))(x, W, g)
    assert_close(exported.call(X, W, G), expected_with_gradients(kind))


@pytest.mark.cpu
def test_several_devices_get_no_block_scaled_dot_and_are_told():
    support.warn_if_mx_is_unused.cache_clear()
    mesh = make_mesh((2,), ("data",), axis_types=(AxisType.Auto,), devices=jax.devices()[:2])
    x = jax.ShapeDtypeStruct(X.shape, X.dtype, sharding=NamedSharding(mesh, P("data")))
    by_shard = jax.shard_map(
        matmul(MXFP8), mesh=mesh, in_specs=(P("data"), P()), out_specs=P("data")
    )
    with pytest.warns(UserWarning, match="mxfp8 matmuls are emulated on several devices"):
        for f in (matmul(MXFP8), by_shard):
            assert dot_operands(f, "cuda", x, W) == ["bf16 bf16"]


@pytest.mark.parametrize(
    ("lhs", "rhs", "eligible"),
    [
        ((1, 64), (64, 64), True),
        ((77, 768), (768, 50257), True),
        ((64, 48), (48,), True),
        ((4096, 512), (512, 10), False),
        ((4096, 16), (16, 512), False),
        ((4096, 100), (100, 512), False),
    ],
)
def test_the_weights_shape_decides_what_is_eligible(lhs, rhs, eligible):
    operands = [jax.ShapeDtypeStruct(shape, np.float32) for shape in (lhs, rhs)]
    for kind in KINDS:
        assert (f"dot_general:{kind}" in str(jax.make_jaxpr(matmul(kind))(*operands))) == eligible


def test_attention_and_a_narrow_head_stay_bf16():
    model = nn.Sequential([nn.MultiHeadDotProductAttention(num_heads=2), nn.Dense(10)])
    x = normal(2, 32, 64)
    variables = jax.eval_shape(model.init, jax.random.key(0), x)
    found = dot_operands(mpjax.wrap(model, "int8/f32").apply, "cuda", variables, x)
    assert found == ["bf16 bf16"] * 3 + ["i8 i8"] * 4


def test_the_cpu_keeps_int8_operands_in_every_layout():
    f = mpjax.autocast(lambda x, w: x + (x @ w) @ w.T, "int8/f32")
    text = jax.jit(with_gradients(f)).lower(X, W, X).compile().as_text()
    assert "s8[" in text
    assert not re.search(r"s32\S* dot\(.*", text[text.index("\nENTRY") :])


@pytest.mark.cpu
def test_the_cpu_says_that_it_emulates():
    support.warn_if_emulated.cache_clear()
    with pytest.warns(UserWarning, match="fp8 matmuls are emulated"):
        jax.jit(matmul("fp8")).lower(X[:3], W)


@pytest.mark.cpu
def test_the_cpu_truly_rounds_to_tf32():
    def rounded(x):
        mantissa, exponent = np.frexp(x.astype(np.float64))
        return np.ldexp(np.rint(mantissa * 2**11), exponent - 11)

    x, w, g = map(rounded, (X, W, G))
    results = jax.jit(with_gradients(matmul("tf32")))(X, W, G)
    for ours, expected in zip(results, (x @ w, g @ w.T, x.T @ g), strict=True):
        np.testing.assert_allclose(ours, expected, atol=2e-5)
    assert np.abs(results[0] - X @ W).max() > 1e-3


def test_a_formats_rounding_holds_under_autocast():
    f = mpjax.autocast(lambda x, w: mpjax.Format.E4M3.round(x @ w), "bf16/f32")
    y = np.asarray(jax.jit(f)(X, W))
    np.testing.assert_array_equal(y, y.astype(jnp.float8_e4m3fn).astype(np.float32))
    np.testing.assert_allclose(y, X @ W, rtol=0.07, atol=0.1)
