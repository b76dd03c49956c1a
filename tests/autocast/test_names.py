"""The names that an author chooses decide nothing, and a profile shows theirs alone."""

import functools
import re
import statistics

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest

import mpjax
from tests.autocast.checks import matmul_dtypes
from tests.modules.helpers import matmuls
from tests.reading import is_chunked
from tests.zoo.layouts import MODELS

KEY = jax.random.key(0)
# What JAX, Flax or mpjax call something of their own.
NAMES = [
    "transpose",
    "jvp",
    "rematted_computation",
    "checkpoint",
    "softmax",
    "relu",
    "promote_dtype",
]


class Net(nn.Module):
    last: str

    @nn.compact
    def __call__(self, tokens):
        x = nn.relu(nn.Dense(64)(nn.Embed(1024, 64)(tokens)))
        return nn.Dense(1024, name=self.last)(x)


def training_step(last):
    """The program that an NVIDIA card would get, and the report on it."""
    model, tokens = mpjax.wrap(Net(last), "int8/f32"), jax.ShapeDtypeStruct((4096,), jnp.int32)
    params = jax.eval_shape(model.init, KEY, tokens)
    state = jax.eval_shape(mpjax.optimizer(optax.sgd(1.0), "int8/f32").init, params)

    def loss(model, params, y):
        return optax.softmax_cross_entropy_with_integer_labels(model.apply(params, y), y).mean()

    def step(params, state, y):
        grads = mpjax.grad(functools.partial(loss, model), state)(params, y)["params"]
        return [grads[name] for name in ("Embed_0", "Dense_0", last)]  # With no names.

    traced = jax.jit(step).trace(params, state, tokens)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    return text, mpjax.inspect(loss, model, params, tokens)


@pytest.mark.thorough
@pytest.mark.parametrize("name", NAMES[:3])
def test_a_layer_is_quantized_and_chunked_whatever_its_name(name):
    found, report = training_step(name)
    assert found == training_step("head")[0]
    assert "i8" in matmul_dtypes(found)
    assert is_chunked(report)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("staged", [lambda fn: fn, jax.jit], ids=["direct", "jitted"])
def test_a_cast_counts_whatever_its_helper_is_called(name, staged):
    def helper(x):
        return x.astype(jnp.float32)

    helper.__name__ = helper.__qualname__ = name
    helper.__code__ = helper.__code__.replace(co_name=name, co_qualname=name)
    fn = mpjax.autocast(lambda w, x: staged(helper)(jnp.tanh(x @ w)) @ w, "bf16/f32")
    assert matmuls(fn, jnp.ones((64, 64)), jnp.ones((8, 64))) == ["bf16", "f32"]


@pytest.mark.thorough
def test_a_profile_names_each_operation_briefly_and_after_one_layer():
    def names_in(model):
        gradient = jax.jit(jax.grad(lambda p, x: (model.apply(p, x) ** 2).sum()))
        return re.findall(r'op_name="([^"]*)"', gradient.lower(params, x).compile().as_text())

    model, x = MODELS["attention"], jax.ShapeDtypeStruct((2, 64, 32), jnp.float32)
    params = jax.eval_shape(model.init, KEY, x)
    ours, plain = names_in(mpjax.wrap(model, "bf16/f32")), names_in(model)
    layer = r"Attending_\d/(?:MultiHeadAttention_0|Block_0/Dense_\d)"
    layers = [set(re.findall(layer, name)) for name in ours]
    assert max(map(len, layers)) == 1
    assert statistics.median(map(len, ours)) <= 2 * statistics.median(map(len, plain))
