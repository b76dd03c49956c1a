"""Attention as people write it. Each form takes q, k and v as (batch, length, heads, depth)."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

import mpjax
from mpjax._jaxpr.control import read
from mpjax._ops.attention import attention_p
from tests.autocast.checks import normal

LOWEST = float(np.finfo(np.float32).min)
KEY = jax.random.key(0)


def operands(rows=48, columns=None, heads=2, seed=0):
    """q, k, v, a learned bias, and which keys are real: example 2 is padded on the left."""
    columns = columns or rows
    shapes = [(2, rows, heads, 16), *[(2, columns, heads, 16)] * 2, (heads, rows, columns)]
    is_real = np.arange(columns) >= np.array([[0], [5]])
    return (*(normal(*shape, seed=seed + i) for i, shape in enumerate(shapes)), is_real)


def scores(q, k):
    return jnp.einsum("bqhd,bkhd->bhqk", q, k) / 4


def mix(logits, v, after=lambda w: w):
    return jnp.einsum("bhqk,bkhd->bqhd", after(jax.nn.softmax(logits)), v)


def distances(q, k):
    return jnp.arange(q.shape[1])[:, None] - jnp.arange(k.shape[1])


def gpt2(q, k, v, bias, is_real):
    causal = np.tril(np.ones((1, 1, 64, 64), bool))[..., : q.shape[1], : k.shape[1]]
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    logits = jnp.where(causal, q @ k.mT * (1 / jnp.sqrt(16.0)), -1e4)
    return (jax.nn.softmax(logits) @ v).swapaxes(1, 2)


def gemma(q, k, v, bias, is_real):
    batch, rows, heads, depth = q.shape
    grouped = q.reshape(batch, rows, 1, heads, depth) * depth**-0.5
    logits = jnp.einsum("BTKGH,BSKH->BTKGS", grouped, k[:, :, :1]).reshape(batch, rows, heads, -1)
    window = (distances(q, k) >= 0) & (distances(q, k) < 9)
    logits = jnp.where(window[:, None], jnp.tanh(logits / 5) * 5, -2.3819763e38)
    weights = jax.nn.softmax(logits).reshape(batch, rows, 1, heads, -1)
    return jnp.einsum("BTKGS,BSKH->BTKGH", weights, v[:, :, :1]).reshape(q.shape)


def keys_first(q, k, v, bias, is_real):
    logits = jnp.einsum("bkhd,bqhd->kbqh", k, q / 4)
    e = jnp.exp(logits - logits.max(0))
    return jnp.einsum("bkhd,kbqh->bqhd", v, e / e.sum(0))


def flax_padded(q, k, v, bias, is_real):
    mask = nn.combine_masks(nn.make_causal_mask(is_real), nn.make_attention_mask(is_real, is_real))
    return nn.dot_product_attention(q, k, v, mask=mask)


def hugging_face(q, k, v, bias, is_real):
    mask = nn.combine_masks(
        is_real[:, None, None] * jnp.ones((q.shape[1], 1)), nn.make_causal_mask(is_real)
    )
    return mix(
        scores(q, k) + jax.lax.select(mask > 0, jnp.zeros_like(mask), jnp.full_like(mask, LOWEST)),
        v,
    )


def in_a_scan(q, k, v, bias, is_real):
    mask = nn.make_causal_mask(q[..., 0, 0])
    layer = jax.checkpoint(lambda q, _: (nn.dot_product_attention(q, k, v, mask=mask), None))
    return jax.lax.scan(layer, q, length=1)[0]


def mapped(q, k, v, bias, is_real):
    def one(q, k, v):
        return jax.nn.softmax(q @ k.T / 4 + jnp.triu(jnp.full((len(q), len(k)), -jnp.inf), 1)) @ v

    return jax.vmap(jax.vmap(one, 1, 1))(q, k, v)


def causal_scores(q, k, fill=-1e30):
    return jnp.where(distances(q, k) >= 0, scores(q, k), fill)


def sink_as_a_column(q, k, v, bias, is_real):
    logits = causal_scores(q, k)
    sinks = jnp.broadcast_to(bias[:, :1, :1], (*logits.shape[:-1], 1))
    logits = jnp.concatenate([logits, sinks], -1)
    return mix(logits - logits.max(-1, keepdims=True), v, lambda weights: weights[..., :-1])


def sink_in_the_denominator(q, k, v, bias, is_real):
    logits, sinks = jnp.where(is_real[:, None, None], causal_scores(q, k), -1e30), bias[:, :1, :1]
    peak = jnp.maximum(logits.max(-1, keepdims=True), sinks)
    e = jnp.exp(logits - peak)
    return jnp.einsum("bhqk,bkhd->bqhd", e / (e.sum(-1, keepdims=True) + jnp.exp(sinks - peak)), v)


def softmax_where(q, k, v, bias, is_real):
    weights = jax.nn.softmax(scores(q, k), where=(distances(q, k) >= 0) & is_real[:, None, None])
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v)


def with_lengths(q, k, v, bias, is_real):
    lengths = is_real.sum(-1, dtype=jnp.int32)
    return jax.nn.dot_product_attention(q, k, v, is_causal=True, key_value_seq_lengths=lengths)


def packed_window(q, k, v, bias, is_real):
    same = is_real[:, None, :, None] == is_real[:, None, None, :]
    return jax.nn.dot_product_attention(q, k, v, mask=same, local_window_size=(7, 0))


def exponentials(logits):
    return jnp.exp(logits - logits.max(-1, keepdims=True))


def weighted(e, v):
    return jnp.einsum("bhqk,bkhd->bqhd", e, v)


def divided_last(q, k, v, bias, is_real, has_sink=False):
    """Grouped heads are merged for the exponentials, and split again for the values."""
    (batch, rows, heads, _), columns = q.shape, k.shape[1]
    q = jnp.concatenate([q, q[..., ::-1]], 2).reshape(batch, rows, heads, 2, -1)
    logits = jnp.einsum("bqhgd,bkhd->bhgqk", q, k) / 4
    logits = jnp.where(distances(q, k) >= 0, logits, -1e30).reshape(batch, -1, rows, columns)
    if has_sink:
        sinks = jnp.broadcast_to(bias[:, :2, :1].reshape(-1, 1, 1), (*logits.shape[:-1], 1))
        logits = jnp.concatenate([logits, sinks], -1)
    e = exponentials(logits)
    sums = e.sum(-1, keepdims=True).swapaxes(1, 2)
    e = e[..., :columns].reshape(batch, heads, 2, rows, columns)
    return jnp.einsum("bhgqk,bkhd->bqhgd", e, v).reshape(batch, rows, 2 * heads, -1) / sums


def times_the_reciprocal_after_dropout(q, k, v, bias, is_real):
    e = exponentials(scores(q, k))
    kept = jnp.where(jax.random.bernoulli(KEY, 0.75, e.shape), e / 0.75, 0)
    return (1 / e.sum(-1)).mT[..., None] * weighted(kept, v)


def divided_last_with_heads_in_the_batch(q, k, v, bias, is_real):
    logits, sinks = scores(q, k), bias[:, :1, :1]
    peak = jnp.maximum(logits.max(-1, keepdims=True), sinks)
    e, v = jnp.exp(logits - peak), v.swapaxes(1, 2)
    sums = e.sum(-1, keepdims=True) + jnp.exp(sinks - peak)
    mixed = e.reshape(-1, *e.shape[2:]) @ v.reshape(-1, *v.shape[2:])
    return mixed.reshape(*e.shape[:3], -1) / sums


def compared_bias(q, k, v, bias, is_real, is_negated=False):
    """The mask is made a bias, and then told from that again."""
    same = is_real[:, None, :, None] == is_real[:, None, None, :]
    mask = jnp.where(same & (distances(q, k) >= 0), 0.0, 0.7 * LOWEST)
    if is_negated:
        return mix(jnp.where(mask < -1.0, LOWEST, scores(q, k)), v)
    return mix(jnp.where(mask >= 0.35 * LOWEST, scores(q, k), 0.7 * LOWEST), v)


def cast_back_after_rotation(q, k, v, bias, is_real):
    q, k = (x * np.cos(np.arange(16, dtype=np.float32)) for x in (q, k))
    weights = jax.nn.softmax(scores(q.astype(v.dtype), k.astype(v.dtype)))
    return weighted(weights.astype(q.dtype), v)


def jaxs(**options):
    return lambda q, k, v, *_: jax.nn.dot_product_attention(q, k, v, **options)


def flaxs(**options):
    return lambda q, k, v, *_: nn.dot_product_attention(q, k, v, **options)


# Each with the band of keys that it needs: all, the causal ones, or a window.
FORMS = {
    "vit": (flaxs(), "all"),
    "gpt2": (gpt2, "causal"),
    "gemma": (gemma, (-8, 0)),
    "keys first": (keys_first, "all"),
    "causal": (jaxs(is_causal=True), "causal"),
    "window": (jaxs(is_causal=True, local_window_size=(7, 0)), (-7, 0)),
    "two-sided window": (jaxs(local_window_size=3), (-3, 3)),
    "grouped": (lambda q, k, v, *_: jaxs(is_causal=True)(q, k[:, :, :1], v[:, :, :1]), "causal"),
    "flax, padded": (flax_padded, "causal"),
    "hugging face": (hugging_face, "causal"),
    "bert": (
        lambda q, k, v, _, real: mix(scores(q, k) + (1.0 - real[:, None, None]) * -1e9, v),
        "all",
    ),
    "t5": (lambda q, k, v, bias, _: mix(scores(q, k) + bias, v), "all"),
    "alibi": (lambda q, k, v, *_: mix(scores(q, k) + 8.1 * jnp.arange(k.shape[1]), v), "all"),
    "temperature": (
        lambda q, k, v, bias, _: mix(scores(q, k) * jnp.exp(bias[:, :1, :1]), v),
        "all",
    ),
    "dropout": (flaxs(dropout_rate=0.25, dropout_rng=KEY, broadcast_dropout=False), "all"),
    "no key for the first row": (
        lambda q, k, v, *_: mix(jnp.where(distances(q, k) > 0, scores(q, k), -1e9), v),
        "all",
    ),
    "a mild fill": (
        lambda q, k, v, *_: mix(jnp.where(distances(q, k) >= 0, scores(q, k), -1), v),
        "all",
    ),
    "a cap after the mask": (
        lambda q, k, v, *_: mix(jnp.tanh(jnp.where(distances(q, k) >= 0, scores(q, k), -1e9)), v),
        "all",
    ),
    "nearly causal": (
        lambda q, k, v, *_: mix(
            jnp.where((distances(q, k) >= 0) | (jnp.arange(k.shape[1]) < 4), scores(q, k), -1e9), v
        ),
        "all",
    ),
    "a sink as a column": (sink_as_a_column, "causal"),
    "a sink in the denominator": (sink_in_the_denominator, "causal"),
    "softmax with where": (softmax_where, "causal"),
    "lengths": (with_lengths, "causal"),
    "packed window": (packed_window, (-7, 0)),
    "narrow values": (lambda q, k, v, *_: mix(causal_scores(q, k), v[..., :12]), "causal"),
    "named scores": (lambda q, k, v, *_: mix(checkpoint_name(scores(q, k), "scores"), v), "all"),
    "causal with a bias": (lambda q, k, v, bias, _: mix(causal_scores(q, k) + bias, v), "causal"),
    "divided last": (divided_last, "causal"),
    "divided last, with a sink": (functools.partial(divided_last, has_sink=True), "causal"),
    "divided last, in the batch": (divided_last_with_heads_in_the_batch, "all"),
    "a reciprocal after dropout": (times_the_reciprocal_after_dropout, "all"),
    "a log-softmax": (
        lambda q, k, v, *_: weighted(jnp.exp(jax.nn.log_softmax(causal_scores(q, k))), v),
        "causal",
    ),
    "a bias that is compared": (compared_bias, "causal"),
    "a bias that is compared, negated": (
        functools.partial(compared_bias, is_negated=True),
        "causal",
    ),
    "cast back": (cast_back_after_rotation, "all"),
    "in a scan": (in_a_scan, "causal"),
    "mapped": (mapped, "causal"),
}


def fused(fn, *args, policy="bf16/f32"):
    """The nodes of the fused attentions in `fn`."""
    graph = read(jax.make_jaxpr(mpjax.autocast(fn, policy))(*args))
    return [node for node, _ in graph.walk() if node.op is attention_p]


def with_gradients(fn):
    """`fn`'s result, and the gradients of q, k, v and the bias."""

    def run(*args):
        result, pullback = jax.vjp(lambda *floats: fn(*floats, args[4]), *args[:4])
        return result, pullback(normal(*result.shape, seed=9))

    return run


def assert_same(ours, exact, budget):
    """Each leaf is finite just where f32's is, and within `budget` of it there, in norm."""
    for found, wanted in zip(*map(jax.tree.leaves, (ours, exact)), strict=True):
        is_finite = np.isfinite(wanted)
        np.testing.assert_array_equal(np.isfinite(found), is_finite)
        found, wanted = (np.asarray(x, np.float64)[is_finite] for x in (found, wanted))
        assert np.linalg.norm(found - wanted) <= budget * np.linalg.norm(wanted) + 1e-4
