"""What the backward pass keeps."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import mpjax
from tests.autocast.checks import W, X, error, matmuls, normal, rounded, strict
from tests.autocast.test_precision_rules import SOFTMAXES, centred, inverse_deviation

POLICIES = jax.checkpoint_policies
TOKENS = 256


def kept(fn, *args):
    """The sizes and dtypes of the kept tensors that grow with the batch."""
    leaves = jax.tree.leaves(jax.eval_shape(lambda *args: jax.vjp(fn, *args)[1], *args))
    return sorted((leaf.size, leaf.dtype.name) for leaf in leaves if leaf.size >= TOKENS * 32)


def norm(x):
    return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)


def transformer_layer(x, w):
    x = x + x @ w
    h = norm(x)
    q, k, v = h @ w, h @ w.T, h @ -w
    x = x + jax.nn.softmax(jnp.where(jnp.tri(len(x)), q @ k.T / 4, -1e9)) @ v
    h = norm(x)
    return x + (jax.nn.silu(h @ w) * (h @ w.T)) @ w


def test_a_transformer_keeps_few_tensors_and_all_narrow():
    tensors = kept(mpjax.autocast(transformer_layer, "bf16/f32"), normal(TOKENS, 32), W)
    # x; two streams and their norms; q, k, v and the result; the gate, its partner, their product.
    assert tensors == [(TOKENS * 32, "bfloat16")] * 12


def pooled_layer(x, w):
    h = jax.nn.relu((x @ w) @ w + 1)
    return lax.reduce_window(h, -jnp.inf, lax.max, (2, 1), (1, 1), "SAME") @ w


def scanned_layers(x, w):
    return lax.scan(lambda x, _: (jax.nn.gelu(x @ w) @ w, None), x, length=3)[0]


def checkpointed_layers(x, w):
    return jax.checkpoint(lambda h: h + jnp.tanh(norm(h) @ w) @ w)(x + x @ w) @ w


def with_its_dots_saved(x, w):
    return jax.checkpoint(lambda h: jnp.tanh(h @ w) @ w, policy=POLICIES.dots_saveable)(x)


@pytest.mark.parametrize(
    "fn",
    [transformer_layer, pooled_layer, scanned_layers, checkpointed_layers, with_its_dots_saved],
)
def test_f16_keeps_no_more_bytes_than_bf16(fn):
    def saved(policy):
        x = jnp.asarray(normal(TOKENS, 32))
        tensors = kept(mpjax.autocast(lambda w: fn(jnp.sin(x @ w), w), policy), W)
        return sum(size * jnp.dtype(dtype).itemsize for size, dtype in tensors)

    # The argument itself is in memory anyway, and under f16 it is what is kept.
    assert saved("f16/f32") <= saved("bf16/f32") + 2 * TOKENS * 32


def test_a_relu_layer_keeps_one_tensor():
    fn = mpjax.autocast(lambda x, w: jax.nn.relu(x @ w + 1) @ w, "bf16/f32")
    assert kept(fn, normal(TOKENS, 32), W) == [(TOKENS * 32, "bfloat16")] * 2


@pytest.mark.parametrize("form", ["JAX's", "written", "reciprocal", "masked"])
def test_a_softmax_keeps_only_the_copy_that_the_next_matmul_reads(form):
    fn = mpjax.autocast(lambda x, w: SOFTMAXES[form](x @ w) @ w, "bf16/f32")
    assert kept(fn, normal(TOKENS, 32), W) == [(TOKENS * 32, "bfloat16")] * 2


NORMS = {
    "centred": lambda x: centred(x) * inverse_deviation(x),
    "over the batch": lambda x: x / jnp.sqrt((x**2).mean(0) + 1e-6),
    "by a product": lambda x: (x * x).sum(-1)[:, None] ** -0.5 * x,
    "by a jitted power": lambda x: x * lax.rsqrt(jax.jit(lambda x: x**2.0)(x).mean(-1)[:, None]),
    "by a length": lambda x: x / jnp.linalg.norm(x, axis=-1, keepdims=True),
}


@pytest.mark.parametrize("form", NORMS)
def test_a_norm_keeps_a_narrow_copy_of_its_operand(form):
    fn = mpjax.autocast(lambda x, w: NORMS[form](x + x @ w) @ w, "bf16/f32")
    assert kept(fn, normal(TOKENS, 32), W) == [(TOKENS * 32, "bfloat16")] * 3


def test_a_value_that_three_matmuls_read_is_kept_once():
    def one(x, w):
        return jnp.tanh(x @ w) @ w

    def three(x, w):
        h = jnp.tanh(x @ w)
        return h @ w + h @ w.T + h @ -w

    once, thrice = (
        kept(mpjax.autocast(fn, "bf16/f32"), normal(TOKENS, 32), W) for fn in (one, three)
    )
    assert thrice == once == [(TOKENS * 32, "bfloat16")] * 3


@pytest.mark.parametrize("policy", ["bf16/f32", "bf16/f32,saved=int8"])
def test_the_forward_pass_rounds_only_around_its_matmuls(policy):
    def fn(x, w):
        return jax.nn.softmax(jnp.tanh(NORMS["centred"](x) @ w) @ w) @ w

    def bf16(x):
        return rounded(np.float32(x), jnp.bfloat16)

    x, w = np.float64(X), bf16(W)
    h = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    weights = np.exp(bf16(np.tanh(bf16(bf16(h) @ w))) @ w)
    expected = bf16(weights / weights.sum(-1, keepdims=True)) @ w
    found = strict(lambda x: jax.vjp(mpjax.autocast(fn, policy), x, W)[0])(X)
    assert error(found, expected) < 1e-4 < 1e-3 < error(fn(X, W), expected)


def test_a_scan_stacks_only_narrow_tensors():
    def fn(x, w):
        return lax.scan(lambda x, _: (jax.nn.gelu(x @ w) @ w, None), x, length=3)[0]

    tensors = kept(mpjax.autocast(fn, "bf16/f32"), normal(TOKENS, 32), W)
    assert tensors == [(3 * TOKENS * 32, "bfloat16")] * 3


@pytest.mark.thorough
@pytest.mark.parametrize("is_inside", [True, False])
@pytest.mark.parametrize(
    "policy",
    [
        None,
        POLICIES.dots_saveable,
        POLICIES.dots_with_no_batch_dims_saveable,
        POLICIES.save_only_these_names("hidden"),
        POLICIES.offload_dot_with_no_batch_dims("device", "pinned_host"),
    ],
)
def test_a_checkpoints_policy_saves_the_matmuls_that_it_would_in_f32(policy, is_inside):
    def fn(x, w):
        h = jax.ad_checkpoint.checkpoint_name(jnp.sin(x @ w), "hidden") @ w
        return jnp.sin(jnp.einsum("bi,bij->bj", h, jnp.broadcast_to(w, (48, 32, 32)))).sum()

    plain = jax.checkpoint(fn, policy=policy)
    narrow = jax.checkpoint(mpjax.autocast(fn, "f16/f32"), policy=policy)
    narrow = mpjax.autocast(plain, "f16/f32") if is_inside else narrow
    plain, narrow = (jax.value_and_grad(f, (0, 1)) for f in (plain, narrow))
    assert matmuls(narrow, X, W) == {"f16": matmuls(plain, X, W)["f32"]}
    assert error(jax.jit(narrow)(X, W)[1], jax.jit(jax.grad(fn, (0, 1)))(X, W)) < 5e-3
