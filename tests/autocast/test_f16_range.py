"""Under f16 a matmul has f32's range and f16's digits, with no loss scale."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import mpjax
from mpjax._ops import thresholds
from mpjax._ops.matmul import lowering
from tests.autocast.checks import AROUND, BUDGET, W, X, error, matmuls, normal, strict
from tests.devices import make_mesh
from tests.random_programs.check import small_thresholds
from tests.zoo.hosts import weighted

POLICY = "f16/f32"
LIMIT = BUDGET[POLICY]
GROUPS = np.int32([20, 0, 28])


def convolved(x, w, groups=1):
    kernel = jnp.stack([w, w.T])[:, : 32 // groups]
    numbers = "NWC", "WIO", "NWC"
    rows = x.reshape(-1, 4, 32)
    return lax.conv_general_dilated(
        rows, kernel, (1,), "SAME", dimension_numbers=numbers, feature_group_count=groups
    ).reshape(x.shape)


LAYERS = {
    "dot": lambda x, w: x @ w,
    "weight on the left": lambda x, w: (w @ x.T).T,
    "einsum": lambda x, w: jnp.einsum(
        "btij,ijo->bto", x.reshape(-1, 4, 2, 16), w.reshape(2, 16, 32)
    ).reshape(x.shape),
    "convolution": convolved,
    "grouped convolution": lambda x, w: convolved(x, w, groups=2),
    "ragged dot": lambda x, w: lax.ragged_dot(x, jnp.stack([w, -w, w.T]), GROUPS),
}


def wrapped(fn):
    """`fn(x, w)` as a model under the policy, with `w` for its parameter."""

    def run(x, w):
        model = weighted(lambda w, x: fn(x, w), w.shape)
        return mpjax.wrap(model, POLICY).apply({"params": {"w": w}}, x)

    return run


@pytest.fixture(
    params=[
        "wide layers",
        pytest.param("narrow layers", marks=pytest.mark.slow),
        "a plain function",
    ]
)
def under(request, monkeypatch):
    """Each way of scaling. Only a model's wide layer writes its result in f16."""
    if request.param == "wide layers":
        monkeypatch.setattr(thresholds, "BOUNDED_FEATURES", 1)
        monkeypatch.setattr(thresholds, "BOUNDED_CHANNELS", 1)
    return (lambda fn: mpjax.autocast(fn, POLICY)) if "plain" in request.param else wrapped


def two_of(layer):
    """The first one's result is rounded on its way to the second, and it is homogeneous."""
    return lambda x, w: layer(layer(x, w), w)


def with_gradients(fn):
    def run(x, w, cotangent):
        result, pullback = jax.vjp(fn, x, w)
        return result, *pullback(cotangent)

    return strict(run)


@pytest.mark.parametrize("name", LAYERS)
def test_operands_results_and_cotangents_of_any_size(name, under):
    fn, cotangent = two_of(LAYERS[name]), normal(48, 32, seed=2)
    narrow, plain = with_gradients(under(fn)), with_gradients(fn)
    for x, w, g in [(1, 1, 1), (1e5, 1, 1), (1e25, 1, 1e-25), (1e-25, 1, 1e25), (1, 1e8, 1e-20)]:
        arrays = X * x, W * w, cotangent * g
        for found, expected in zip(narrow(*arrays), plain(*arrays), strict=True):
            assert 1e-4 < error(found, expected) < LIMIT


@pytest.mark.parametrize("name", LAYERS)
def test_one_example_does_not_reach_another(name, under):
    fn, cotangent = two_of(LAYERS[name]), normal(48, 32, seed=2)
    narrow = with_gradients(under(fn))
    expected = with_gradients(fn)(X, W, cotangent)
    for bad in (1e20, 1e-20, np.nan, np.inf):
        factors = np.where(np.arange(48) < 4, bad, 1).astype(np.float32)[:, None]
        for ours, theirs in zip(
            narrow(X * factors, W, cotangent * factors), expected[:2], strict=False
        ):
            assert error(ours[4:], theirs[4:]) < LIMIT
            assert np.isfinite(ours[:4]).all() == np.isfinite(bad)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["dot", "convolution"])
def test_features_in_units_of_their_own(name):
    units = np.logspace(-4, 4, 32, dtype=np.float32)

    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x):
            first, second = (self.param(name, lambda _: W) for name in "ab")
            layer = LAYERS[name] if name == "dot" else _by_one_pixel
            return layer(layer(x, first / units[:, None]), second * units)

    def run(model):
        result, pullback = jax.vjp(
            lambda p: model.apply(p, X * units), {"params": {"a": W, "b": W}}
        )
        return result / units, *jax.tree.leaves(pullback(X / units))

    found, expected = (strict(lambda m=m: run(m))() for m in (mpjax.wrap(Layer(), POLICY), Layer()))
    for ours, theirs in zip(found, expected, strict=True):
        assert max(map(error, ours, theirs)) < LIMIT
        assert max(map(error, ours.T, theirs.T)) < LIMIT


def _by_one_pixel(x, w):
    numbers = "NWC", "WIO", "NWC"
    return lax.conv_general_dilated(x[None], w[None], (1,), "SAME", dimension_numbers=numbers)[0]


@pytest.mark.parametrize("name", LAYERS)
def test_a_huge_example_with_no_cotangent_leaves_the_weights_gradient_right(name, under):
    fn, x, g = two_of(LAYERS[name]), X.copy(), normal(48, 32, seed=2)
    x[:4], g[:4] = 1e20 * x[:4], 0
    found = with_gradients(under(fn))(x, W, g)[2]
    assert error(found, with_gradients(fn)(x, W, g)[2]) < LIMIT


@pytest.mark.parametrize("name", ["dot", "convolution"])
def test_an_outlier_that_fits_f16_leaves_the_values_beside_it(name, under):
    fn, x, w = two_of(LAYERS[name]), 1e-3 * X, W.copy()
    x[:, 0], w[0], w[:, 0] = -9999, 0, 0  # It is a marker, which the layer does not read.
    found, expected = (with_gradients(f)(x, w, X) for f in (under(fn), fn))
    assert error(found[0], expected[0]) < LIMIT
    assert error(found[2][1:, 1:], expected[2][1:, 1:]) < LIMIT


def test_a_plain_functions_batch_is_not_scaled_as_a_weight():
    def fn(x, w):
        return x @ (w + w @ w)

    x = np.concatenate([1e15 * X[:1], X[1:]])
    assert error(strict(mpjax.autocast(fn, POLICY))(x, W)[1:], fn(x, W)[1:]) < LIMIT


def test_a_row_of_zeros_with_a_constant_factor(under):
    def loss(fn, x, w):
        return (fn(x, w) * x).sum()

    def fn(x, w):
        return (256 * x) @ w

    x = np.concatenate([np.zeros_like(X[:1]), X[1:]])
    found = strict(jax.grad(lambda x, w: loss(under(fn), x, w), 1))(x, W)
    assert error(found, jax.grad(loss, 2)(fn, x, W)) < LIMIT


@pytest.mark.thorough
def test_the_largest_result_that_operands_can_give_fits():
    fn = two_of(jnp.matmul)
    for size in 2.0 ** np.linspace(0, 1, 9):
        arrays = np.full((48, 1024), size, "f"), np.full((1024, 1024), size, "f")
        assert error(strict(wrapped(fn))(*arrays), fn(*arrays)) < LIMIT


def test_a_convolutions_gradient_fits_where_a_gpu_writes_it_in_f16(monkeypatch):
    monkeypatch.setattr(
        lowering, "_writes_narrow_gradient", lambda spec, _: spec.gradient_operand is not None
    )
    net, x = nn.Conv(40, (3, 3), use_bias=False), np.full((5, 16, 16, 40), 1.99, np.float32)
    params = {"params": {"kernel": np.full((3, 3, 40, 40), 1.99, np.float32)}}

    def gradients(model):
        return strict(jax.grad(lambda p, x: 1.99 * model.apply(p, x).sum(), (0, 1)))(params, x)

    assert max(map(error, gradients(mpjax.wrap(net, POLICY)), gradients(net))) < LIMIT


def test_a_masked_value_of_any_size_is_not_seen():
    def fn(x, w):
        h = x @ w
        return jax.nn.softmax(jnp.where(np.arange(48) < 40, h[:40] @ h.T / 8, -np.inf)) @ h

    x = np.concatenate([X[:40], 1e15 * X[40:]])
    assert error(strict(mpjax.autocast(fn, POLICY + ",fuse=off"))(x, W), fn(x, W)) < LIMIT


@pytest.mark.parametrize("name", ["dot", "convolution"])
@pytest.mark.parametrize("axes", [(None, 0), (0, 0), (0, None)])
def test_mapped_weights_and_gradients_have_scales_of_their_own(name, axes):
    fn = two_of(LAYERS[name])
    arrays = [
        a if axis is None else np.stack([a, 1e8 * a]) for a, axis in zip((X, W), axes, strict=True)
    ]

    def mapped(fn):
        return strict(jax.vmap(jax.grad(lambda x, w: (fn(x, w) * X).sum(), (0, 1)), axes))(*arrays)

    for found, expected in zip(mapped(wrapped(fn)), mapped(fn), strict=True):
        assert max(map(error, found, expected)) < LIMIT


def gated(x, w):
    h = x @ w
    return (jax.nn.silu(h @ w / 1e8) * (h @ w.T)) @ w


def in_a_shard_map(fn):
    mesh = make_mesh((2,), ("x",), jax.sharding.AxisType.Auto)
    return jax.shard_map(fn, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))


@pytest.mark.thorough
@pytest.mark.parametrize("around", [*AROUND.values(), in_a_shard_map])
def test_inside_any_container(around):
    def loss(x, w):
        return (around(lambda x: gated(x, w))(1e8 * x) * x).sum() * 1e-20

    assert error(strict(jax.grad(wrapped(loss), 1))(X, W), jax.grad(loss, 1)(X, W)) < LIMIT


@pytest.mark.thorough
@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_a_second_derivative_through_what_is_saved(size):
    def penalty(fn):
        return lambda w: size * (jax.grad(lambda x: fn(x, w).sum())(1e8 * X) ** 2).sum()

    found = strict(jax.grad(penalty(wrapped(gated))))(W)
    assert error(found, jax.grad(penalty(gated))(W)) < LIMIT


@pytest.mark.thorough
@pytest.mark.parametrize(
    "checkpoint", [jax.checkpoint, pytest.param(lambda fn: fn, marks=pytest.mark.slow)]
)
def test_a_step_with_its_scales_placed_apart_has_the_gradient_and_its_derivative(checkpoint):
    def loss(stack, x=X):
        layer = checkpoint(lambda x, w: (x + gated(x, w), None))
        logits = lax.scan(layer, 1e8 * x, stack)[0] @ jnp.tile(stack[0], 8) / 1e8
        return jax.nn.logsumexp(logits, -1).mean()

    def both(gradient):
        return strict(lambda stack: jax.jvp(gradient, [stack], [stack]))(stack)

    stack = jnp.stack([W, W.T])
    state = mpjax.optimizer(optax.sgd(1.0), POLICY).init(stack)
    with small_thresholds(1, 1):
        gradient = mpjax.grad(lambda s: wrapped(lambda x, s: loss(s, x))(X, s), state)
        found = strict(gradient)(stack), strict(lambda s: jax.jvp(gradient, [s], [s])[1])(stack)
    for ours, theirs in zip(found, both(jax.grad(loss)), strict=True):
        assert error(ours, theirs) < 3 * LIMIT


@pytest.mark.thorough
@pytest.mark.parametrize("growth", [1e-12, 1e12])
def test_a_chunked_heads_gradient_from_chunks_of_any_size(growth):
    # A chunk takes every eighth token, so each is far larger, or smaller, than the one before.
    weights = np.float32(growth ** (np.arange(48) % 8 / 7))

    def loss(w, head):
        return (weights * jax.nn.logsumexp(head(X, w), -1)).sum()

    def head(x, w):
        return jnp.tanh(x @ w[:, :32]) @ w

    w = normal(32, 256, scale=0.2)
    state = mpjax.optimizer(optax.sgd(1.0), POLICY).init(w)
    with small_thresholds(1, 1):
        step = strict(lambda w: mpjax.grad(loss, state)(w, wrapped(head)))
        assert "mpjax_chunked" in str(step.trace(w).jaxpr)
        assert error(step(w), jax.grad(loss)(w, head)) < LIMIT


@pytest.mark.parametrize(("policy", "rules"), [(POLICY, None), ("f32/f32", {"layers_2": POLICY})])
def test_plain_grad_of_a_wrapped_model_with_a_small_loss(policy, rules):
    net = nn.Sequential([nn.Dense(32), nn.tanh, nn.Dense(32)])
    params = net.init(jax.random.key(0), X)

    def gradient(model):
        return strict(jax.grad(lambda p: 1e-9 * (model.apply(p, X) ** 2).mean()))(params)

    assert 1e-5 < error(gradient(mpjax.wrap(net, policy, rules)), gradient(net)) < LIMIT


def test_a_stored_f16_weight_is_multiplied_as_it_is_in_decoding():
    model = mpjax.wrap(nn.Dense(64, use_bias=False), "f16/f16")
    params = {"params": {"kernel": normal(32, 64).astype(np.float16)}}
    x = 1e6 * X[:2]
    assert matmuls(model.apply, params, x) == {"f16": 1}
    assert "32x64xi32" not in jax.jit(model.apply).lower(params, x).as_text()  # It is not searched.
    assert error(strict(model.apply)(params, x), x @ params["params"]["kernel"]) < LIMIT
