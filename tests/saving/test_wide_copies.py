"""What reaches memory has 16 bits: a checkpoint's input, a stack of weights, and gradients."""

import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax

import mpjax
from tests.autocast.checks import BUDGET, error, normal, strict
from tests.zoo.layouts import KEY, MODELS, TARGET, X, loss_of, step

NARROW_GRADIENTS = "bf16/f32,grads=bf16"


def kept_dtypes(fn, *args):
    kept = jax.tree.leaves(jax.eval_shape(lambda *args: jax.vjp(fn, *args)[1], *args))
    return {x.dtype.name for x in kept if x.size >= X.size}


def nnx_stack(policy):
    class Stack(nnx.Module):
        def __init__(self, keys):
            self.first = nnx.Linear(64, 64, rngs=nnx.Rngs(0))
            self.layers = nnx.vmap(lambda key: nnx.Linear(64, 64, rngs=nnx.Rngs(key)))(keys)

        def __call__(self, x):
            layer = nnx.remat(lambda x, layer: x + layer(jnp.tanh(x)))
            run = nnx.scan(layer, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
            return run(self.first(x), self.layers)

    graph, params = nnx.split(mpjax.wrap(Stack(jax.random.split(KEY, 3)), policy))
    return lambda params, x: ((nnx.merge(graph, params)(x)[..., :16] - TARGET) ** 2).mean(), params


def linen_stack(policy):
    model = MODELS["scanned and checkpointed"]
    return loss_of(model, policy, {}), jax.jit(mpjax.wrap(model, policy).init)(KEY, X)["params"]


@pytest.mark.thorough
@pytest.mark.parametrize("stack", [linen_stack, nnx_stack])
@pytest.mark.parametrize("policy", ["bf16/f32", "f16/f32"])
def test_a_checkpointed_layer_keeps_its_input_in_16_bits(stack, policy):
    (loss, params), (exact, _) = stack(policy), stack("f32/f32")
    assert kept_dtypes(lambda p: loss(p, X), params) == {"bfloat16"}  # It holds f16's codes too.
    gradients = (strict(jax.grad(lambda p, f=f: 1024 * f(p, X)))(params) for f in (loss, exact))
    assert error(*gradients) < BUDGET[policy]


@pytest.mark.thorough
@pytest.mark.parametrize("change", [lambda x: x + 300, lambda x: 1e6 * x], ids=["offset", "large"])
def test_the_copy_of_a_stream_neither_cancels_nor_overflows(change):
    @jax.checkpoint
    def layer(x, w):
        return jnp.tanh(jax.nn.standardize(x, algorithm="stable") @ w)

    def loss(w):
        return (layer(change(X @ w), w)[..., :16] * TARGET).sum()

    w = normal(64, 64, scale=1 / 8)
    assert error(strict(jax.grad(mpjax.autocast(loss, "f16/f32")))(w), jax.grad(loss)(w)) < 3e-3


def test_a_checkpoint_that_routes_chooses_the_same_experts_twice():
    @jax.checkpoint
    def layer(x, w):
        chosen = jax.nn.one_hot((x @ w[:, :4]).argmax(-1), 4)
        return (x @ w)[..., :4] * chosen

    w = normal(64, 64, scale=1 / 8)
    fn = mpjax.autocast(lambda w: layer(jnp.tanh(X @ w), w), "bf16/f32")
    assert "float32" in kept_dtypes(fn, w)


@pytest.mark.thorough
@pytest.mark.parametrize("stack", [linen_stack, nnx_stack])
def test_a_stack_of_16_bit_weights_crosses_its_scan_unwidened(stack):
    loss, params = stack("bf16/bf16")
    state = mpjax.optimizer(optax.sgd(1.0), "bf16/bf16").init(params)
    train = strict(lambda params, state: mpjax.value_and_grad(loss, state)(params, X))
    text = train.trace(params, state).lower(lowering_platforms=("cuda",)).as_text()
    assert not re.search(r"convert.*<3x64x\d+xbf16>\) -> tensor<3x64x\d+xf32>", text)
    wide = jax.tree.map(lambda x: x.astype(jnp.float32), params)
    assert error(train(params, state)[1], jax.grad(stack("f32/f32")[0])(wide, X)) < 2e-2


def test_a_weight_that_a_scan_reuses_has_its_gradient_summed_wide():
    def loss(w):
        def layer(total, x):
            return total + (x @ w).sum(), None

        return lax.scan(layer, 0.0, jnp.ones((1000, 16, 64)))[0]

    w = jnp.ones((64, 64), jnp.bfloat16)
    state = mpjax.optimizer(optax.sgd(1.0), "bf16/bf16").init(w)
    gradient = strict(mpjax.grad(mpjax.autocast(loss, "bf16/bf16"), state))(w)
    np.testing.assert_array_equal(gradient, 16_000)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["gelu", "conv", "scanned"])
def test_grads_bf16_narrows_large_matrices_alone_and_costs_one_rounding(name):
    variables = jax.jit(MODELS[name].init)(KEY, X)
    params, loss = variables["params"], loss_of(MODELS[name], NARROW_GRADIENTS, variables)
    state = mpjax.optimizer(optax.sgd(1.0), NARROW_GRADIENTS).init(params)
    grads = strict(mpjax.grad(loss, state))(params, X)
    for leaf in jax.tree.leaves(grads):
        assert leaf.dtype == (jnp.bfloat16 if leaf.ndim > 1 and leaf.size >= 4096 else jnp.float32)
    assert error(grads, step(MODELS[name], "bf16/f32", variables)[1]) < 2**-8


@pytest.mark.parametrize(
    "build",
    [
        lambda policy: mpjax.optimizer(optax.adam(0.1), policy),
        lambda policy: optax.chain(mpjax.loss_scaling(policy), optax.adam(0.1)),
    ],
)
def test_the_inner_optimizer_sees_bf16_gradients_wide(build):
    params, gradient = normal(64, 64), jnp.asarray(normal(64, 64, seed=1), jnp.bfloat16)
    tx, plain = build(NARROW_GRADIENTS), optax.adam(0.1)
    updates, _ = tx.update(gradient, tx.init(params), params)
    expected, _ = plain.update(gradient.astype(jnp.float32), plain.init(params))
    np.testing.assert_allclose(updates, expected, rtol=1e-6)


def test_a_state_made_for_other_gradients_is_refused_until_it_is_converted():
    params = {"w": jnp.ones((64, 64))}
    old, new = (mpjax.optimizer(optax.adam(0.1), p) for p in ("bf16/f32", NARROW_GRADIENTS))
    state = old.update(params, old.init(params), params)[1]
    with pytest.raises(ValueError, match=r"without grads=bf16.*mpjax\.convert"):
        new.update(params, state, params)
    params, moved = mpjax.convert(params, NARROW_GRADIENTS, new, state)
    assert error(moved.inner_state, state.inner_state) == 0
    assert mpjax.grad(lambda p: p["w"].sum(), moved)(params)["w"].dtype == jnp.bfloat16


def test_the_rows_of_a_large_embedding_sum_their_gradients_wide():
    model, tokens = mpjax.wrap(nn.Embed(4096, 64), NARROW_GRADIENTS), jnp.zeros(1000, int)
    variables = model.init(KEY, tokens)
    gradient = strict(jax.grad(lambda v: model.apply(v, tokens).sum()))(variables)
    np.testing.assert_array_equal(gradient["params"]["embedding"][0], 1000)
