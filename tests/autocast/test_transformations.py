"""JAX's transformations, inside the function and around it."""

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.experimental import checkify, io_callback
from jax.experimental import pallas as pl
from jax.sharding import AxisType, NamedSharding

import mpjax
from tests.autocast.checks import W, X, error, matmuls
from tests.devices import make_mesh


def mesh(kind=AxisType.Auto):
    return make_mesh((2,), ("i",), axis_types=(kind,))


def layer(x, w):
    return jnp.tanh(x @ w)


def block(x, w):
    """Has each thing that autocast rewrites: a skip sum, a norm, a bias, a softmax and a ReLU."""
    x = x + jax.nn.relu(x @ w + 8) @ w / 8
    h = x * lax.rsqrt((x * x).mean(-1, keepdims=True)) @ w
    return x + jax.nn.softmax(h @ w) @ w + jax.nn.gelu(h + w[0])


@jax.custom_jvp
def doubled_jvp(x, w):
    return x @ w


@doubled_jvp.defjvp
def _(primals, tangents):
    (x, w), (dx, dw) = primals, tangents
    return doubled_jvp(x, w), dx @ w + 2 * (x @ dw)


@jax.custom_vjp
def doubled_vjp(x, w, count):
    return x @ w, count + 1


doubled_vjp.defvjp(
    lambda x, w, count: ((x @ w, count + 1), (x, w)),
    lambda saved, g: (g[0] @ saved[1].T, 2 * saved[0].T @ g[0], None),
)


@jax.custom_vjp
def matmul_only_backward(x):
    return x


matmul_only_backward.defvjp(lambda x: (x, None), lambda _, g: (g @ W,))


surrogate_relu = jax.custom_jvp(jax.nn.relu)
surrogate_relu.defjvps(lambda tangent, *_: tangent)

optimized_vjp = jax.custom_vjp(lambda x, w: x @ w)
optimized_vjp.defvjp(
    lambda x, w: (x @ w, (x, w)), lambda s, g: (g @ s[1].T, s[0].T @ g), optimize_remat=True
)


def sharded(x, w):
    def local(x, w):
        return lax.psum_scatter(layer(lax.all_gather(x, "i", tiled=True), w), "i", tiled=True)

    return jax.shard_map(local, mesh=mesh(), in_specs=(P("i"), P()), out_specs=P("i"))(x, w)


def scanned_remat(x, w):
    body = jax.checkpoint(lambda x, i: (jax.jit(lambda x: layer(x + X, w))(x), i))
    return lax.scan(body, x, jnp.arange(2))[0]


INSIDE = {
    "jit": jax.jit(block),
    "jit with shardings": lambda x, w: jax.jit(layer, out_shardings=NamedSharding(mesh(), P()))(
        x, w
    ),
    "scan": lambda x, w: lax.scan(lambda h, r: (layer(h + r, w),) * 2, x[0], x[:4])[1],
    "scan over remat, with a table": scanned_remat,
    "fori": lambda x, w: lax.fori_loop(0, 2, lambda _, x: layer(x, w), x),
    "cond": lambda x, w: lax.cond(x[0, 0] < 9, layer, lambda x, _: x, x, w),
    "switch": lambda x, w: lax.switch(1, [lambda: x, lambda: layer(x, w), lambda: x @ w.T]),
    "remat": jax.checkpoint(block),
    "custom_jvp": doubled_jvp,
    "custom_vjp": lambda x, w: doubled_vjp(x, w, jnp.int32(1))[0],
    "custom_vjp with a constant": lambda x, w: doubled_vjp(X, w, 1)[0] + x,
    "custom_vjp with no forward matmul": lambda x, w: matmul_only_backward(x + w[0]),
    "custom_vjp with optimize_remat": optimized_vjp,
    "a rule around relu": lambda x, w: surrogate_relu(x @ w) @ w,
    "shard_map": sharded,
    "constraint": lambda x, w: lax.with_sharding_constraint(x @ w, NamedSharding(mesh(), P("i"))),
    "attention": lambda x, w: jax.nn.dot_product_attention(
        *[(x @ w).reshape(1, 48, 2, 16)] * 3, is_causal=True
    ),
    "keys": lambda x, w: layer(x * jax.random.bernoulli(jax.random.key(0), 0.5, x.shape), w),
    "vmap": jax.vmap(block, (0, None)),
    "grad": jax.grad(lambda x, w: block(x, w).sum()),
    "grad of remat": jax.grad(jax.checkpoint(lambda x, w: layer(x, w).sum())),
}


def squared(fn):
    return lambda x, w: (fn(x, w) ** 2).sum()


@pytest.mark.thorough
@pytest.mark.parametrize("name", INSIDE)
def test_inside(name):
    step = jax.grad(squared(mpjax.autocast(INSIDE[name], "f16/f32")), (0, 1))
    assert matmuls(step, X, W).keys() == {"f16"}
    expected = jax.jit(jax.grad(squared(INSIDE[name]), (0, 1)))(X, W)
    assert error(jax.jit(step)(X, W), expected) < 3e-3


AROUND = {
    "jit": jax.jit,
    "grad": lambda f: jax.grad(squared(f), (0, 1)),
    "grad of grad": lambda f: jax.grad(lambda x, w: jax.grad(squared(f))(x, w).sum() / 16, 1),
    "jvp": lambda f: lambda x, w: jax.jvp(f, (x, w), (x, w))[1],
    "jvp of grad": lambda f: lambda x, w: jax.jvp(jax.grad(squared(f)), (x, w), (x, w))[1],
    "vmap of weights": lambda f: lambda x, w: jax.vmap(f, (None, 2))(x, jnp.dstack([w, -w])),
    "vmap of grad": lambda f: (
        lambda x, w: jax.vmap(jax.grad(squared(f), 1), (1, None))(jnp.stack([x, -x], 1), w)
    ),
    "grad of vmap": lambda f: jax.grad(lambda x, w: jax.vmap(f, (0, None))(x[None], w).sum(), 1),
    "grad of remat": lambda f: jax.grad(squared(jax.checkpoint(f)), (0, 1)),
    "grad of scan": lambda f: jax.grad(
        squared(lambda x, w: lax.scan(lambda x, _: (f(x, w), None), x, length=2)[0]), 1
    ),
    "grad of shard_map": lambda f: jax.grad(
        squared(jax.shard_map(f, mesh=mesh(), in_specs=(P("i"), P()), out_specs=P("i"))), (0, 1)
    ),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", AROUND)
def test_around(name):
    x = np.concatenate([X, -X])
    transformed = AROUND[name](mpjax.autocast(block, "f16/f32"))
    assert matmuls(transformed, x, W).keys() == {"f16"}
    assert error(jax.jit(transformed)(x, W), jax.jit(AROUND[name](block))(x, W)) < 5e-3


def test_while():
    def fn(x, w):
        return lax.while_loop(lambda x: jnp.abs(x @ w).max() > 1, lambda x: x @ w / 4, x)

    narrow = mpjax.autocast(fn, "f16/f32")
    assert matmuls(narrow, X, W) == {"f16": 2}
    assert error(jax.jit(narrow)(X, W), fn(X, W)) < 3e-3


def test_custom_vmap_follows_the_policy_with_its_rule():
    fn = jax.custom_batching.custom_vmap(lambda x, w: x @ w)
    fn.def_vmap(lambda _, batched, x, w: (2 * x @ w, True))
    narrow = mpjax.autocast(fn, "f16/f32")
    mapped = jax.vmap(narrow, (0, None))
    assert matmuls(narrow, X, W) == matmuls(mapped, X, W) == {"f16": 1}
    assert error(jax.jit(mapped)(X, W), 2 * X @ W) < 3e-3


def test_a_composite_follows_the_policy_and_keeps_its_name():
    narrow = jax.jit(mpjax.autocast(lax.composite(layer, name="my.layer"), "f16/f32"))
    assert matmuls(narrow, X, W) == {"f16": 1}
    assert "my.layer" in narrow.lower(X, W).as_text()
    assert error(narrow(X, W), layer(X, W)) < 3e-3


def test_checkify_sees_a_nan_from_a_matmul_in_either_pass():
    fn = mpjax.autocast(jnp.matmul, "f16/f32")
    infinite = jnp.full((32, 32), np.inf)

    def finds_nan(fn, *args):
        return checkify.checkify(fn, checkify.nan_checks)(*args)[0].get() is not None

    assert finds_nan(fn, infinite, 0 * W)
    assert finds_nan(lambda g: jax.vjp(fn, W, 0 * W)[1](g), infinite)
    assert not finds_nan(fn, W, W)


def test_a_linear_function_can_be_transposed():
    def fn(x):
        h = x @ W
        return (h * 3) @ W + h @ W.T

    (actual,), (expected,) = (
        jax.jit(jax.linear_transpose(f, X))(X) for f in (mpjax.autocast(fn, "f16/f32"), fn)
    )
    assert error(actual, expected) < 3e-3


@pytest.mark.parametrize("reduced", [set(), {"i"}])
def test_an_explicit_mesh(reduced):
    def fn(x, w):
        return jax.nn.gelu(jax.nn.relu(x @ w + 8) @ w)

    expected = jax.jit(jax.grad(squared(fn), 1))(X, W)
    with jax.set_mesh(mesh(AxisType.Explicit)):
        loss = squared(mpjax.autocast(fn, "f16/f32"))
        step = jax.jit(jax.grad(lambda x, w: loss(x, jax.reshard(w, P(reduced=reduced))), 1))
        assert error(step(jax.device_put(X, P("i")), jax.device_put(W, P())), expected) < 3e-3


def test_eval_shape_and_export_with_a_symbolic_batch():
    fn = mpjax.autocast(block, "bf16/bf16")
    assert jax.eval_shape(fn, X.astype(jnp.bfloat16), W).dtype == jnp.bfloat16
    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 32"), jnp.float32)
    exported = jax.export.export(jax.jit(fn))(batch, W)
    assert error(exported.call(X, W), block(X, W)) < 2e-2


def test_callbacks_get_wide_values_in_order():
    seen = []

    def fn(x, w):
        for step in range(2):
            x = layer(x, w)
            io_callback(lambda x, step=step: seen.append((step, x.dtype)), None, x, ordered=True)
        return jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), x @ w)

    result = jax.block_until_ready(jax.jit(mpjax.autocast(fn, "f16/f32"))(X, W))
    assert seen == [(0, np.float32), (1, np.float32)]
    assert error(result, fn(X, W)) < 3e-3


@pytest.mark.thorough
def test_a_pallas_kernel_is_untouched():
    def kernel(x, w, out):
        out[...] = x[...] @ w[...]

    call = pl.pallas_call(kernel, jax.ShapeDtypeStruct(X.shape, X.dtype), interpret=True)
    assert error(jax.jit(mpjax.autocast(call, "bf16/f32"))(X, W), X @ W) < 1e-6


@pytest.mark.thorough
def test_an_equinox_model():
    model = equinox.nn.MLP(32, 4, 64, 2, activation=jnp.tanh, key=jax.random.key(0))

    def loss(model):
        return (jax.vmap(model)(X) ** 2).sum()

    grads = [
        equinox.filter_jit(equinox.filter_grad(fn))(model)
        for fn in (mpjax.autocast(loss, "f16/f32"), loss)
    ]
    assert 1e-5 < error(*grads) < 3e-3
