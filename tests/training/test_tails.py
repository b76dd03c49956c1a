"""No whole logits in a scoring pass, or inside the author's own loop or `shard_map`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import P, lax

import mpjax
from tests.autocast.checks import error, strict
from tests.devices import make_mesh
from tests.marks import slow_but
from tests.training.test_heads import (
    CLASSES,
    TOKENS,
    Model,
    integer_loss,
    loops_and_wholes,
    own_rule,
    parameters,
    picked,
    small_heads,  # noqa: F401
)


def in_shard_map(fn, y):
    mesh = make_mesh((1,), ("data",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(fn, mesh=mesh, in_specs=P("data"), out_specs=P("data"))(y)


def in_a_loop(fn, y):
    return lax.map(fn, y[None])[0]


AROUND = {
    "nothing": lambda fn, y: fn(y),
    "a loop": in_a_loop,
    "a checkpoint": lambda fn, y: jax.checkpoint(fn)(y),
    "a checkpoint in a loop": lambda fn, y: in_a_loop(jax.checkpoint(fn), y),
    "a jit in a loop": lambda fn, y: in_a_loop(jax.jit(fn), y),
    "a branch": lambda fn, y: lax.cond(y[0, 0] >= 0, fn, lambda y: y * 0.0, y),
    "a shard_map": in_shard_map,
    "a loop in a shard_map": lambda fn, y: in_shard_map(lambda y: in_a_loop(fn, y), y),
}


def scores_of(model, around, of_logits=picked):
    return lambda p, y: AROUND[around](lambda y: of_logits(model.apply(p, y), y), y)


def gradient_of(scores, policy):
    state = mpjax.optimizer(optax.sgd(1.0), policy).init(parameters())
    return mpjax.grad(lambda p, y: scores(p, y).mean(), state)


@pytest.mark.parametrize("around", slow_but(["nothing", "a loop in a shard_map"], AROUND))
def test_scoring_keeps_no_whole_logits(around):
    args = parameters(), TOKENS
    ours, whole = (
        mpjax.autocast(scores_of(mpjax.wrap(Model(), policy), around), policy)
        for policy in ("bf16/f32", "bf16/f32,fuse=off")
    )
    assert loops_and_wholes(ours, *args) == (1, False)
    assert loops_and_wholes(whole, *args) == (0, True)
    np.testing.assert_allclose(strict(ours)(*args), strict(whole)(*args), rtol=1e-5)


@pytest.mark.thorough
@pytest.mark.parametrize("around", slow_but(["a loop", "a shard_map"], list(AROUND)[1:]))
def test_training_keeps_no_whole_logits(around):
    args, step = (parameters(), TOKENS), scores_of(mpjax.wrap(Model(), "bf16/f32"), around)
    exact = jax.grad(lambda p, y: scores_of(Model(), "nothing")(p, y).mean())
    assert not loops_and_wholes(gradient_of(step, "bf16/f32"), *args)[1]
    assert error(strict(gradient_of(step, "bf16/f32"))(*args), jax.jit(exact)(*args)) < 0.02


@pytest.mark.thorough
@pytest.mark.parametrize("staged", [pytest.param(lambda fn: fn, marks=pytest.mark.slow), jax.jit])
def test_a_scoring_function_keeps_its_derivative_rules(staged):
    def doubled(logits, y):  # Its rule gives twice the true gradient.
        return own_rule(logits, jax.nn.one_hot(y, CLASSES))

    args, plain = (parameters(), TOKENS), scores_of(Model(), "nothing", doubled)
    scores = staged(mpjax.autocast(plain, "bf16/f32"))
    exact = jax.jit(jax.grad(lambda p, y: plain(p, y).mean()))(*args)
    assert loops_and_wholes(scores, *args) == (1, False)
    assert loops_and_wholes(gradient_of(scores, "bf16/f32"), *args) == (1, False)
    for step in (gradient_of(scores, "bf16/f32"), jax.grad(lambda p, y: scores(p, y).mean())):
        assert error(strict(step)(*args), exact) < 0.02


@pytest.mark.parametrize("policy", ["bf16/f32,saved=int8", "fp8/f32,grads=bf16,stream=bf16"])
def test_no_option_brings_the_logits_back(policy):
    args, scores = (parameters(), TOKENS), scores_of(mpjax.wrap(Model(), policy), "a loop")
    assert not loops_and_wholes(mpjax.autocast(scores, policy), *args)[1]
    assert not loops_and_wholes(gradient_of(scores, policy), *args)[1]


@pytest.mark.thorough
def test_scoring_under_vmap_and_under_another_autocast():
    plain, batches = scores_of(Model(), "nothing"), np.stack([TOKENS, TOKENS[::-1]])
    scores = mpjax.autocast(plain, "bf16/f32")
    mapped = jax.vmap(scores, (None, 0))
    assert error(strict(mapped)(parameters(), batches)[1], plain(parameters(), batches[1])) < 0.01
    assert loops_and_wholes(mpjax.autocast(scores, "f16/f32"), parameters(), TOKENS) == (1, False)


@pytest.mark.thorough
def test_an_nnx_model_changes_once_although_its_loss_is_traced_twice():
    class Net(nnx.Module):
        def __init__(self):
            self.embed = nnx.Embed(CLASSES, 32, rngs=nnx.Rngs(0))
            self.calls = nnx.Variable(jnp.zeros((), int))

        def __call__(self, tokens):
            return self.embed.attend(self.embed(tokens))

    def loss_fn(model, y):
        model.calls[...] += 1
        graph, state = nnx.split(model)
        return in_a_loop(lambda y: integer_loss(nnx.merge(graph, state, copy=True)(y), y), y).mean()

    model = mpjax.wrap(Net(), "bf16/f32")
    opt = nnx.Optimizer(model, mpjax.optimizer(optax.sgd(1.0), "bf16/f32"), wrt=nnx.Param)
    step = nnx.jit(lambda model, opt: mpjax.grad(loss_fn, opt)(model, TOKENS))
    assert f"x70x{CLASSES}x" not in step.lower(model, opt).as_text()
    assert error(step(model, opt), nnx.grad(loss_fn)(Net(), TOKENS)) < 0.02
    assert model.calls[...] == 1


@pytest.mark.thorough
def test_a_constant_beside_the_logits_in_a_shard_map():
    def of_allowed(logits, y):
        return picked(jnp.where(np.arange(CLASSES) < 190, logits, -1e9), y % 190)

    def sharded(p, y):
        scores = jax.jit(scores_of(mpjax.wrap(Model(), "bf16/f32"), "nothing", of_allowed))
        return gradient_of(scores, "bf16/f32")(p, y)

    mesh = make_mesh((1,), ("data",), (jax.sharding.AxisType.Auto,))
    step = jax.shard_map(sharded, mesh=mesh, in_specs=(P(), P("data")), out_specs=P())
    exact = jax.grad(lambda p: scores_of(Model(), "nothing", of_allowed)(p, TOKENS).mean())
    assert not loops_and_wholes(step, parameters(), TOKENS)[1]
    assert error(strict(step)(parameters(), TOKENS), jax.jit(exact)(parameters())) < 0.02
