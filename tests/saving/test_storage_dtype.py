"""Where storage is narrower than compute, activations are saved in it."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import mpjax
from examples import lattice_boltzmann
from tests.autocast.checks import error, normal, strict
from tests.marks import slow_but
from tests.zoo.layouts import KEY, MODELS, X, saved_bytes, step

BUDGET = {"f32/f16": 1e-3, "f32/bf16": 8e-3}


def stored(name, policy):
    """Weights that the storage dtype holds exactly, in f32."""
    variables = jax.jit(mpjax.wrap(MODELS[name], policy).init)(KEY, X)
    return jax.tree.map(lambda x: x.astype(np.float32), variables)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "case",
    slow_but(
        [("attention", "f32/f16"), ("relu", "f32/bf16")],
        [(name, policy) for name in MODELS for policy in BUDGET],
    ),
)
def test_the_loss_is_f32s_and_the_gradient_errs_as_the_storage_dtype_does(case):
    name, policy = case
    variables = stored(name, policy)
    (exact, expected), (loss, found) = (step(MODELS[name], p, variables) for p in (None, policy))
    assert abs(loss / exact - 1) < 1e-6
    assert 1e-5 < error(found, expected) < BUDGET[policy]


@pytest.mark.thorough
def test_saved_wide_keeps_f32s_gradient():
    variables = stored("attention", "f32/f16")
    found, expected = (
        step(MODELS["attention"], p, variables) for p in ("f32/f16,saved=wide", None)
    )
    assert error(found, expected) < 1e-5


@pytest.mark.parametrize("name", MODELS)
def test_it_saves_at_most_what_bf16_compute_does_and_int8_less(name):
    variables = jax.eval_shape(MODELS[name].init, KEY, X)
    variables = jax.tree.map(lambda x: np.ones(x.shape, x.dtype), variables)
    policies = "f32/f16,saved=int8", "f32/f16", "bf16/f32"
    codes, narrow, peer = (saved_bytes(MODELS[name], each, variables) for each in policies)
    assert codes < narrow < 1.1 * peer


@pytest.mark.cpu
@pytest.mark.parametrize("policy", ["f32/f16", "f32/bf16"])
def test_a_cpu_keeps_the_copies_and_not_their_sources(policy):
    plain = nn.Sequential([x for _ in range(8) for x in (nn.Dense(64), nn.relu)])
    x = jax.ShapeDtypeStruct((4096, 64), jnp.float32)

    def temporary(model):
        step = jax.jit(jax.grad(lambda params, x: jnp.square(model.apply(params, x)).sum()))
        params = jax.eval_shape(model.init, jax.random.key(0), x)
        return step.lower(params, x).compile().memory_analysis().temp_size_in_bytes

    assert temporary(mpjax.wrap(plain, policy)) < temporary(plain) / 2


@pytest.mark.parametrize("size", [1e-60, 1e60])
def test_a_copy_of_f64_keeps_its_range(size):
    def loss(w, x):
        return (jax.nn.relu(x @ w) @ w).sum() / size

    with jax.enable_x64():
        args = jnp.asarray(normal(32, 32), np.float64), size * np.float64(normal(64, 32, seed=1))
        found = strict(jax.grad(mpjax.autocast(loss, "f64/f16/f64")))(*args)
        assert 1e-6 < error(found, jax.grad(loss)(*args)) < 1e-3


@pytest.mark.thorough
@pytest.mark.parametrize("is_inside", [True, False])
def test_the_adjoint_of_a_simulation_saves_one_narrow_state_a_step(is_inside):
    steps, policy = 6, "f32/f16"
    start = np.float16(lattice_boltzmann.equilibrium(*lattice_boltzmann.vortex(32, 0)))

    def energy(advance, populations):
        last = lax.scan(lambda f, _: (advance(f), None), populations, length=steps)[0]
        return (1e2 * last.astype(np.float32) ** 2).sum()

    def ours(f):
        if is_inside:
            return energy(mpjax.autocast(lattice_boltzmann.step, policy), f)
        return mpjax.autocast(energy, f"{policy}/f32")(lattice_boltzmann.step, f)

    saved = jax.tree.leaves(jax.eval_shape(lambda f: jax.vjp(ours, f)[1], start))
    stacks = [x for x in saved if x.shape[:1] == (steps,)]
    assert sum(x.size * x.dtype.itemsize for x in stacks) < 1.1 * steps * start.nbytes
    expected = jax.jit(jax.grad(energy, 1), static_argnums=0)(
        lattice_boltzmann.step, np.float32(start)
    )
    assert error(strict(jax.grad(ours))(start), expected) < 2e-3


def decaying(w, x):
    def step(x, _):
        return x * jnp.exp(-6 * abs(w[0])), jnp.log(x).sum()

    return lax.scan(step, abs(x) + 0.1, length=8)[1].sum()


def springs(w, x):
    def step(x, _):
        stretch = x - jnp.roll(x, 1, -1)
        return x - 0.1 * w[0] * stretch**3 + 0.01 * w[1], None

    return lax.scan(step, x, length=8)[0].std()


def regression(w, x):
    def predicted(w):
        return jnp.tanh(jnp.tanh(x @ w) @ w) @ w

    return jax.checkpoint(
        lambda h: ((jnp.tanh(h @ w) @ w - lax.stop_gradient(predicted(w)) - 1e-4) ** 2).sum()
    )(jnp.tanh(x @ w))


def rectified(w, x):
    x = x @ w
    for _ in range(3):
        x = jax.checkpoint(lambda h: h + jax.nn.relu(h @ w) @ w)(x)
    return (x**2).sum()


@pytest.mark.parametrize("loss", [decaying, springs, regression, rectified])
def test_no_copy_reaches_a_step_that_the_forward_pass_took_wide(loss):
    w, x = normal(32, 32, scale=0.2), normal(256, 32, seed=1)
    args = np.float16(w), np.float16(100 + x / 8 if loss is springs else x)
    found, expected = (
        strict(jax.grad(mpjax.autocast(loss, policy)))(np.float32(args[0]), args[1])
        for policy in ("f32/f16/f32,budget=0.5", "f32/f32")
    )
    assert error(found, expected) < 1e-3
