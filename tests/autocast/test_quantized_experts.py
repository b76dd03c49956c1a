"""`lax.ragged_dot` in the quantized formats, against one NumPy matmul for each expert."""

import functools

import flax.linen as nn
import jax
import numpy as np
import pytest
from jax import lax

import mpjax
from mpjax._ops.quantized.experts import quantized_ragged_dot
from tests.autocast.test_quantized_dot import KINDS, normal, product
from tests.autocast.test_quantized_policies import dot_operands

pytestmark = pytest.mark.filterwarnings("ignore:.* matmuls are emulated:UserWarning")

INT8, MXFP4 = mpjax.Precision.INT8, mpjax.Precision.MXFP4
QUICK = ("fp8", "int8")
SIZES = np.int32([32, 0, 64, 5])  # The last three tokens are padding.
X, G = normal(104, 48), normal(104, 40)
W = normal(4, 48, 40) * np.float32([1, 1, 2**-12, 2**6])[:, None, None]
EXACT = {"xla_allow_excess_precision": False}


def with_gradients(kind):
    def run(x, w, g, sizes):
        experts = mpjax.autocast(lax.ragged_dot, f"{kind}/f32")
        y, pull_back = jax.vjp(lambda x, w: experts(x, w, sizes), x, w)
        return y, *pull_back(g)

    return run


def expected(kind, x, w, g, sizes):
    y, dx, dw = np.zeros(g.shape), np.zeros(x.shape), np.zeros(w.shape)
    for expert in np.flatnonzero(sizes):
        rows = slice(sizes[:expert].sum(), sizes[: expert + 1].sum())
        y[rows] = product(kind, x[: sizes.sum()], w[expert])[rows]
        dx[rows] = product(kind, g[rows], w[expert].T, gradient=0)
        dw[expert] = product(kind, x[rows].T, g[rows], gradient=1)
    return y, dx, dw


def assert_close(actual, expected):
    """Within 2**-7 of each row's largest value. Not quantizing is further off in every format."""
    for ours, theirs in zip(actual, expected, strict=True):
        assert (np.abs(ours - theirs) <= 2**-7 * np.abs(theirs).max(-1, keepdims=True)).all()


@pytest.mark.parametrize(
    "kind", [k if str(k) in QUICK else pytest.param(k, marks=pytest.mark.slow) for k in KINDS]
)
def test_each_expert_is_quantized_as_a_layer_is(kind):
    x, g = X.copy(), G.copy()
    x[101:], g[101:] = np.nan, 1e30
    if kind is not mpjax.Precision.FP8:  # Its tokens share one scale.
        g[32:96] *= 2**-20
    results = jax.jit(with_gradients(kind), compiler_options=EXACT)(x, W, g, SIZES)
    assert_close(results, expected(kind, x, W, g, SIZES))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [INT8, MXFP4])
def test_vmap_gives_each_example_its_own_routing(kind):
    examples = [(X, W, G, SIZES), (X[::-1], -W, G, np.int32([0, 64, 32, 8]))]
    results = jax.jit(jax.vmap(with_gradients(kind)))(*map(np.stack, zip(*examples, strict=True)))
    for i, example in enumerate(examples):
        assert_close([result[i] for result in results], expected(kind, *example))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [mpjax.Precision.FP8_ROW, INT8])
def test_a_gpus_operations_give_the_same_numbers(kind):
    numbers = lax.RaggedDotDimensionNumbers((((1,), (1,)), ((), ())), [0], [0])
    options = {"precision": kind, "gradient_operand": None, "out_dtype": np.float32}
    dot = functools.partial(quantized_ragged_dot, numbers=numbers, platform="cuda", **options)
    assert_close([jax.jit(dot)(X, W, SIZES)], expected(kind, X, W, G, SIZES)[:1])


@pytest.mark.parametrize(
    ("kind", "types"),
    [("fp8", {"f8E4M3FN f8E4M3FN", "f8E4M3FN f8E5M2"}), ("int8", {"i8 i8"})],
)
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_accelerators_are_handed_the_narrow_types(kind, types, platform):
    assert set(dot_operands(with_gradients(kind), platform, X, W, G, SIZES)) == types


def test_thin_experts_stay_bf16_and_no_tokens_give_zeros():
    found = dot_operands(with_gradients("int8"), "cuda", X, W[..., :16], G[:, :16], SIZES)
    assert set(found) == {"bf16 bf16"}
    *_, gradient = jax.jit(with_gradients("int8"))(X[:0], W, G[:0], 0 * SIZES)
    np.testing.assert_array_equal(gradient, np.zeros_like(W))


@pytest.mark.parametrize("spelling", ["einsum", "vmap"])
def test_stacked_experts_of_a_plain_function_are_quantized(spelling):
    def by_vmap(x, w):
        return jax.vmap(jax.numpy.matmul)(x, w)

    dot = by_vmap if spelling == "vmap" else functools.partial(jax.numpy.einsum, "ecd,edf->ecf")
    x, layer = X.reshape(4, 26, 48), mpjax.autocast(dot, "int8/f32")
    each = [product(INT8, tokens, weights) for tokens, weights in zip(x, W, strict=True)]
    assert_close(jax.jit(layer, compiler_options=EXACT)(x, W), each)


class Experts(nn.Module):
    @nn.compact
    def __call__(self, x):
        kernel = self.param("kernel", nn.initializers.normal(1), (4, 64, 64))
        return lax.ragged_dot(x, kernel, SIZES)


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["mxfp4/f32", "int8/int8"])
def test_a_model_of_experts_can_be_inspected_and_frozen(policy):
    model, x = mpjax.wrap(Experts(), policy), normal(104, 64)
    variables = model.init(jax.random.key(0), x)
    exact = Experts().apply(mpjax.master_weights(variables), x)
    error = np.linalg.norm(np.float32(model.apply(variables, x)) - exact) / np.linalg.norm(exact)
    assert 5e-3 < error < (0.2 if "fp4" in policy else 0.02)
    if "fp4" in policy:
        report = mpjax.inspect(lambda model, v, x: model.apply(v, x).sum(), model, variables, x)
        assert list(report.modules[""].work) == ["mxfp4"]
