"""Which layers a quantized format spares: heads and low-rank adapters, however they are written."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import mpjax
from tests.autocast.test_quantized_dot import normal
from tests.zoo.hosts import Model, Scoped

pytestmark = pytest.mark.filterwarnings("ignore:.* matmuls are emulated:UserWarning")

X = normal(8, 128)
Q, B = "int8", "bf16"


def precisions(fn, *args):
    """Those of the narrow matmuls, in order."""

    def walk(jaxpr):
        for eqn in jaxpr.eqns:
            if "spec" in eqn.params:
                yield str(eqn.params["spec"].precision)
            for inner in jax.extend.core.jaxprs_in_params(eqn.params):
                yield from walk(inner)

    return list(walk(jax.make_jaxpr(fn)(*args).jaxpr))


def of_model(body, policy="int8/f32", rules=None):
    model = Scoped(body)
    variables = jax.eval_shape(model.init, jax.random.key(0), X)
    return precisions(mpjax.wrap(model, policy, rules=rules).apply, variables, X)


def dense(x, width=128, name=None):
    return nn.Dense(width, name=name)(x)


def block(x):
    return x + dense(nn.gelu(dense(nn.LayerNorm()(x), 256)))


def weight(net, name, *shape):
    return net.param(name, nn.initializers.normal(), shape)


def tied(net, x):
    return nn.Embed(512, 128).attend(nn.LayerNorm()(block(x)))


def with_loss(net, x):
    logits = jnp.tanh(dense(block(x)) / 30) + x[:, :1]
    return jnp.einsum("tv,tv->", nn.log_softmax(logits), jnp.eye(8, 128))


def lora(x, between=lambda h: h):
    return dense(x) + 2 * dense(between(dense(x, 32)))


def merged_lora(net, x):
    return x @ (weight(net, "w", 128, 128) + weight(net, "a", 128, 32) @ weight(net, "b", 32, 128))


CASES = {
    "a lone layer": (lambda net, x: dense(x), [Q]),
    "a head": (lambda net, x: dense(nn.relu(dense(x))), [Q, B]),
    "a tied head": (tied, [Q, Q, B]),
    "two heads": (lambda net, x: [dense(h) for h in [block(x)] * 2], [Q, Q, B, B]),
    "a head and its loss": (with_loss, [Q, Q, B]),
    "an encoder has none": (lambda net, x: nn.LayerNorm()(block(block(x))), [Q] * 4),
    "an adapter": (lambda net, x: lora(x), [Q, B, B]),
    "with dropout": (lambda net, x: lora(x, lambda h: jnp.where(x[:, :32] > 0, h, 0)), [Q, B, B]),
    "in a checkpoint": (lambda net, x: lora(x, jax.checkpoint(lambda h: h / 2)), [Q, B, B]),
    "a merged adapter": (merged_lora, [B, Q]),
    "a bottleneck is none": (lambda net, x: block(lora(x, nn.gelu)), [Q] * 5),
}


@pytest.mark.parametrize("case", CASES)
def test_the_wiring_decides(case):
    body, expected = CASES[case]
    assert of_model(body) == expected


@pytest.mark.parametrize("bias", [normal(128), 0.5, None], ids=["vector", "scalar", "argument"])
def test_a_function_s_adapter_may_have_any_bias(bias):
    def layer(x, w, a, b, shift):
        return jnp.tanh(x @ w + (x @ a @ b + (shift if bias is None else bias))) @ w @ w

    args = X, normal(128, 128), normal(128, 64), normal(64, 128), np.float32(1)
    assert precisions(mpjax.autocast(layer, "int8/f32"), *args)[:3] == [Q, B, B]


def classifier(net, x):
    top = Model(lambda x: dense(nn.relu(dense(x, name="hidden")), name="head"), name="top")
    return top(x)


@pytest.mark.parametrize(
    ("policy", "rules", "expected"),
    [
        ("int8/f32", {"top/head": "int8/f32"}, [Q, Q]),
        ("bf16/f32", {"top/head": "int8/f32"}, [B, Q]),
        ("bf16/f32", {"top/head": "int8/f32", "top/hidden": "int8/f32"}, [Q, Q]),
        ("bf16/f32", {"top": "int8/f32"}, [Q, B]),
        ("int8/f32", {"top/head": "f32/f32"}, [Q]),
    ],
)
def test_a_rule_for_the_head_itself_quantizes_it(policy, rules, expected):
    assert of_model(classifier, policy, rules) == expected


def test_nnxs_lora_layer():
    layer = nnx.LoRALinear(128, 128, lora_rank=32, rngs=nnx.Rngs(0))
    assert precisions(mpjax.wrap(layer, "int8/f32"), X) == [Q, B, B]
    assert precisions(mpjax.wrap(layer, "int8/f32", rules={"lora": "int8/f32"}), X) == [Q] * 3


def test_a_function_with_a_loop_and_derivative_rules():
    @jax.custom_jvp
    def layer(x, w):
        return x @ w

    layer.defjvp(lambda primals, tangents: jax.jvp(jnp.matmul, primals, tangents))

    def fn(x, w):
        x = lax.fori_loop(0, 2, lambda _, x: jnp.tanh(x @ w), x)
        with jax.named_scope("head"):
            return layer(x, w)

    def inner(x, w):
        return jax.jvp(
            lambda w: mpjax.autocast(lambda x, w: layer(x @ w, w) @ w, "int8/f32")(x, w), (w,), (w,)
        )

    w = normal(128, 128)
    assert precisions(mpjax.autocast(fn, "int8/f32"), X, w) == [Q, B]
    assert precisions(mpjax.autocast(fn, "int8/f32", rules={"head": "int8/f32"}), X, w) == [Q, Q]
    assert precisions(inner, X, w) == [Q] * 5 + [B] * 3
    gradient = jax.grad(lambda w: mpjax.autocast(fn, "int8/f32")(X, w).sum())
    assert precisions(gradient, w).count(B) == 3


@pytest.mark.thorough
def test_inspect_gives_the_reasons():
    model = mpjax.wrap(Scoped(lambda net, x: dense(lora(x), name="out")), "int8/f32")
    variables = jax.tree.map(
        lambda x: np.ones(x.shape, x.dtype), jax.eval_shape(model.init, jax.random.key(0), X)
    )
    report = mpjax.inspect(lambda model, v, x: model.apply(v, x).mean(), model, variables, X)
    assert list(report.modules["out"].work) == [B]
    assert list(report.modules["out"].narrow_reasons) == ["it is a head, which stays bf16"]
    assert "low-rank adapter" in str(report)


@pytest.mark.parametrize("policy", ["int8/f32", "fp8/f32"])
def test_a_rule_that_multiplies_its_tangent_can_be_transposed(policy):
    layer = jax.custom_jvp(lambda x, w: jnp.tanh(x) @ w)
    layer.defjvps(lambda t, _, x, w: t @ w, lambda t, _, x, w: jnp.tanh(x) @ t)

    def loss(x, w):
        return jnp.sin(layer(layer(x, w), w) @ w).sum()

    args = X, normal(128, 128) / 12
    actual, expected = (jax.jit(jax.grad(fn))(*args) for fn in (mpjax.autocast(loss, policy), loss))
    assert np.linalg.norm(actual - expected) < 0.2 * np.linalg.norm(expected)
