"""Attention, with masks of every kind and fill, and steps before and after its softmax."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from tests.random_programs.drawing import BATCH, WIDTH, Step

HEADS, DEPTH = 2, 16

# Of a query's and a key's position, and the length. Each row of these has a key.
MASKS = {
    "causal": lambda i, j, n: i >= j,
    "anticausal": lambda i, j, n: i <= j,
    "window": lambda i, j, n: (i >= j) & (i - j < 3),
    "two-sided window": lambda i, j, n: abs(i - j) <= 2,
    "prefix": lambda i, j, n: (i >= j) | (j < n // 2),
    "window and first key": lambda i, j, n: (i >= j) & ((i - j < 3) | (j == 0)),
    "dilated": lambda i, j, n: (i >= j) & ((i - j) % 2 == 0),
    "documents": lambda i, j, n: i // 5 == j // 5,
    "padding": lambda i, j, n: j < n - 3,
}
BANDS = ["causal", "window", "two-sided window"]
WITH_EMPTY_ROWS = {
    "strictly causal": lambda i, j, n: i > j,
    "causal, padded on the left": lambda i, j, n: (i >= j) & (j >= 2),
    "padded queries": lambda i, j, n: (i < n - 3) & (j < n - 3),
}
FILLS = [-np.inf, float(np.finfo(np.float32).min), -1e30, -1e9, -1e4, -30.0, -1.0, 0.0]
MASKINGS = {
    "where": lambda s, mask, fill: jnp.where(mask, s, fill),
    "where not": lambda s, mask, fill: jnp.where(~mask, fill, s),
    "by a bias": lambda s, mask, fill: jnp.where(jnp.where(mask, 0.0, -9.0) >= -4, s, fill),
    "by a bias, negated": lambda s, mask, fill: jnp.where(jnp.where(mask, 0.0, 1.0) > 0.5, fill, s),
    "added": lambda s, mask, fill: s + jnp.where(mask, 0.0, np.float32(fill)),
    "times the fill": lambda s, mask, fill: s + (1 - mask.astype(s.dtype)) * max(fill, -1e30),
    "subtracted": lambda s, mask, fill: s - jnp.where(mask, 0.0, np.float32(-fill)),
    "less a multiple": lambda s, mask, fill: s - (1 - mask.astype(s.dtype)) * min(-fill, 1e30),
    "negated": lambda s, mask, fill: s + -jnp.where(mask, 0.0, np.float32(-fill)),
    "less one, times": lambda s, mask, fill: s + (mask.astype(s.dtype) - 1) * min(-fill, 1e30),
    "minimum": lambda s, mask, fill: jnp.minimum(s, jnp.where(mask, np.inf, np.float32(fill))),
    "subtracted in a sum": lambda s, mask, fill: (
        s - (jnp.arange(s.shape[-1], dtype=s.dtype) / 8 - jnp.where(mask, 0.0, fill))
    ),
    "added in a sum": lambda s, mask, fill: (
        s + (jnp.where(mask, 0.0, fill) + jnp.arange(s.shape[-1], dtype=s.dtype) / 8)
    ),
}
# Of the scores or the weights, and a learned array of their shape.
ON_SCORES = {
    "bias": lambda s, learned: s + learned,
    "soft cap": lambda s, learned: 3 * jnp.tanh(s / 3),
    "named": lambda s, learned: checkpoint_name(s, "scores"),
    "temperature": lambda s, learned: s / 2,
    "slopes": lambda s, learned: s + 0.5 * jnp.arange(s.shape[-1], dtype=s.dtype),
}
ON_WEIGHTS = {
    "plus a graph": lambda p, learned: p + learned / 2,
    "smoothed": lambda p, learned: 0.8 * p + 0.2 / p.shape[-1],
    "gated": lambda p, learned: p * (1 + learned),
    "dropout": lambda p, learned: jnp.where(_kept(p.shape[-1]), p / 0.75, 0),
    "replaced": lambda p, learned: jnp.where(_kept(p.shape[-1]), p, 0.1),
    "squared": lambda p, learned: p * p,
    "exp": lambda p, learned: jnp.exp(p) / 8,
    "complement": lambda p, learned: (1 - p) / 4,
    "normalized again": lambda p, learned: (q := p * jnp.exp(learned)) / (q.sum(-1)[..., None] + 1),
}


def _kept(length):
    return np.random.default_rng(0).random((length, length)) < 0.75


def _written_softmax(s):
    e = _exponentials(s)
    return e / e.sum(-1, keepdims=True)


def _with_a_sink(s, sink):
    column = jnp.broadcast_to(sink[:, None, None], (*s.shape[:-1], 1))
    return jax.nn.softmax(jnp.concatenate([s, column], -1))[..., :-1]


def _with_a_sink_in_the_sum(s, sink):
    top = jnp.maximum(s.max(-1, keepdims=True), sink[:, None, None])
    e = jnp.exp(s - top)
    return e / (e.sum(-1, keepdims=True) + jnp.exp(sink[:, None, None] - top))


def _with_one_more_in_the_sum(s, _):
    top = jnp.maximum(s.max(-1, keepdims=True), 0)
    e = jnp.exp(s - top)
    return e / (jnp.exp(-top) + e.sum(-1, keepdims=True))


SOFTMAXES = {
    None: lambda s, sink: jax.nn.softmax(s),
    "written": lambda s, sink: _written_softmax(s),
    "by its logarithm": lambda s, sink: jnp.exp(jax.nn.log_softmax(s)),
    "with a sink": _with_a_sink,
    "with a sink in the sum": _with_a_sink_in_the_sum,
    "with one more in the sum": _with_one_more_in_the_sum,
    "with a zero in front": lambda s, sink: jax.nn.softmax(
        jnp.pad(s, [*[(0, 0)] * (s.ndim - 1), (1, 0)])
    )[..., 1:],
}


def _exponentials(s):
    return jnp.exp(s - s.max(-1, keepdims=True))


# The weights, and what their sum with the values is then divided by. The last two are no softmax.
DIVIDED_LAST = {
    "by the sums": lambda e: (e, e.sum(-1)),
    "after dropout": lambda e: (jnp.where(_kept(e.shape[-1]), e / 0.75, 0), e.sum(-1)),
    "by the columns' sums": lambda e: (e, e.sum(-2) + 1),
    "by the other head's": lambda e: (e, e.sum(-1)[..., ::-1, :]),
}


def _mask(draw):
    """A function of a layer's arrays, which gives a mask of `(..., 1, queries, keys)`."""
    n = draw.length
    # A scale that rows share spreads one row's NaN, and f64 absorbs no score into a fill.
    may_be_empty = (
        not draw.traits & {"quantized", "f64/f64"} and draw.rng.random() < draw.daring / 3
    )
    rule = draw.choice("mask", *([WITH_EMPTY_ROWS] if may_be_empty else [MASKS, BANDS]))
    dense = np.broadcast_to(rule(np.arange(n)[:, None], np.arange(n), n), (1, n, n))
    sources = ["NumPy", "iota", "an argument", "iota and lengths", "positions"]
    source = draw.choice("from", sources, sources[:3])
    if source == "NumPy":
        return lambda _: dense
    if source == "an argument":
        name = draw.input(np.stack([dense, dense | (draw.rng.random((n, n)) < 0.1)]))
        return lambda a: a[name]
    if source == "positions":
        name = draw.input(np.tile(np.arange(n, dtype=np.int32), (BATCH, 1)))
        return lambda a: rule(a[name][..., None, :, None], a[name][..., None, None, :], n)

    def from_iota(_):
        return rule(jnp.arange(n)[:, None], jnp.arange(n), n)

    if source == "iota":
        return from_iota
    name = draw.input(np.int32([n, n - 1]))
    is_real = lambda a: jnp.arange(n) < a[name][..., None, None, None]  # noqa: E731
    if may_be_empty or dense[0, :, :-1].any(-1).all():
        return lambda a: from_iota(a) & is_real(a)
    return lambda a: from_iota(a) & (is_real(a) | np.eye(n, dtype=bool))


def _sometimes(draw, what, table, probability):
    return draw.choice(what, table) if draw.rng.random() < probability else lambda x, _: x


def _with_padding(draw, step):
    """Sometimes a second mask, with a fill of its own. It may strike all that the first left."""
    if "f64/f64" in draw.traits or not draw.chance("a second mask", draw.daring / 3):
        return step
    masking, fill = draw.choice("masking", MASKINGS), draw.choice("fill", FILLS[2:6])
    is_real = np.arange(draw.length) >= 2
    is_real = is_real[:, None] if draw.chance("of the queries") else is_real
    return lambda s, learned: masking(step(s, learned), jnp.asarray(is_real), fill)


def _projections(draw, value_depth=DEPTH):
    """A function that gives q, k and v as `(..., length, heads, depth)`, and one for the result."""
    groups = 1 if draw.chance("grouped", 0.25) else HEADS
    sizes = np.cumsum([HEADS * DEPTH, groups * DEPTH, groups * value_depth])
    into, out = draw.weight(WIDTH, sizes[-1]), draw.weight(HEADS * value_depth, WIDTH)

    def split(h, a):
        parts = zip(jnp.split(h @ a[into], sizes[:2], -1), (HEADS, groups, groups), strict=True)
        return [x.reshape(*x.shape[:-1], heads, -1) for x, heads in parts]

    return split, lambda mixed, a: mixed.reshape(*mixed.shape[:-2], -1) @ a[out]


def attention(draw):
    # With many oddities at once a shortcut is refused, so half have about one.
    draw.daring = draw.rng.choice([0.1, 0.7])
    split, join = _projections(draw, 8 if draw.chance("narrower values", 0.15) else DEPTH)
    learned, sink = draw.weight(HEADS, draw.length, draw.length), draw.weight(HEADS)
    before = _sometimes(draw, "before the mask", ON_SCORES, draw.daring / 2)
    mask = _mask(draw) if draw.rng.random() < 0.9 else None
    is_where = mask and draw.chance("softmax(where=)", 0.12)
    if not is_where:
        if mask:
            masking = draw.choice("masking", MASKINGS, ["where"])
            fill = draw.choice("fill", FILLS, [-np.inf, -1e9])
        between = _with_padding(
            draw, _sometimes(draw, "after the mask", ON_SCORES, draw.daring / 3)
        )
        softmax = draw.choice("softmax", SOFTMAXES, [None])
    after = _sometimes(draw, "after the softmax", ON_WEIGHTS, 0.55)
    table = draw.weight(draw.length, HEADS, DEPTH)
    taught = draw.choice("learned", ["queries", "keys"]) if draw.rng.random() < 0.15 else None
    is_widened = "bf16/f32" in draw.traits and draw.chance("widened", 0.2)

    def run(h, a):
        q, k, v = (jnp.repeat(x, HEADS // x.shape[-2], -2) for x in split(h, a))
        q = jnp.broadcast_to(a[table], q.shape) if taught == "queries" else q
        k = jnp.broadcast_to(a[table], k.shape) if taught == "keys" else k
        if is_widened:
            q, k = (x.astype(jnp.bfloat16).astype(jnp.float32) for x in (q, k))
        s = before(jnp.einsum("...qhd,...khd->...hqk", q, k) / 8, a[learned])
        if is_where:
            p = jax.nn.softmax(s, where=mask(a))
        else:
            p = softmax(between(masking(s, mask(a), fill) if mask else s, a[learned]), a[sink])
        return join(jnp.einsum("...hqk,...khd->...qhd", after(p, a[learned]), v), a)

    return Step(run)


def attention_divided_last(draw):
    split, join = _projections(draw)
    mask, fill = _mask(draw), draw.choice("fill", FILLS)
    parts = draw.choice("divided", DIVIDED_LAST, ["by the sums"])

    def run(h, a):
        q, k, v = (jnp.repeat(x, HEADS // x.shape[-2], -2) for x in split(h, a))
        s = jnp.where(mask(a), jnp.einsum("...qhd,...khd->...hqk", q, k) / 8, fill)
        e, sums = parts(_exponentials(s))
        return join(jnp.einsum("...hqk,...khd->...qhd", e, v) / sums.mT[..., None], a)

    return Step(run)


def jaxs_attention(draw):
    split, join = _projections(draw)
    mask = _mask(draw) if draw.chance("masked") else lambda _: None
    options = {
        "is_causal": draw.chance("causal"),
        "local_window_size": draw.choice("window", [None, (3, 0), (2, 4)]),
    }

    def run(h, a):
        return join(jax.nn.dot_product_attention(*split(h, a), mask=mask(a), **options), a)

    return Step(run)


def cached_attention(draw):
    split, join = _projections(draw)
    n, keys = draw.length, np.zeros((BATCH, 2 * draw.length, HEADS, DEPTH))
    names = draw.variable("cached_key", keys), draw.variable("cached_value", keys)
    fill = draw.choice("fill", FILLS)

    def run(h, a):
        q, *new = split(h, a)
        for name, x in zip(names, new, strict=True):
            x = jnp.broadcast_to(x, q.shape).astype(a[name].dtype)
            a[name] = jnp.concatenate([a[name][..., n:, :, :], x], -3)
        s = jnp.einsum("...qhd,...khd->...hqk", q, a[names[0]]) / 8
        p = jax.nn.softmax(jnp.where(np.tri(n, 2 * n, n, bool), s, fill))
        return join(jnp.einsum("...hqk,...khd->...qhd", p, a[names[1]]), a)

    return Step(run)
