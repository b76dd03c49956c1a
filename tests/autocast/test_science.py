"""Scientific and RL code, whose digits a network's rules would lose."""

import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mpjax
from tests.autocast.checks import W, X, error, matmuls, normal, strict
from tests.autocast.test_precision_rules import KEY, dtypes_under_wrap, narrow
from tests.zoo.hosts import Model

F32, BF16 = jnp.float32, jnp.bfloat16


def with_weights(fn, x):
    shapes = jax.eval_shape(Model(fn).init, KEY, x)
    return jax.tree.map(lambda s: normal(*s.shape, seed=s.size, scale=len(s) ** -0.5), shapes)


def test_a_thin_layer_stays_wide_under_wrap_but_for_a_convolution_between_layers():
    assert dtypes_under_wrap(lambda x: nn.Dense(32)(nn.Dense(32)(x[:, :2]))) == {
        "f32": 1,
        "bf16": 1,
    }
    assert dtypes_under_wrap(lambda x: nn.Conv(32, 3)(x[..., None])) == {"f32": 1}
    assert dtypes_under_wrap(lambda x: nn.Conv(32, 3, feature_group_count=32)(nn.Dense(32)(x))) == {
        "bf16": 2
    }


LATTICE = np.float32(list(itertools.product((-1, 0, 1), repeat=3)))
ANGLES = np.outer(np.arange(32), np.arange(32)) * np.pi / 16


@pytest.mark.parametrize(
    "fn",
    [
        lambda f, directions: f[:, :27] @ directions,
        lambda f, _: jnp.einsum("qd,xq->dx", np.tile(LATTICE, (2, 1))[:32], f),
        lambda f, _: f @ np.cos(ANGLES).astype(np.float32),
        lambda f, _: f @ jnp.cos(jnp.outer(jnp.arange(32.0), jnp.arange(32.0))),
    ],
)
def test_moments_and_transforms_stay_wide(fn):
    assert error(narrow(fn)(1 + X / 100, LATTICE), fn(1 + X / 100, LATTICE)) < 1e-5


@pytest.mark.parametrize("weights", [W, W.astype(BF16), np.ones((32, 32), np.float32)])
def test_weights_that_are_closed_over_are_no_table(weights):
    assert matmuls(mpjax.autocast(lambda x: x @ weights, "bf16/f32"), X) == {"bf16": 1}


def test_a_norm_or_a_penalty_is_no_distance():
    def fn(x, w):
        unit = x / jnp.sqrt((x * x).sum(-1, keepdims=True))
        return (unit + x @ w).mean() + (w * w).sum()

    assert matmuls(mpjax.autocast(fn, "bf16/f32"), X, W) == {"bf16": 1}


@pytest.mark.parametrize("actions", [6, 64])
def test_a_head_gives_the_same_logits_whether_or_not_it_is_sampled(actions):
    def logits(x):
        return nn.Dense(actions)(jnp.tanh(nn.Dense(32)(x)))

    def act(x):
        return (z := logits(x)), jax.random.categorical(KEY, z)

    weights = with_weights(logits, X)
    acting, scoring = (strict(mpjax.wrap(Model(f), "bf16/f32").apply) for f in (act, logits))
    np.testing.assert_array_equal(acting(weights, X)[0], scoring(weights, X))


def test_an_argmax_that_steers_a_later_layer_is_a_router():
    def fn(x):
        chosen = nn.Dense(32)(nn.Dense(32)(x)).argmax(-1)
        return nn.Dense(32)(x * jax.nn.one_hot(chosen, 32))

    assert dtypes_under_wrap(fn) == {"bf16": 2, "f32": 1}


@pytest.mark.parametrize("is_written_out", [False, True])
def test_one_wide_layer_widens_only_itself_in_a_custom_vjp(is_written_out):
    def field(y, first, second):
        y = y.astype(F32) @ first
        return jnp.tanh(y) @ second

    def by_hand(saved, g):
        y, first, second = saved
        hidden = jnp.tanh(y.astype(F32) @ first)
        inner = g @ second.T * (1 - hidden**2)
        return inner @ first.T, y.T @ inner, hidden.T @ g

    solve = jax.custom_vjp(field)
    backward = by_hand if is_written_out else lambda args, g: jax.vjp(field, *args)[1](g)
    solve.defvjp(lambda *args: (field(*args), args), backward)
    fn = mpjax.autocast(lambda *args: solve(*args).sum(), "bf16/f32")
    step = jax.value_and_grad(fn, (0, 1, 2))
    assert matmuls(step, X, W, normal(32, 64)) == {"f32": 4, "bf16": 3}


@pytest.mark.parametrize("policy", ["bf16/f32", "fp8/f32"])
def test_operands_that_were_widened_from_bf16_give_the_same_products(policy):
    def fn(q, k):
        q, k = (x.astype(BF16).astype(F32) for x in (q, k))
        return (q / np.sqrt(32)).reshape(4, 12, 32) @ k.T

    assert matmuls(mpjax.autocast(fn, policy), X, W) == {"bf16": 1}
    assert error(narrow(fn, policy)(X, W), strict(fn)(X, W)) < 1e-6
