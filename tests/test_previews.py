"""JAX's coming defaults, under which a checkpoint or a custom derivative is traced another way."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.ad_checkpoint import checkpoint_name

import mpjax
from mpjax._ops import thresholds
from tests.autocast.checks import error, matmul_dtypes, normal, strict
from tests.reading import is_chunked, is_fused, static_report

FLAGS = ("jax_remat3", "jax_custom_vjp3", "jax_custom_jvp3")
TOKENS = np.random.default_rng(0).integers(0, 128, (2, 32))


@jax.custom_vjp
def project(x, w):
    return x @ w


project.defvjp(
    lambda x, w: (x @ w, (x, w)),
    lambda saved, g: (g @ saved[1].T, jnp.einsum("bti,bto->io", saved[0], g)),
)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = x + nn.MultiHeadAttention(2, use_bias=False)(nn.LayerNorm()(x))
        hidden = nn.relu(checkpoint_name(nn.Dense(32)(x), "hidden"))
        return x + project(hidden, self.param("w", nn.initializers.normal(), (32, 32)))


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        policy = jax.checkpoint_policies.save_only_these_names("hidden")
        x = nn.remat(Block, policy=policy)()(nn.Embed(128, 32)(tokens))
        return nn.Dense(128)(nn.gelu(nn.Dense(32)(nn.relu(nn.Dense(32)(x)) + x)))


def loss_of(model):
    def loss(params):
        logits = model.apply(params, TOKENS)
        return optax.softmax_cross_entropy_with_integer_labels(logits, TOKENS).mean()

    return loss


@pytest.fixture(scope="module")
def reference():
    shapes = jax.eval_shape(Transformer().init, jax.random.key(0), TOKENS)
    params = jax.tree.map(lambda x: normal(*x.shape, seed=x.size, scale=0.2), shapes)
    return params, strict(jax.grad(loss_of(Transformer())))(params)


@pytest.mark.thorough
@pytest.mark.parametrize("flag", FLAGS, indirect=True)
def test_a_transformer_trains_narrow_fused_and_chunked(reference, flag, monkeypatch):
    monkeypatch.setattr(thresholds, "CHUNKED_LOGITS", 2**13)
    monkeypatch.setattr(thresholds, "CHUNKED_CLASSES", 128)
    monkeypatch.setattr(thresholds, "CPU_CHUNK", thresholds.Chunk(2**12, 16))
    params, expected = reference
    state = mpjax.optimizer(optax.sgd(1.0), "f16/f32").init(params)
    model = mpjax.wrap(Transformer(), "f16/f32")
    loss = loss_of(model)
    traced = strict(lambda params, state: mpjax.grad(loss, state)(params)).trace(params, state)
    report = static_report(lambda model, params: loss_of(model)(params), model, params)
    assert is_fused(report)
    assert is_chunked(report)
    assert set(matmul_dtypes(traced.lower(lowering_platforms=("cuda",)).as_text())) == {"f16"}
    assert error(traced.lower().compile()(params, state), expected) < 0.03
