"""Quantizing as steps of the program: each is done once, and changes no number."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import AxisType

import mpjax
from mpjax._jaxpr.graph import dtype_of, shape_of
from mpjax._jaxpr.tracing import trace
from mpjax._ops.quantized import quantized_dot
from mpjax._training import rewrite_step
from tests.autocast.checks import error, normal, strict
from tests.autocast.test_quantized_dot import MATMUL, product
from tests.devices import make_mesh

pytestmark = pytest.mark.filterwarnings("ignore:.* matmuls are emulated:UserWarning")

DEPTH, TOKENS, WIDTH, HIDDEN = 2, 40, 32, 48
SHAPES = (WIDTH, HIDDEN), (WIDTH, HIDDEN), (HIDDEN, WIDTH)
WEIGHTS = tuple(normal(DEPTH, *shape, seed=i, scale=0.2) for i, shape in enumerate(SHAPES))
X = normal(TOKENS, WIDTH, seed=3)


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


def step_of(stack, policy):
    return rewrite_step(trace(jax.grad(loss_of(stack, policy)), [WEIGHTS, X])[0])


def nodes(graph, name, *, is_backward):
    named = (node for node, _ in graph.walk() if node.name == name)
    return [node for node in named if bool(node.record.is_backward) == is_backward]


def saved_stacks(step):
    forward, backward = (node for node in step.nodes if node.name == "scan")
    saved = (var for var in forward.outputs if var in backward.inputs)
    return [(shape_of(var)[1:], dtype_of(var).name) for var in saved]


@pytest.mark.parametrize("kind", ["fp8", "int8"])
def test_a_checkpoint_searches_no_forward_operand_again(kind):
    step = step_of("checkpointed scan", f"{kind}/f32")
    assert len(nodes(step, "peak", is_backward=False)) == 5  # Three weights and two activations.
    assert nodes(step, "peak", is_backward=True) == []


def test_the_recomputation_and_the_gradients_share_codes():
    step = step_of("checkpointed scan", "fp8/f32")
    assert len(nodes(step, "encode", is_backward=True)) == 5
    for node in nodes(step, "matmul", is_backward=True):
        forward = [x for i, x in enumerate(node.inputs[:2]) if i != node.op.spec.gradient_operand]
        assert {dtype_of(x).name for x in forward} == {"float8_e4m3fn"}


def test_with_no_checkpoint_the_gradients_read_the_forward_codes():
    step = step_of("unrolled", "fp8/f32")
    assert len(nodes(step, "encode", is_backward=False)) == 5 * DEPTH
    assert nodes(step, "encode", is_backward=True) == []


def test_a_scan_saves_its_activations_as_codes():
    saved = saved_stacks(step_of("scan", "fp8/f32"))
    codes = sorted(shape for shape, dtype in saved if dtype == "float8_e4m3fn")
    assert codes == [(TOKENS, WIDTH), (TOKENS, HIDDEN)]


@pytest.mark.parametrize("kind", ["bf16", "fp8", "int8"])
def test_a_scan_saves_no_copy_of_its_weights(kind):
    assert not {shape for shape, _ in saved_stacks(step_of("scan", f"{kind}/f32"))} & set(SHAPES)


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
def test_a_value_past_its_peak_is_clipped_and_an_infinity_is_not(kind):
    x, w = np.float32([[448.0] * 32, [1.0] * 31 + [np.inf]]), np.eye(32, dtype=np.float32)
    peak = np.float32([[448.0]] if kind == "fp8" else [[448.0], [np.inf]])
    dot = functools.partial(
        quantized_dot,
        dimension_numbers=MATMUL,
        precision=mpjax.Precision(kind),
        gradient_operand=None,
        out_dtype=np.float32,
        platform="cpu",
        peaks=(peak, None),
    )
    result = np.asarray(jax.jit(dot)(1.1 * x, w))
    np.testing.assert_allclose(result[0], 448, rtol=1e-5)
    assert not np.isfinite(result[1]).any()
