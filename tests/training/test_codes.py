"""Quantizing as steps of the program: each is done once, and changes no number."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import AxisType

import mpjax
from mpjax._ops.quantized.dot import quantized_dot
from tests.autocast.checks import error, normal, strict
from tests.autocast.test_quantized_dot import MATMUL, product
from tests.devices import make_mesh
from tests.reading import loops

pytestmark = pytest.mark.filterwarnings("ignore:.* matmuls are emulated:UserWarning")

DEPTH, TOKENS, WIDTH, HIDDEN = 2, 40, 32, 48
SHAPES = (WIDTH, HIDDEN), (WIDTH, HIDDEN), (HIDDEN, WIDTH)
WEIGHTS = tuple(normal(DEPTH, *shape, seed=i, scale=0.2) for i, shape in enumerate(SHAPES))
X = normal(TOKENS, WIDTH, seed=3)
OPERANDS = 5  # Of each layer: three weights and two activations.


def layer(x, weights):
    gate, up, down = weights
    y = jnp.tanh(x)
    return x + (jnp.tanh(y @ gate) * (y @ up)) @ down, None


def unrolled(layer, x, weights):
    for i in range(DEPTH):
        x, _ = layer(x, [w[i] for w in weights])
    return x, None


STACKS = {
    "unrolled": functools.partial(unrolled, layer),
    "scan": functools.partial(lax.scan, layer),
    "checkpointed scan": functools.partial(lax.scan, jax.checkpoint(layer)),
}


def loss_of(stack, policy):
    model = mpjax.autocast(lambda weights, x: STACKS[stack](x, weights)[0], policy)
    return lambda weights, x: jnp.square(model(weights, x)).mean()


def gradient(loss, policy="fp8/f32"):
    return mpjax.grad(loss, mpjax.optimizer(optax.sgd(1.0), policy).init(jnp.zeros(1)))


def for_a_gpu(fn):
    return jax.jit(fn).trace(WEIGHTS, X).lower(lowering_platforms=("cuda",)).as_text()


def step_of(stack, policy):
    return gradient(loss_of(stack, policy), policy)


def amax_passes(fn):
    """How many times it reads a whole tensor to find a scale."""
    return for_a_gpu(fn).count("applies stablehlo.maximum")


def encodings(fn):
    """How many times it rounds a tensor to the forward pass's fp8."""
    return len(re.findall(r"convert .*x(?:f32|bf16)>\) -> tensor<[\dx]+xf8E4M3FN>", for_a_gpu(fn)))


def saved_stacks(step):
    forward, backward = loops(step, WEIGHTS, X)
    saved = (var.aval for var in forward.outvars if var in backward.invars)
    return [(stack.shape[1:], stack.dtype.name) for stack in saved]


@pytest.mark.parametrize("kind", ["fp8", "int8"])
def test_a_checkpoint_searches_no_forward_operand_again(kind):
    policy = f"{kind}/f32"
    assert amax_passes(loss_of("checkpointed scan", policy)) == OPERANDS
    assert amax_passes(step_of("checkpointed scan", policy)) == amax_passes(step_of("scan", policy))


def test_the_recomputation_and_the_gradients_share_codes():
    assert encodings(step_of("checkpointed scan", "fp8/f32")) == 2 * OPERANDS


def test_with_no_checkpoint_the_gradients_read_the_forward_codes():
    assert encodings(step_of("unrolled", "fp8/f32")) == DEPTH * OPERANDS


def test_a_scan_saves_its_activations_as_codes():
    saved = saved_stacks(step_of("scan", "fp8/f32"))
    codes = sorted(shape for shape, dtype in saved if dtype == "float8_e4m3fn")
    assert codes == [(TOKENS, WIDTH), (TOKENS, HIDDEN)]


def with_a_ref(loss, ref):
    """It reads the ref before the model and in the loss, and writes the loss to it."""

    def counted(weights, x):
        ref[...] += 1.0
        value = loss(weights, x * ref[...]) * ref[...]
        ref[...] += lax.stop_gradient(value)
        return value

    return counted


@pytest.mark.thorough
def test_a_ref_in_the_loss_leaves_the_codes_and_keeps_its_order():
    plain, ref = loss_of("scan", "fp8/f32"), jax.new_ref(jnp.float32(1))
    step = gradient(with_a_ref(plain, ref))
    assert sorted(saved_stacks(step)) == sorted(saved_stacks(gradient(plain)))
    value, expected = strict(jax.value_and_grad(lambda w: 2 * plain(w, 2 * X)))(WEIGHTS)
    assert error(strict(step)(WEIGHTS, X), expected) < 1e-6
    np.testing.assert_allclose(ref[...], 2 + value, rtol=1e-6)


@pytest.mark.slow
def test_a_step_with_a_ref_and_codes_can_be_differentiated():
    def second(differentiate):
        first = differentiate(with_a_ref(loss_of("scan", "fp8/f32"), jax.new_ref(jnp.float32(1))))
        return strict(jax.grad(lambda x: jnp.square(first(WEIGHTS, x)[0]).sum()))(X)

    assert error(second(gradient), second(jax.grad)) < 1e-5


def test_a_ref_between_large_layers_warns():
    def model(w, x):
        h = jnp.tanh(x @ w[0])
        ref[...] = lax.stop_gradient(h.max())
        return x + jnp.tanh(h * ref[...]) @ w[1]

    ref, narrow = jax.new_ref(jnp.float32(0)), mpjax.autocast(model, "fp8/f32")
    args = (jax.ShapeDtypeStruct(shape, np.float32) for shape in [(2, 512, 512), (2**16, 512)])
    with pytest.warns(mpjax.PerformanceWarning, match="a ref is read or written between"):
        jax.eval_shape(gradient(lambda w, x: narrow(w, x).sum()), *args)


@pytest.mark.parametrize("kind", ["bf16", "fp8", "int8"])
def test_a_scan_saves_no_copy_of_its_weights(kind):
    shapes = {shape for shape, _ in saved_stacks(step_of("scan", f"{kind}/f32"))}
    assert (TOKENS, HIDDEN) in shapes
    assert not shapes & set(SHAPES)


@pytest.mark.parametrize("kind", ["fp8", "int8"])
def test_a_scanned_checkpoint_gives_the_documented_gradients(kind):
    weights, g = WEIGHTS[0], normal(TOKENS, HIDDEN, seed=4)
    xs = np.stack([X, 100 * X[::-1]])
    one = jax.checkpoint(lambda pair: pair[0] @ pair[1])
    model = mpjax.autocast(lambda pairs: lax.map(one, pairs), f"{kind}/f32")
    found = strict(gradient(lambda pairs: (model(pairs) * g).sum()))((xs, weights))
    kind = mpjax.Precision(kind)
    of_x = np.stack([product(kind, g, w.T, gradient=0) for w in weights])
    of_w = np.stack([product(kind, x.T, g, gradient=1) for x in xs])
    assert max(map(error, found, (of_x, of_w))) < 2**-8


@pytest.mark.thorough
@pytest.mark.parametrize(
    "stack", ["scan", *(pytest.param(s, marks=pytest.mark.slow) for s in STACKS if s != "scan")]
)
def test_the_rewritten_step_has_the_plain_gradients(stack):
    loss = loss_of(stack, "fp8/f32")
    assert error(strict(gradient(loss))(WEIGHTS, X), strict(jax.grad(loss))(WEIGHTS, X)) < 1e-6


@pytest.mark.slow
def test_the_step_can_be_differentiated_and_mapped():
    loss = loss_of("scan", "fp8/f32")

    def second(gradient):
        return jax.grad(lambda x: jnp.square(gradient(WEIGHTS, x)[0]).sum())

    assert error(*(strict(second(each))(X) for each in (gradient(loss), jax.grad(loss)))) < 1e-5
    xs = np.stack([X, X[::-1]])
    mapped = strict(jax.vmap(gradient(loss), (None, 0)))(WEIGHTS, xs)
    for i, x in enumerate(xs):
        assert error([each[i] for each in mapped], strict(jax.grad(loss))(WEIGHTS, x)) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_step_has_the_unsharded_gradients(axis_type):
    loss = loss_of("scan", "fp8/f32")
    mesh = make_mesh((4,), ("data",), axis_types=(axis_type,))
    expected = strict(jax.grad(loss))(WEIGHTS, X)
    with jax.set_mesh(mesh):
        found = strict(gradient(loss))(WEIGHTS, jax.device_put(X, jax.P("data")))
    assert error(found, expected) < 1e-3


@pytest.mark.parametrize("kind", ["fp8", "int8"])
def test_a_value_past_its_amax_is_clipped_and_an_infinity_is_not(kind):
    x, w = np.float32([[448.0] * 32, [1.0] * 31 + [np.inf]]), np.eye(32, dtype=np.float32)
    amax = np.float32([[448.0]] if kind == "fp8" else [[448.0], [np.inf]])
    dot = functools.partial(
        quantized_dot,
        dimension_numbers=MATMUL,
        precision=mpjax.Precision(kind),
        gradient_operand=None,
        out_dtype=np.float32,
        platform="cpu",
        amaxes={0: amax},
    )
    result = np.asarray(jax.jit(dot)(1.1 * x, w))
    np.testing.assert_allclose(result[0], 448, rtol=1e-5)
    assert not np.isfinite(result[1]).any()
