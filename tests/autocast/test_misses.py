"""A large gain that is not had is told: by a `PerformanceWarning`, and by `inspect`.

Any warning that a test does not expect fails it.
"""

import warnings

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from jax import P, lax

import mpjax
from tests.autocast.checks import AROUND
from tests.devices import make_mesh

KEY = jax.random.key(0)


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def in_shard_map(fn):
    mesh = make_mesh((1,), ("data",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(fn, mesh=mesh, in_specs=P("data"), out_specs=P("data"))


def shapes_of(module, x):
    return jax.eval_shape(module.init, KEY, x)


def warnings_of(module, x, policy="bf16/f32", of_result=jnp.square, rules=None):
    model, params = mpjax.wrap(module, policy, rules=rules), shapes_of(module, x)
    state = jax.eval_shape(mpjax.optimizer(optax.sgd(1.0), policy).init, params)

    def step(params, state, x):
        return mpjax.grad(lambda p: of_result(model.apply(p, x)).mean(), state)(params)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", mpjax.PerformanceWarning)
        jax.eval_shape(step, params, state, x)
    return [str(each.message) for each in caught]


def notes(module, x, loss, kind):
    model = mpjax.wrap(module, "bf16/f32")
    report = mpjax.inspect(loss, model, shapes_of(module, x), x)
    return {path: getattr(row, kind) for path, row in report.modules.items() if getattr(row, kind)}


class Attention(nn.Module):
    step: object = None

    @nn.compact
    def __call__(self, x):
        q, k, v = (nn.Dense(32)(x) for _ in range(3))
        scores = q @ k.mT
        return nn.softmax(self.step(scores) if self.step else scores) @ v


def summed_scores(scores):
    return jnp.cumsum(scores, -1)


def test_a_large_attention_that_is_not_fused_warns_once_of_its_place_cost_and_cure():
    model = nn.Sequential([Attention(summed_scores), Attention()])
    (text,) = warnings_of(model, floats(1, 4096, 32))
    assert all(part in text for part in ("'layers_0'", "64 MiB", "Write it as"))


@pytest.mark.parametrize(
    ("length", "policy", "rules"),
    [
        (4095, "bf16/f32", None),
        (4096, "bf16/f32,fuse=off", None),
        (4096, "bf16/f32", {"layers_0": "f32/f32"}),
        (4096, "off", None),
    ],
)
def test_a_small_attention_or_the_users_own_choice_gives_no_warning(length, policy, rules):
    model = nn.Sequential([Attention(summed_scores)])
    assert warnings_of(model, floats(1, length, 32), policy, rules=rules) == []


@pytest.mark.parametrize("around", [lambda fn: fn, jax.jit, jax.vmap])
def test_the_examples_of_an_outer_vmap_count(around):
    module = Attention(summed_scores)
    params = shapes_of(module, floats(1024, 32))

    def run(params, xs):
        model = mpjax.wrap(module, "bf16/f32")
        return jax.vmap(around(lambda x: model.apply(params, x)))(xs)

    jax.eval_shape(run, params, floats(3, 5, 1024, 32))
    with pytest.warns(mpjax.PerformanceWarning, match="16,777,216 scores"):
        jax.eval_shape(run, params, floats(4, 4, 1024, 32))


CLASSIFIER = nn.Sequential([nn.Dense(4096), nn.gelu, nn.Dense(32), nn.gelu, nn.Dense(2**14)])


def by_token(logits):
    return nn.logsumexp(logits, -1)


def over_tokens(logits):
    return by_token(jnp.cumsum(logits, 1))


def test_a_large_head_that_is_not_chunked_warns_once_of_its_place_cost_and_cure():
    (text,) = warnings_of(CLASSIFIER, floats(1, 4096, 32), of_result=over_tokens)
    assert all(part in text for part in ("'layers_4'", "`cumsum`", "256 MiB", "token by token"))


@pytest.mark.parametrize(
    ("length", "policy", "loss"),
    [
        (4096, "bf16/f32", by_token),
        (4095, "bf16/f32", over_tokens),
        (4096, "bf16/f32,fuse=off", over_tokens),
    ],
)
def test_a_chunked_or_small_head_or_the_users_own_choice_gives_no_warning(length, policy, loss):
    assert warnings_of(CLASSIFIER, floats(1, length, 32), policy, loss) == []


def partly_wide(width, wide_layers):
    asked = ["highest"] * wide_layers + [None] * (5 - wide_layers)
    return nn.Sequential([nn.Dense(width, precision=precision) for precision in asked])


def test_much_wide_work_warns_of_its_place_share_and_cure():
    (text,) = warnings_of(partly_wide(512, 2), floats(8, 512))
    assert all(part in text for part in ("'layers_0'", "40%", "Remove `precision=`"))


def test_little_wide_work_a_small_model_or_a_rule_gives_no_warning():
    assert warnings_of(partly_wide(512, 1), floats(8, 512)) == []
    assert warnings_of(partly_wide(256, 2), floats(8, 256)) == []
    assert warnings_of(partly_wide(512, 2), floats(8, 512), rules={"layers_[01]": "f32/f32"}) == []


def test_a_filter_makes_it_an_error():
    model, x = mpjax.wrap(partly_wide(512, 2), "bf16/f32"), floats(8, 512)
    params = shapes_of(partly_wide(512, 2), x)
    with pytest.raises(mpjax.PerformanceWarning):  # Our own filter is "error".
        jax.eval_shape(model.apply, params, x)


@pytest.mark.thorough
@pytest.mark.parametrize("around", [AROUND["scan"], in_shard_map], ids=["scan", "shard_map"])
def test_inspect_lists_every_attention_and_head_and_no_projection(around, monkeypatch):
    monkeypatch.setattr("mpjax._tools.inspection.memory._LEANER", ())  # Each takes a trace.

    def loss_with(of_logits):
        return lambda model, p, x: around(lambda x: of_logits(model.apply(p, x)))(x).mean()

    model, x = (
        nn.Sequential([Attention(), Attention(summed_scores), CLASSIFIER]),
        floats(1, 1024, 32),
    )
    found = notes(model, x, loss_with(by_token), "attention")
    assert ["not fused" in note for (note,) in found.values()] == [False, True]
    for of_logits in (by_token, over_tokens):
        found = notes(model, x, loss_with(of_logits), "head")
        assert list(found) == ["layers_2/layers_4"]
        assert ("not chunked" in str(found)) == (of_logits is over_tokens)


class Mixture(nn.Module):
    """Every layer casts to one configured dtype, which is left at f32."""

    @nn.compact
    def __call__(self, x):
        x = x + nn.Dense(128, dtype=jnp.float32, name="projection")(x)
        choice = lax.argmax(nn.Dense(4, dtype=jnp.float32, name="router")(x), 1, jnp.int32)
        weights = self.param("experts", nn.initializers.normal(), (4, 128, 128))
        sent = jax.nn.one_hot(choice, 4).T[..., None] * x
        x = x + jnp.einsum("eti,eio->to", *(each.astype(jnp.float32) for each in (sent, weights)))
        return nn.Dense(512, dtype=jnp.float32, name="head")(x)


def test_a_router_does_not_keep_a_default_of_f32_from_being_overridden():
    found = notes(Mixture(), floats(256, 128), lambda m, p, x: m.apply(p, x).sum(), "wide_reasons")
    assert list(found) == ["router"]
