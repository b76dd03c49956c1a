"""f32 layers as 16-bit matmuls: when they are split, and that they keep f32's accuracy."""

import types

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P, lax
from jax.experimental import jet
from jax.sharding import AxisType, NamedSharding

import mpjax
from mpjax._formats import devices
from tests.autocast.checks import AROUND, error, matmuls, normal, strict
from tests.devices import make_mesh
from tests.marks import slow_but

pytestmark = pytest.mark.usefixtures("gpu_matmuls")

DTYPES = {"f16": np.float16, "bf16": jnp.bfloat16}
X, COTANGENT = normal(96, 128, seed=1), normal(96, 64, seed=2)


def weight(storage="f16", shape=(128, 64)):
    return normal(*shape, scale=0.1).astype(DTYPES[storage])


def under(fn, policy):
    return mpjax.autocast(fn, mpjax.get_policy(policy).with_output_dtype("f32"))


def gradients(fn, policy, *args, argnums=0):
    """`mpjax.value_and_grad`, which widens the weights where the model cannot see it."""
    stored = jnp.ones(1, mpjax.get_policy(policy).param_dtype)
    state = mpjax.optimizer(optax.sgd(1.0), policy, loss_scale=False).init(stored)
    return mpjax.value_and_grad(fn, state, argnums, has_aux=True)(*args)


def three_products(layer, policy):
    def run(x, w, cotangent):
        def loss(x, w):
            return ((y := layer(x, w)) * cotangent).sum(), y

        (_, y), (of_x, of_w) = gradients(loss, policy, x, w, argnums=(0, 1))
        return y, of_x, of_w

    return run


def worst_row(found, exact):
    return max(map(error, np.asarray(found), exact))


SIZES = np.logspace(-3, 3, 96, dtype=np.float32)[:, None]
RANGES = {
    "usual": (1, 1),
    "rows that differ by 1e6": (SIZES, SIZES[::-1] ** 0.5),
    "rows that differ by 1e30": (SIZES**5, SIZES**-5),
    "columns that differ by 1e6": (np.logspace(-3, 3, 128, dtype=np.float32), 1),
}


@pytest.mark.parametrize("storage", DTYPES)
def test_all_three_matmuls_are_within_twice_f32s_error(storage):
    policy, w = f"f32/{storage}", weight(storage)
    ours = three_products(under(jnp.matmul, policy), policy)
    assert matmuls(ours, X, w, COTANGENT) == {storage: {"f16": 7, "bf16": 12}[storage]}
    for name, (of_x, of_cotangent) in RANGES.items():
        x, cotangent, wide = X * of_x, COTANGENT * of_cotangent, w.astype(np.float32)
        pairs = (x, wide), (cotangent, wide.T), (x.T, cotangent)
        for found, (a, b) in zip(strict(ours)(x, w, cotangent), pairs, strict=True):
            exact = np.float64(a) @ np.float64(b)
            own = jnp.matmul(a, b, precision="highest")
            assert worst_row(found, exact) < 2 * worst_row(own, exact), name


@pytest.mark.parametrize("storage", DTYPES)
def test_infinities_and_the_largest_values_pass_as_in_f32(storage):
    x, w = X.copy(), weight(storage)
    x[0, 0], x[1, 1], x[2], x[3], x[4] = np.inf, np.nan, 0, 0, 0
    x[3, 0], x[4, 0] = np.finfo(np.float32).min, -np.inf
    found = strict(under(jnp.matmul, f"f32/{storage}"))(x, w)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(found, np.float64(x) @ w.astype(float), rtol=1e-6, atol=2e-6)


def mlp(x, weights):
    return jnp.tanh(x @ weights[0]) @ weights[1]


@pytest.mark.parametrize(
    ("policy", "count", "least", "most"),
    [
        ("f32/f16", 10, 1e-4, 6e-4),
        ("f32/f16,saved=wide", 12, 0, 1e-6),
        ("f32/bf16", 16, 1e-3, 5e-3),
        pytest.param("f32/bf16,saved=wide", 21, 0, 1e-6, marks=pytest.mark.slow),
    ],
)
def test_a_weights_gradient_has_the_digits_of_what_is_saved(policy, count, least, most):
    storage = str(mpjax.get_policy(policy).store_precision)
    weights = [weight(storage), weight(storage, (64, 64))]

    def step(weights):
        def loss(weights):
            return ((y := under(mlp, policy)(X, weights)) * COTANGENT).sum(), y

        return gradients(loss, policy, weights)

    assert matmuls(step, weights) == {storage: count}
    (_, y), (_, of_second) = strict(step)(weights)
    first, second = (w.astype(float) for w in weights)
    assert error(y, np.tanh(X @ first) @ second) < 5e-7
    assert least < error(of_second, np.tanh(X @ first).T @ COTANGENT) < most


def in_a_carry(change):
    def run(x, w):
        step = lambda w, _: (change(w), x @ w)  # noqa: E731
        return lax.scan(step, w, length=2)[1]

    return run


EXACT = {
    "transposed": lambda x, w: (w.T @ x.T).T,
    "sliced and joined": lambda x, w: x @ jnp.concatenate([w[:, 32:], -w[:, :32]], 1),
    "masked": lambda x, w: x @ jnp.where(normal(128, 64) > 0, w, 0.0),
    "looked up": lambda x, w: x @ jnp.take(w, np.arange(128)[::-1], 0),
    "carried": in_a_carry(lambda w: w[::-1]),
    "mapped": lambda x, w: jax.vmap(jnp.matmul)(x.reshape(2, 48, 128), jnp.stack([w, w[::-1]])),
    **{name: lambda x, w, f=f: f(lambda w: x @ w)(w) for name, f in AROUND.items()},
}
INEXACT = {
    "scaled": lambda x, w: x @ (w * 1.1),
    "filled": lambda x, w: x @ jnp.where(normal(128, 64) > 0, w, 0.1),
    "padded": lambda x, w: x @ jnp.pad(w, [(0, 0), (0, 8)], constant_values=0.1),
    "looked up": lambda x, w: x @ jnp.take(w, np.arange(128) + 9, 0, fill_value=0.1),
    "carried": in_a_carry(lambda w: w / 3),
    "a branch": lambda x, w: x @ lax.cond(x[0, 0] < 9, lambda: w / 3, lambda: w),
}


def in_a_step(fn, change=lambda w: w):
    def loss(w, x):
        return (y := under(fn, "f32/f16")(x, change(w))).sum(), y

    return lambda x, w: gradients(loss, "f32/f16", w, x)[0][1]


@pytest.mark.parametrize("name", slow_but(["sliced and joined", "mapped", "scan"], EXACT))
def test_a_weight_that_is_only_moved_is_split(name):
    fn, w = EXACT[name], weight()
    assert matmuls(in_a_step(fn), X, w) == {"f16": 2}
    assert error(strict(in_a_step(fn))(X, w), fn(X, np.float32(w))) < 5e-7


@pytest.mark.parametrize("name", INEXACT)
def test_a_weight_that_is_changed_is_not_rounded(name):
    fn, w = INEXACT[name], weight()
    assert error(strict(in_a_step(fn))(X, w), fn(X, np.float32(w))) < 5e-7


def test_a_weight_that_is_given_wide_is_not_rounded():
    w = normal(128, 64)
    assert matmuls(under(jnp.matmul, "f32/f16"), X, w) == {"f32": 1}
    found = strict(in_a_step(jnp.matmul, lambda w: w / 3))(X, weight())
    assert error(found, X @ (weight().astype(float) / 3)) < 5e-7


@pytest.mark.parametrize("how", ["jvp", "jet"])
def test_a_weights_tangent_is_not_rounded(how):
    tangent = normal(128, 64, seed=3)

    def layer(x, w):  # The values of a 16-bit weight, with the derivative of a wide one.
        rounded = jax.custom_jvp(lambda w: w.astype(np.float16).astype(np.float32))
        rounded.defjvps(lambda tangent, *_: tangent)
        return x @ (rounded(w) if how == "jvp" else w)

    fn, w = under(layer, "f32/f16"), np.float32(weight())
    if how == "jvp":
        derivative = lambda w: jax.jvp(lambda w: fn(X, w), [w], [tangent])  # noqa: E731
        assert matmuls(derivative, w) == {"f16": 2, "f32": 1}
        assert error(strict(derivative)(w)[1], np.float64(X) @ tangent) < 5e-7
    else:
        series = lambda x: jet.jet(lambda x: fn(x, weight()), [x], [[X / 3]])[1]  # noqa: E731
        assert error(strict(series)(X), X / 3 @ w.astype(float)) < 5e-7


NO_LAYERS = {
    "a Gram matrix": (lambda x, w: w.T @ w, "f32/f16"),
    "thin": (lambda x, w: x[:, :8] @ w[:8], "f32/f16"),
    "a router": (lambda x, w: (x @ w).argmax(-1), "f32/f16"),
    "asked for": (lambda x, w: jnp.dot(x, w, precision="highest"), "f32/f16"),
    "wide storage": (jnp.matmul, "f32/f32,saved=int8"),
}


@pytest.mark.parametrize("name", NO_LAYERS)
def test_nothing_else_is_split(name):
    assert matmuls(under(*NO_LAYERS[name]), X, weight()) == {"f32": 1}


def test_only_a_device_that_gains_splits(monkeypatch):
    def lowered(platform, **card):
        device = types.SimpleNamespace(platform="gpu", **card)
        monkeypatch.setattr(devices, "first_device", lambda _: device)
        traced = jax.jit(under(jnp.matmul, "f32/f16")).trace(X, weight())
        return traced.lower(lowering_platforms=(platform,)).as_text().count("dot_general")

    assert lowered("cuda", compute_capability="8.0", device_kind="NVIDIA A100") == 2
    assert lowered("cuda", compute_capability="8.9", device_kind="NVIDIA GeForce RTX 4090") == 1
    assert lowered("tpu") == 1


@pytest.mark.slow
@pytest.mark.parametrize("storage", DTYPES)
def test_experts(storage):
    policy, w = f"f32/{storage}", weight(storage, (4, 128, 64))

    def layer(x, w):
        return lax.ragged_dot(x, w, np.int32([30, 0, 50, 10]))

    ours = three_products(under(layer, policy), policy)
    assert set(matmuls(ours, X, w, COTANGENT)) == {storage}
    exact = jax.jit(three_products(layer, policy))(X * SIZES, w, COTANGENT)
    for found, wanted in zip(strict(ours)(X * SIZES, w, COTANGENT), exact, strict=True):
        assert error(found, wanted) < 5e-7


@pytest.mark.parametrize("how", slow_but(["explicit"], ["auto", "explicit", "shard_map"]))
def test_on_a_mesh(how):
    kind = AxisType.Explicit if how == "explicit" else AxisType.Auto
    mesh = make_mesh((2, 2), ("data", "model"), (kind,) * 2)
    specs = P("data"), P(None, "model"), P("data", "model")
    layer = under(jnp.matmul, "f32/f16")
    if how == "shard_map":
        layer = jax.shard_map(layer, mesh=mesh, in_specs=specs[:2], out_specs=specs[2])
    x, w, cotangent = args = X, weight(), COTANGENT
    with jax.set_mesh(mesh):
        args = jax.device_put(args, tuple(NamedSharding(mesh, spec) for spec in specs))
        ours = three_products(layer, "f32/f16")
        assert matmuls(ours, *args) == {"f16": 7}
        found = strict(ours)(*args)
    exact = x @ w.astype(float), cotangent @ w.T.astype(float), np.float64(x.T) @ cotangent
    assert max(map(error, found, exact)) < 5e-7


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        x += nn.MultiHeadAttention(2)(nn.RMSNorm()(x), mask=nn.make_causal_mask(x[..., 0]))
        h = nn.RMSNorm()(x)
        return x + nn.Dense(64)(nn.silu(nn.Dense(128)(h)) * nn.Dense(128)(h)), None


class Decoder(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        blocks = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=2)
        embed = nn.Embed(256, 64)
        return embed.attend(nn.RMSNorm()(blocks()(embed(tokens), None)[0]))


@pytest.mark.slow
@pytest.mark.parametrize(("policy", "budget"), [("f32/f16", 1e-3), ("f32/f16,saved=wide", 3e-6)])
def test_a_transformer_has_f32s_loss_and_gradient(policy, budget):
    tokens = np.random.default_rng(0).integers(256, size=(4, 48))
    model = mpjax.wrap(Decoder(), policy)
    params = jax.jit(model.init)(jax.random.key(0), tokens)

    def loss(params, model=model):
        logits = model.apply(params, tokens)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[::-1]).mean()

    step = mpjax.value_and_grad(loss, mpjax.optimizer(optax.sgd(1.0), policy).init(params))
    assert matmuls(step, params)["f32"] == 8  # Attention has two, and its backward pass six.
    value, grads = strict(step)(params)
    wide = jax.tree.map(np.float32, params)
    exact = jax.jit(jax.value_and_grad(lambda params: loss(params, Decoder())))(wide)
    assert error(value, exact[0]) < 1e-6
    assert error(grads, exact[1]) < budget
