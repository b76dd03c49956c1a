"""A head that the loss multiplies by itself, as Levanter's and every hand-chunked loss do."""

import functools
import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import P, lax
from jax.extend.core import subjaxprs

import mpjax
from mpjax._ops import thresholds
from tests.autocast.checks import error, strict
from tests.devices import make_mesh
from tests.marks import slow_but
from tests.reading import is_chunked, static_report

TOKENS, WIDTH, CLASSES, BLOCKS = 96, 32, 320, 4
_rng = np.random.default_rng(0)
IDS, LABELS = _rng.integers(CLASSES, size=(2, TOKENS), dtype=np.int32)
integer_loss = optax.softmax_cross_entropy_with_integer_labels
pytestmark = pytest.mark.filterwarnings("ignore:.* matmuls are emulated")


class Model(eqx.Module):
    table: jax.Array
    layer: jax.Array
    head: jax.Array

    def features(self, ids):
        return jnp.tanh(self.table[ids] @ self.layer)

    def weight(self):
        return self.head.T

    def loss(self, reduce):
        return reduce(self.features(IDS), self.weight(), LABELS)


_SHAPES = (CLASSES, WIDTH), (WIDTH, WIDTH), (CLASSES, WIDTH)
MODEL = Model(*(jnp.asarray(_rng.standard_normal(shape, np.float32) / 2) for shape in _SHAPES))


def whole(h, w, y):
    return jnp.vecdot(jax.nn.one_hot(y, CLASSES), -jax.nn.log_softmax(h @ w)).mean()


def by_tokens(h, w, y, around=lambda fn: fn):
    chunks = h.reshape(BLOCKS, -1, WIDTH), y.reshape(BLOCKS, -1)
    return lax.map(around(lambda xs: integer_loss(xs[0] @ w, xs[1])), chunks).mean()


_einsum = jax.jit(lambda spec, *xs: jnp.einsum(spec, *xs), static_argnums=0)  # As Haliax has it.


def _block(h, w, y, i):
    start = i * (size := CLASSES // BLOCKS)
    part = lax.dynamic_slice_in_dim(w, start, size, 1)
    return _einsum("td,dv->tv", h, part), jax.nn.one_hot(y - start, size), part


def _totals(h, w, y):
    def step(i, sums):
        logits, targets, _ = _block(h, w, y, i)
        total = jnp.logaddexp(sums[0], jax.nn.logsumexp(logits, -1))
        return total, sums[1] + _einsum("tv,tv->t", logits, targets)

    return lax.fori_loop(0, BLOCKS, step, (jnp.full(TOKENS, -1e9), jnp.zeros(TOKENS)))


def by_classes(h, w, y):
    return jnp.subtract(*_totals(h, w, y)).mean()


def _backward(saved, g):
    h, w, y, total = saved

    def step(dh, i):
        logits, targets, part = _block(h, w, y, i)
        slope = g / TOKENS * (jnp.exp(logits - total[:, None]) - targets)
        return dh + _einsum("tv,dv->td", slope, part), _einsum("tv,td->vd", slope, h)

    dh, dw = lax.scan(step, jnp.zeros_like(h), np.arange(BLOCKS))
    return dh, dw.reshape(CLASSES, WIDTH).T, None


with_a_rule = jax.custom_vjp(by_classes)
with_a_rule.defvjp(lambda *xs: (by_classes(*xs), (*xs, _totals(*xs)[0])), _backward)


def _with_gradients(h, w, y):
    logits, targets = h @ w, jax.nn.one_hot(y, CLASSES)
    slope = (jax.nn.softmax(logits) - targets) / TOKENS
    return integer_loss(logits, y).mean(), (slope @ w.T, h.T @ slope)


in_one_pass = jax.custom_vjp(whole)
in_one_pass.defvjp(_with_gradients, lambda saved, g: (g * saved[0], g * saved[1], None))


def probabilities_in_a_dot(h, w, y):
    return -jnp.log(
        jnp.einsum("tv,tv->t", jax.nn.softmax(h @ w), jax.nn.one_hot(y, CLASSES))
    ).mean()


def sharded(h, w, y):
    def local(h, w, y):
        return lax.pmean(whole(h, w, y), "x")

    mesh = make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(local, mesh=mesh, in_specs=(P("x"), P(), P("x")), out_specs=P())(h, w, y)


LOSSES = {
    "whole": whole,
    "jitted": jax.jit(whole),
    "mapped": lambda h, w, y: jax.vmap(whole, (0, None, 0))(h, w, y).mean(),
    "sharded": sharded,
    "by tokens": by_tokens,
    "by tokens, checkpointed": functools.partial(by_tokens, around=jax.checkpoint),
    "by classes": by_classes,
    "with a rule": with_a_rule,
    "in one pass": in_one_pass,
    "probabilities in a dot": probabilities_in_a_dot,
}


def outside(reduce):
    return lambda model: reduce(model.features(IDS), model.weight(), LABELS)


def step_of(loss, policy):
    scale = 64 if policy.startswith("f16") else None
    state = mpjax.optimizer(optax.sgd(1.0), policy, loss_scale=scale).init(jnp.zeros(1))
    return mpjax.value_and_grad(loss, state)


def precisions(step, *args):
    """That of each matmul whose operands are both matrices. None is for one of JAX's own."""

    def walk(jaxpr):
        for eqn in jaxpr.eqns:
            if eqn.primitive.name == "mpjax_matmul":
                yield str(eqn.params["spec"].precision)
            elif eqn.primitive.name == "dot_general" and not eqn.params["dimension_numbers"][1][0]:
                has_free_axes = all(var.aval.ndim > 1 for var in eqn.invars)
                yield from [None] * has_free_axes
        for inner in subjaxprs(jaxpr):
            yield from walk(inner)

    return set(walk(jax.make_jaxpr(step)(*args).jaxpr))


@pytest.mark.parametrize("name", LOSSES)
def test_it_multiplies_as_the_model_does(name):
    step = step_of(outside(LOSSES[name]), "bf16/f32")
    assert precisions(step, mpjax.wrap(MODEL, "bf16/f32")) == {"bf16"}


@pytest.mark.thorough
@pytest.mark.parametrize("policy", slow_but(["bf16/f32"], ["bf16/f32", "f16/f32"]))
@pytest.mark.parametrize("name", slow_but(["with a rule"], LOSSES))
def test_its_gradients_are_near_those_in_f32(name, policy):
    found = strict(step_of(outside(LOSSES[name]), policy))(mpjax.wrap(MODEL, policy))
    exact = jax.jit(jax.value_and_grad(outside(whole)))(MODEL)
    for ours, wanted in zip(*map(jax.tree.leaves, (found, exact)), strict=True):
        assert error(ours, wanted) < (0.015 if policy.startswith("bf16") else 0.002)


def test_the_gradient_of_a_weight_that_a_method_returns_is_not_rounded():
    _, grads = strict(step_of(outside(whole), "bf16/f32"))(mpjax.wrap(MODEL, "bf16/f32"))
    assert np.mean(grads.head != grads.head.astype(jnp.bfloat16)) > 0.99


def test_a_quantized_format_spares_it():
    report = mpjax.inspect(outside(whole), jax.eval_shape(lambda: mpjax.wrap(MODEL, "fp8/f32")))
    assert "it is a head, which stays bf16" in report.modules["(loss)"].narrow_reasons


@pytest.mark.thorough
def test_it_is_chunked_and_reported(monkeypatch):
    monkeypatch.setattr(thresholds, "CHUNKED_LOGITS", 2**12)
    monkeypatch.setattr(thresholds, "CHUNKED_CLASSES", 100)
    monkeypatch.setattr(thresholds, "CPU_CHUNK", thresholds.Chunk(1, 6))
    model = jax.eval_shape(lambda: mpjax.wrap(MODEL, "bf16/f32"))
    for reduce in (whole, by_tokens):
        report = mpjax.inspect(outside(reduce), model)
        assert is_chunked(report)
        assert "it has a weight" in report.modules["(loss)"].narrow_reasons


def test_a_frozen_head_counts_only_if_it_gives_logits(monkeypatch):
    monkeypatch.setattr(thresholds, "CHUNKED_CLASSES", CLASSES)
    model = mpjax.wrap(MODEL, "bf16/f32")

    def of(reduce):
        step = step_of(lambda model, w: reduce(model.features(IDS), w, LABELS), "bf16/f32")
        return precisions(step, model, MODEL.head.T)

    assert of(whole) == {"bf16"}
    assert of(lambda h, w, _: ((h @ w - 1) ** 2).mean()) == {"bf16", None}


def _distance(h, w, y):
    return integer_loss(2 * h @ w - (h**2).sum(-1, keepdims=True) - (w**2).sum(0), y).mean()


WIDE = {
    "a precision": lambda h, w, y: integer_loss(jnp.matmul(h, w, precision="highest"), y).mean(),
    "a distance": _distance,
    "a covariance": lambda h, w, y: whole(h, w, y) + (h.T @ h).sum(),
    "a penalty on the weight": lambda h, w, y: whole(h, w, y) + (w @ w.T).sum(),
}


@pytest.mark.parametrize("name", WIDE)
def test_what_is_no_head_or_asks_for_f32_stays_wide(name):
    step = step_of(outside(WIDE[name]), "bf16/f32")
    assert precisions(step, mpjax.wrap(MODEL, "bf16/f32")) == {"bf16", None}


def test_a_wide_model_keeps_it_wide():
    assert precisions(step_of(outside(whole), "f32/f32"), mpjax.wrap(MODEL, "f32/f32")) == {None}


@pytest.mark.thorough
def test_an_nnx_model_with_a_tied_head_updates_its_state_once():
    class Net(nnx.Module):
        def __init__(self, rngs):
            self.embed = nnx.Embed(CLASSES, WIDTH, rngs=rngs)
            self.layer = nnx.Linear(WIDTH, WIDTH, rngs=rngs)
            self.calls = nnx.Variable(jnp.zeros((), int))

        def __call__(self, ids):
            self.calls[...] += 1
            return self.layer(self.embed(ids))

    def loss(model):
        return by_tokens(model(IDS), model.embed.embedding[...].T, LABELS)

    model, step = mpjax.wrap(Net(nnx.Rngs(0)), "bf16/f32"), step_of(loss, "bf16/f32")
    graph, state = nnx.split(model)
    assert precisions(lambda state: step(nnx.merge(graph, state))[0], state) == {"bf16"}
    nnx.jit(lambda model: step(model)[0])(model)
    assert model.calls[...] == 1


@pytest.mark.parametrize("place", slow_but(["outside"], ["outside", "wrap", "autocast"]))
@pytest.mark.parametrize(
    "name", ["by classes", "with a rule", "in one pass", "probabilities in a dot"]
)
def test_a_blockwise_loss_is_not_attention(name, place):
    reduce, model = LOSSES[name], jax.eval_shape(lambda: mpjax.wrap(MODEL, "bf16/f32"))
    with warnings.catch_warnings(action="error", category=mpjax.PerformanceWarning):
        if place == "autocast":
            fn = mpjax.autocast(outside(reduce), "bf16/f32")
            report = static_report(lambda fn, model: fn(model), fn, MODEL)
        else:
            loss = outside(reduce) if place == "outside" else lambda model: model.loss(reduce)
            report = mpjax.inspect(loss, model)
    rows = report.modules.values()
    assert not any(row.attention for row in rows)
    assert not any("attention" in reason for row in rows for reason in row.narrow_reasons)
    work = {kind: sum(row.work.get(kind, 0) for row in rows) for kind in ("bf16", "f32")}
    assert work["f32"] < 0.05 * work["bf16"]
