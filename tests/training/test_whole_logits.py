"""Spellings of a head and its labels that must leave no array of the logits' size, or say so."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import mpjax
from mpjax._ops import thresholds
from mpjax._ops.chunked import primitive
from tests.autocast.checks import error, strict
from tests.devices import make_mesh
from tests.marks import slow_but

HEADS, BATCH, LENGTH, WIDTH, CLASSES = 4, 4, 72, 16, 128
ONE_HEAD = BATCH * LENGTH * CLASSES
_rng = np.random.default_rng(0)
X = _rng.standard_normal((BATCH, LENGTH, WIDTH), np.float32)
Y = _rng.integers(CLASSES, size=(BATCH, LENGTH), dtype=np.int32)
EACH = np.stack([np.roll(Y, shift, 1) for shift in range(HEADS)])
PARAMS = {
    "trunk": _rng.standard_normal((WIDTH, WIDTH), np.float32) / 4,
    "heads": _rng.standard_normal((HEADS, WIDTH, CLASSES), np.float32) / 2,
}
integer_loss = optax.softmax_cross_entropy_with_integer_labels


@pytest.fixture(autouse=True)
def small_heads(monkeypatch):
    monkeypatch.setattr(thresholds, "PICKED_LOGITS", 2**14)
    monkeypatch.setattr(thresholds, "CHUNKED_LOGITS", 2**14)
    monkeypatch.setattr(thresholds, "CHUNKED_CLASSES", 100)
    monkeypatch.setattr(primitive, "chunk_count", lambda *_: 10)


def dense(h, w):
    return h @ w[0]


def convolved(layout, window=1):
    def head(h, w):
        x = h.reshape(BATCH, 8, 9, WIDTH).transpose(["NHWC".index(axis) for axis in layout])
        kernel = w[:window, None]
        z = lax.conv_general_dilated(
            x, kernel, (1, 1), "SAME", None, None, (layout, "HWIO", layout)
        )
        return z

    return head


def with_targets(targets_of):
    return lambda z: optax.softmax_cross_entropy(z, targets_of(jnp.asarray(Y)))


def by_a_dot(z):
    return jnp.einsum("btv,btv->bt", jax.nn.one_hot(Y, CLASSES), -jax.nn.log_softmax(z))


def summed_by_a_dot(z):
    targets, surprise = jax.nn.one_hot(Y, CLASSES), -jax.nn.log_softmax(z)
    return jnp.einsum("btv,btv->b", targets, surprise) + jnp.einsum("btv,btv", targets, surprise**2)


def written(y):
    return jnp.full((*y.shape, CLASSES), 1e-3).at[*np.indices(y.shape), y]


def contrastive(h, w):
    return h.reshape(-1, WIDTH) @ jnp.tanh(jnp.flip(h, 1).reshape(-1, WIDTH) @ w[0, :, :WIDTH]).T


# Each has a head, and the terms of its loss.
FORMS = {
    "labels in a dot": (dense, by_a_dot),
    "a dot over tokens too": (dense, summed_by_a_dot),
    "labels that are set": (dense, with_targets(lambda y: written(y - 9).set(0.9))),
    "rows of an identity": (dense, with_targets(lambda y: jnp.eye(CLASSES)[y])),
    "rows of a smoothed identity": (
        dense,
        with_targets(lambda y: jnp.take(0.9 * jnp.eye(CLASSES, k=1) + 0.001, y - 9, 0)),
    ),
    "an identity": (contrastive, lambda z: jax.nn.softplus((1 - 2 * jnp.eye(len(z))) * z).sum(-1)),
    "stacked": (lambda h, w: jnp.stack([h @ x for x in w]), lambda z: integer_loss(z, EACH)),
    "stacked inside": (
        lambda h, w: jnp.stack([h @ x for x in w], 2),
        lambda z: integer_loss(z, np.moveaxis(EACH, 0, 2)),
    ),
    "concatenated": (
        lambda h, w: jnp.concatenate([h @ x for x in w]),
        lambda z: integer_loss(z, np.concatenate(EACH)),
    ),
    "batched": (
        lambda h, w: jnp.einsum("btd,bdv->btv", h, w),
        lambda z: integer_loss(z, Y),
    ),
    "mapped": (
        lambda h, w: jax.vmap(lambda s, w: jnp.sin(s * h) @ w)(jnp.arange(1.0, 5), w),
        lambda z: integer_loss(z, EACH),
    ),
    "a slice for each codebook": (
        lambda h, w: jnp.einsum("btd,kdv->btkv", h, w),
        lambda z: sum(by_a_dot(z[:, :, k]) + integer_loss(z[:, :, k], EACH[k]) for k in range(4)),
    ),
    "a 1x1 convolution": (convolved("NHWC"), lambda z: integer_loss(z, Y.reshape(-1, 8, 9))),
    "channels first": (convolved("NCHW"), lambda z: integer_loss(z, Y.reshape(-1, 8, 9), axis=1)),
    "checkpointed": (jax.checkpoint(lambda h, w: 9 * jnp.tanh(jnp.sin(h) @ w[0] / 9)), by_a_dot),
}  # fmt: skip


def model_of(head):
    return lambda p, x: head(jnp.tanh(x @ p["trunk"]), p["heads"])


def step_of(head, terms, policy):
    model = mpjax.autocast(model_of(head), policy)
    scale = 8 if policy.startswith("f16") else None
    state = mpjax.optimizer(optax.sgd(1.0), policy, loss_scale=scale).init(PARAMS)
    return mpjax.value_and_grad(lambda p, x: terms(model(p, x)).mean(), state)


def largest(fn, *args):
    shapes = re.findall(r"tensor<((?:\d+x)+)", jax.jit(fn).lower(*args).as_text())
    return max(math.prod(map(int, shape.split("x")[:-1])) for shape in shapes)


def notes_on(head, terms):
    model = mpjax.autocast(model_of(head), "bf16/f32")
    x = jax.ShapeDtypeStruct(X.shape, X.dtype)
    report = mpjax.inspect(lambda fn, p, x: terms(fn(p, x)).mean(), model, PARAMS, x)
    return [note for row in report.modules.values() for note in row.head]


@pytest.mark.parametrize("name", FORMS)
def test_a_step_holds_no_whole_logits(name):
    assert largest(step_of(*FORMS[name], "bf16/f32"), PARAMS, X) < 0.6 * ONE_HEAD


@pytest.mark.thorough
@pytest.mark.parametrize("policy", slow_but(["bf16/f32"], ["bf16/f32", "f16/f32"]))
@pytest.mark.parametrize("name", slow_but(["rows of a smoothed identity", "channels first"], FORMS))
def test_chunks_change_no_gradient(name, policy):
    head, terms = FORMS[name]
    found = strict(step_of(head, terms, policy))(PARAMS, X)
    exact = jax.jit(jax.value_and_grad(lambda p: terms(model_of(head)(p, X)).mean()))(PARAMS)
    for ours, wanted in zip(*map(jax.tree.leaves, (found, exact)), strict=True):
        assert error(ours, wanted) < (0.02 if policy.startswith("bf16") else 0.003)


@pytest.mark.thorough
@pytest.mark.parametrize("name", slow_but(["checkpointed", "a slice for each codebook"], FORMS))
def test_a_scoring_pass_holds_no_whole_logits(name):
    head, terms = FORMS[name]

    def score(p, x):
        return terms(model_of(head)(p, x))

    narrow = mpjax.autocast(score, "bf16/f32")
    assert largest(narrow, PARAMS, X) < 0.6 * ONE_HEAD
    assert error(strict(narrow)(PARAMS, X), jax.jit(score)(PARAMS, X)) < 0.01


@pytest.mark.parametrize("depth", [1, 2])
def test_a_scoring_pass_counts_the_tokens_of_a_vmap_around_it(depth):
    def score(p, x, y):
        return integer_loss(model_of(dense)(p, x), y)

    mapped = jax.jit(mpjax.autocast(score, "bf16/f32"))
    for _ in range(depth):
        mapped = jax.vmap(mapped, (None, 0, 0))
    assert largest(mapped, PARAMS, X, Y) < 0.6 * ONE_HEAD
    assert error(strict(mapped)(PARAMS, X, Y), jax.jit(score)(PARAMS, X, Y)) < 0.01


@pytest.mark.thorough
@pytest.mark.parametrize("name", slow_but(["a 1x1 convolution"], ["a 1x1 convolution", "stacked"]))
def test_an_explicit_mesh(name):
    step = step_of(*FORMS[name], "bf16/f32")
    exact = jax.jit(step)(PARAMS, X)
    with jax.set_mesh(make_mesh((2,), ("data",), (jax.sharding.AxisType.Explicit,))):
        x = jax.device_put(X, jax.P("data"))
        assert largest(step, PARAMS, x) < 0.6 * ONE_HEAD
        assert error(jax.jit(step)(PARAMS, x)[1], exact[1]) < 5e-3


def test_a_checkpoint_around_the_wrapped_model_holds_no_whole_logits():
    model = jax.checkpoint(mpjax.autocast(model_of(dense), "bf16/f32"))
    state = mpjax.optimizer(optax.sgd(1.0), "bf16/f32").init(PARAMS)
    step = mpjax.grad(lambda p, x: by_a_dot(model(p, x)).mean(), state)
    assert largest(step, PARAMS, X) < 0.6 * ONE_HEAD
    assert "prevent_cse=True" in str(jax.make_jaxpr(step)(PARAMS, X))  # That of the trunk stays.


# Each with what the report must name.
WHOLE = {
    "scattered labels": (
        dense,
        with_targets(lambda y: written(y).max(1.0)),
        "reads an array as large",
    ),
    "labels from a matmul": (
        dense,
        with_targets(lambda y: jnp.ones((*y.shape, CLASSES)) @ jnp.tri(CLASSES)),
        "reads an array as large",
    ),
    "a linear loss": (dense, lambda z: (z * jax.nn.one_hot(Y, CLASSES)).sum(-1), "gradient"),
    "a wider window": (convolved("NHWC", 3), lambda z: jax.nn.logsumexp(z, -1), "convolution"),
    "flat and concatenated": (
        lambda h, w: jnp.concatenate([h.reshape(-1, WIDTH) @ x for x in w]),
        lambda z: integer_loss(z, EACH.ravel()),
        "concatenated",
    ),
}


@pytest.mark.parametrize("name", WHOLE)
def test_inspect_does_not_say_in_chunks_beside_a_whole_array(name):
    head, terms, cause = WHOLE[name]
    assert largest(step_of(head, terms, "bf16/f32"), PARAMS, X) >= ONE_HEAD
    notes = notes_on(head, terms)
    assert notes
    assert all(note.startswith("not chunked") and cause in note for note in notes)


def test_inspect_says_in_chunks_only_of_two_or_more(monkeypatch):
    assert notes_on(dense, by_a_dot) == ["run with its loss in chunks"]
    monkeypatch.setattr(primitive, "chunk_count", lambda *_: 1)
    assert notes_on(dense, by_a_dot) == ["not chunked, as it fits one chunk here"]
