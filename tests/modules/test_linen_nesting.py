"""Wrapped linen modules inside others, and linen's transforms inside and around them."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

import mpjax
from tests.modules.helpers import KEY, X, abstract_init, assert_close, dtypes, matmuls
from tests.zoo.hosts import Model
from tests.zoo.linen_models import Autoencoder, Block, Noisy, Step

STACKED = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}


class SetupHost(nn.Module):
    wrap: object

    def setup(self):
        self.model = self.wrap(Autoencoder())

    def __call__(self, x):
        return self.model.decode(self.model.encoder(x) + self.model.encode(x))


def host(body):
    return lambda wrap: Model(lambda x: body(wrap, x))


def twice(module, x):
    return module(module(x))


def scanned(wrap, x):
    return nn.scan(nn.remat(Step), length=2, **STACKED)()(x, None)[0]


def scan_around_instance(wrap, x):
    return nn.scan(lambda m, c, _: m(c, None), length=2, **STACKED)(wrap(Step()), x, None)[0]


def scan_around_class(wrap, x):
    return nn.scan(type(wrap(Step(parent=None))), length=2, **STACKED)()(x, None)[0]


def shared_with_the_host(wrap, x):
    dense = wrap(nn.Dense(16))
    return wrap(nn.Sequential([dense, nn.Dense(16)]))(dense(x))


MODELS = {
    "inline": host(lambda wrap, x: wrap(nn.Dense(16))(wrap(nn.Dense(16))(x))),
    "inline, called twice": host(lambda wrap, x: twice(wrap(Noisy()), x)),
    "inline, with the host's submodules": host(shared_with_the_host),
    "in setup": SetupHost,
    "in a field": lambda wrap: nn.Sequential([wrap(Block()), wrap(Autoencoder())]),
    "scan and remat inside": lambda wrap: wrap(host(scanned)(None)),
    "vmap inside": lambda wrap: wrap(nn.vmap(Block, **STACKED)()),
    "jit inside": lambda wrap: wrap(nn.jit(Block)()),
    "scan around an instance": host(scan_around_instance),
    "scan around its class": host(scan_around_class),
    "vmap around its class": lambda wrap: nn.vmap(type(wrap(Block())), **STACKED)(),
    "remat around": host(lambda wrap, x: nn.remat(lambda m, x: m(x))(wrap(Autoencoder()), x)),
    "jit around its class": lambda wrap: nn.jit(type(wrap(Autoencoder())))(),
    "an RNN's cell": lambda wrap: nn.RNN(wrap(nn.SimpleCell(16, recurrent_kernel_init=nn.ones))),
}


def run(model, x):
    variables = model.init(KEY, x)
    return variables, model.apply(variables, x, rngs={"dropout": KEY}, mutable=True)


@pytest.mark.parametrize("build", MODELS.values(), ids=MODELS)
def test_it_stores_and_computes_under_the_policy(build):
    model, x = build(lambda module: mpjax.wrap(module, "bf16/bf16")), jnp.stack([X, X])
    variables = abstract_init(model, x)
    original = abstract_init(build(lambda module: module), x)
    assert jax.tree.map(jnp.shape, variables) == jax.tree.map(jnp.shape, original)
    assert dtypes(variables["params"]) == {"bfloat16"}
    found = matmuls(lambda v: model.apply(v, x, rngs={"dropout": KEY}, mutable=True), variables)
    assert set(found) == {"bf16"}


@pytest.mark.slow
@pytest.mark.parametrize("build", MODELS.values(), ids=MODELS)
def test_under_f32_it_equals_the_original(build):
    model, x = build(lambda module: mpjax.wrap(module, "f32/f32")), jnp.stack([X, -X])
    expected = jax.jit(lambda: run(build(lambda module: module), x))()
    assert_close(jax.jit(lambda: run(model, x))(), expected, 1e-4)


def test_the_host_keeps_its_own_precision():
    model = Model(lambda x: mpjax.wrap(nn.Dense(16), "bf16/bf16")(x) + nn.Dense(16)(x))
    variables = abstract_init(model, X)
    assert [dtypes(v) for v in variables["params"].values()] == [{"bfloat16"}, {"float32"}]
    assert matmuls(model.apply, variables, X) == ["bf16", "f32"]


def test_the_innermost_wrap_wins():
    inner = mpjax.wrap(Block(), "f32/f32", {"mlp": "bf16/f32"})
    model = mpjax.wrap(nn.Sequential([inner, Block()]), "f16/f16", {"*/router": "f16/bf16"})
    variables = abstract_init(model, X)
    assert dtypes(variables["params"]["layers_0"]) == {"float32"}
    assert dtypes(variables["params"]["layers_1"]) == {"float16", "bfloat16"}
    assert matmuls(model.apply, variables, X) == ["f32", "bf16", "f16", "f16"]


def test_a_bound_module_as_an_argument():
    class Head(nn.Module):
        def __call__(self, x, embed):
            return embed.attend(x)

    model = Model(lambda x: mpjax.wrap(Head(), "bf16/f32")(x, nn.Embed(5, 16)))
    assert matmuls(model.apply, abstract_init(model, X), X) == ["bf16"]


def test_rules_see_nothing_of_a_model_that_is_applied_inside():
    frozen = abstract_init(Block(), X)

    def loss(variables, frozen):
        body = Model(lambda x: Block(parent=None).apply(frozen, nn.Dense(16, name="mlp")(x)))
        return mpjax.wrap(body, "bf16/f32", {"mlp": "f32/f32"}).apply(variables, X)

    variables = {"params": {"mlp": frozen["params"]["mlp"]}}
    assert matmuls(loss, variables, frozen) == ["f32", "bf16", "bf16"]
