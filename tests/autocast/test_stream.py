"""`stream=bf16` and `grads=bf16`: what is rounded, and what a scan carries and stacks."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import mpjax
from tests.autocast.checks import AROUND, error, normal, rounded, strict
from tests.devices import make_mesh
from tests.reading import loops

slow = pytest.mark.slow
X, FIRST, STACK = (
    normal(48, 64),
    normal(64, 64, scale=1 / 8),
    normal(3, 64, 64, seed=1, scale=1 / 8),
)
STREAM = "bf16/f32,stream=bf16"


def block(h, w):
    return h + jnp.tanh(h @ w)


def unrolled(x, first, stack, around=lambda fn: fn):
    h = x @ first
    for w in stack:
        h = around(lambda h, w=w: block(h, w))(h)
    return h


def scanned(x, first, stack):
    layer = jax.checkpoint(lambda h, w: (block(h, w), None))
    return lax.scan(layer, x @ first, stack)[0]


def dtypes(loop, shape):
    return {str(var.aval.dtype) for var in loop.outvars if var.aval.shape == shape}


@pytest.mark.parametrize("around", [None, *(pytest.param(a, marks=slow) for a in AROUND)])
def test_each_sum_that_a_layer_reads_is_rounded(around):
    """With f32 matmuls, the stream's roundings are the only ones."""
    expected = np.float64(X) @ FIRST
    for w in STACK:
        expected = rounded(np.float32(expected), jnp.bfloat16)
        expected = expected + np.tanh(expected @ w)

    def fn(*args):
        return unrolled(*args, AROUND.get(around, lambda fn: fn))

    ours = strict(mpjax.autocast(fn, "f32/f32,stream=bf16"))(X, FIRST, STACK)
    assert error(ours, expected) < 3e-4 < 1e-3 < error(unrolled(X, FIRST, STACK), expected)


@pytest.mark.parametrize("model", [scanned, pytest.param(unrolled, marks=slow)])
@pytest.mark.parametrize(
    "policy",
    [
        STREAM,
        *(pytest.param(p, marks=slow) for p in (f"{STREAM},saved=int8", "f16/f32,stream=bf16")),
    ],
)
def test_values_and_gradients_are_near_f32s(model, policy):
    def step(model):
        return strict(jax.value_and_grad(lambda *a: (model(*a) ** 2).sum(), (0, 1, 2)))

    ours, exact = (step(fn)(X, FIRST, STACK) for fn in (mpjax.autocast(model, policy), model))
    assert error(ours[0], exact[0]) < 2e-3 and error(ours[1], exact[1]) < 2e-2


@pytest.mark.parametrize(
    ("policy", "dtype"),
    [("bf16/f32", "float32"), (STREAM, "bfloat16"), ("f16/f32,stream=bf16", "bfloat16")],
)
def test_a_scan_carries_the_stream_and_its_gradient(policy, dtype):
    step = jax.grad(lambda *args: mpjax.autocast(scanned, policy)(*args).sum(), 1)
    assert [dtypes(loop, X.shape) for loop in loops(step, X, FIRST, STACK)] == [{dtype}] * 2


def test_a_concatenated_skip_connection_is_rounded():
    def u_net(x, w):
        skip = jnp.tanh(x @ w)
        return jnp.concatenate([skip, jax.checkpoint(lambda h: h @ w)(skip)], 1)

    skip = strict(mpjax.autocast(u_net, STREAM))(X, FIRST)[:, :64]
    np.testing.assert_array_equal(skip, rounded(skip, jnp.bfloat16))


@pytest.mark.parametrize(("activation", "count"), [(nn.silu, 1), (nn.relu, 0)])
def test_a_norm_before_a_smooth_activation_gets_a_narrow_cotangent(activation, count):
    model = nn.Sequential([nn.Dense(64, False), nn.GroupNorm(8), activation, nn.Dense(64, False)])
    variables = jax.eval_shape(model.init, jax.random.key(0), X)

    def roundings(policy):
        """The casts of an activation or its cotangent to bf16, as lowered for a GPU."""
        step = jax.jit(jax.grad(lambda v: mpjax.wrap(model, policy).apply(v, X).sum()))
        text = step.trace(variables).lower(lowering_platforms=("cuda",)).as_text()
        return text.count("(tensor<48x64xf32>) -> tensor<48x64xbf16>")

    assert roundings(STREAM) - roundings("bf16/f32") == count


def running_sum(x, w):
    return lax.scan(lambda total, x: (total + jnp.tanh(x @ w), None), x @ w, jnp.stack([x] * 3))[0]


def gated(x, w):
    def step(cell, _):
        gate = nn.sigmoid(cell @ w)
        return gate * cell + (1 - gate) * x, None

    return lax.scan(step, x @ w, length=3)[0]


def coordinates(x, w):
    return lax.fori_loop(0, 3, lambda _, p: p + 1e-3 * jnp.tanh(p @ w[:3]) @ w[:, :3], x[:, :3])


def halves(x, w):
    def step(h, _):
        first, second = jnp.split(jnp.tanh(h @ w), 2, 1)
        return jnp.concatenate([first + second, first - second], 1), None

    return lax.scan(step, x, length=3)[0]


@pytest.mark.parametrize("fn", [running_sum, gated, coordinates, halves, block])
def test_what_skips_no_layer_stays_wide(fn):
    ours, wide = (jax.make_jaxpr(mpjax.autocast(fn, p))(X, FIRST) for p in (STREAM, "bf16/f32"))
    assert str(ours) == str(wide)


def features(p):
    angles = (p[..., None] * 2.0 ** np.arange(4, 12, dtype="f")).reshape(len(p), -1)
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], 1)


# Each reads 4 coordinates finely, and gives 64 features.
FINE_READERS = {
    "sines": features,
    "sines in a loop": lambda p: lax.map(features, p[None])[0],
    "cells": lambda p: jnp.asarray(FIRST)[(p * 200).astype(int).sum(1) % 64],
    "fractions": lambda p: jnp.tile(p * 64 % 1, 16),
}


@pytest.mark.parametrize("reader", FINE_READERS)
@pytest.mark.parametrize("is_learned", [False, True], ids=["given", "learned"])
def test_coordinates_that_skip_a_layer_keep_their_digits(reader, is_learned):
    class Warp(nn.Module):
        @nn.compact
        def __call__(self, p):
            p = 2 * p - 1
            if is_learned:
                p *= self.param("stretch", nn.initializers.constant(1.1), 4)
            h = nn.tanh(nn.Dense(64)(FINE_READERS[reader](p)))
            return nn.Dense(64)(jnp.concatenate([h, p], 1))

    variables = jax.jit(Warp().init)(jax.random.key(0), X[:, :4])
    ours = strict(mpjax.wrap(Warp(), STREAM).apply)(variables, X[:, :4])
    assert error(ours, strict(Warp().apply)(variables, X[:, :4])) < 1e-2


def test_a_correction_to_a_rescaled_input_is_not_lost():
    class Denoiser(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = 2 * x - 1
            return x + 1e-3 * nn.Dense(64)(nn.tanh(nn.Dense(64)(x)))

    variables = jax.jit(Denoiser().init)(jax.random.key(0), X)
    ours, exact = (
        strict(m.apply)(variables, X) for m in (mpjax.wrap(Denoiser(), STREAM), Denoiser())
    )
    assert error(ours - (2 * X - 1), exact - (2 * X - 1)) < 2e-2


@pytest.mark.parametrize("result", ["last", "all"])
def test_a_running_sum_does_not_stall_if_a_stream_starts_from_it(result):
    def fn(x, w):
        step = 1e-3 * jnp.abs(x @ w)
        last, every = lax.scan(lambda total, _: (total + step,) * 2, x @ w, length=400)
        return block(last if result == "last" else every, w)

    assert error(strict(mpjax.autocast(fn, STREAM))(X, FIRST), fn(X, FIRST)) < 1e-2


@pytest.mark.parametrize("activation", [nn.leaky_relu, nn.gelu, nn.silu, nn.relu])
@pytest.mark.parametrize("loop", ["scan", "while"])
def test_a_loop_carries_a_stream_that_activations_read(activation, loop):
    def fn(x, w):
        count = 3 if loop == "scan" else jnp.int32(3) + (x[0, 0] > 9)
        h = lax.fori_loop(0, count, lambda _, h: h + activation(h) @ w, x @ w)
        return nn.log_softmax(h.mean(0, keepdims=True) @ w[:, :3])

    ours = mpjax.autocast(fn, STREAM)
    (found,) = loops(ours, X, FIRST, kind=loop)
    assert dtypes(found, X.shape) == {"bfloat16"}
    assert error(strict(ours)(X, FIRST), fn(X, FIRST)) < 1e-2


@slow
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_sharded_stream(kind):
    mesh, rows = make_mesh((4,), ("data",), axis_types=(kind,)), jax.P("data")
    local = jax.shard_map(scanned, mesh=mesh, in_specs=(rows, jax.P(), jax.P()), out_specs=rows)
    exact = jax.grad(lambda stack: (scanned(X, FIRST, stack) ** 2).sum())(STACK)
    with jax.set_mesh(mesh):
        for model in (scanned, local):
            loss = mpjax.autocast(lambda *args, model=model: (model(*args) ** 2).sum(), STREAM)
            assert (
                error(jax.jit(jax.grad(loss, 2))(jax.device_put(X, rows), FIRST, STACK), exact)
                < 2e-2
            )


@pytest.mark.parametrize("compute", ["bf16", "f16", "fp8", "f32"])
def test_a_scan_stacks_narrow_gradients(compute):
    policy = f"{compute}/f32,grads=bf16"
    state = mpjax.optimizer(optax.sgd(1), policy).init(STACK)
    model = mpjax.autocast(scanned, policy)
    step = jax.jit(mpjax.grad(lambda stack: model(X, FIRST, stack).mean(), state))
    assert dtypes(loops(step, STACK)[-1], STACK.shape) == {"bfloat16"}
    if compute == "f32":
        exact = jax.grad(lambda stack: scanned(X, FIRST, stack).mean())(STACK)
        assert error(step(STACK), exact) < 2**-8
