"""Masks of every kind give f32's values and gradients, and are finite just where those are."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mpjax
from tests.attention.forms import (
    FORMS,
    LOWEST,
    assert_same,
    causal_scores,
    distances,
    fused,
    mix,
    operands,
    scores,
    with_gradients,
)
from tests.autocast.checks import strict
from tests.marks import slow_but


def keys(is_real):
    return is_real[:, None, None]


def both(q, k, is_real):
    """The first rows of the second example have no key."""
    return (distances(q, k) >= 0) & keys(is_real)


def far_below_zero(q, k):
    """Queries and keys whose scores are all 2**14 lower, by factors that 16 bits hold exactly."""
    return q.at[..., 0].set(256), k.at[..., 0].set(-256)


def by_row(q):
    return jnp.arange(q.shape[1])[:, None]


# Each gives the logits from q, k, a bias, and which keys are real.
LOGITS = {
    "infinite padding": lambda q, k, b, r: jnp.where(keys(r), scores(q, k), -jnp.inf),
    "infinite, with empty rows": lambda q, k, b, r: jnp.where(
        both(q, k, r), scores(q, k), -jnp.inf
    ),
    "infinite and added": lambda q, k, b, r: scores(q, k) + jnp.where(both(q, k, r), 0, -jnp.inf),
    "added, with empty rows": lambda q, k, b, r: scores(q, k) + (1.0 - both(q, k, r)) * -1e9,
    "mild and added": lambda q, k, b, r: scores(q, k) + jnp.where(both(q, k, r), 0, -1e4),
    "mild, beside large scores": lambda q, k, b, r: causal_scores(*far_below_zero(q, k), -1e4),
    "mild, beside a large bias": lambda q, k, b, r: (
        causal_scores(q, k, -1e4) + 2e4 * (jnp.arange(k.shape[1]) == 20)
    ),
    "mild, then mild padding": lambda q, k, b, r: (
        causal_scores(q, k, -1e4) + jnp.where(keys(r), 0, -1e4)
    ),
    "two fills": lambda q, k, b, r: jnp.where(keys(r), causal_scores(q, k, -1e9), -jnp.inf),
    "two added masks": lambda q, k, b, r: (
        scores(q, k) + (jnp.where(distances(q, k) >= 0, 0, LOWEST) + jnp.where(keys(r), 0, LOWEST))
    ),
    "a negative scale after": lambda q, k, b, r: causal_scores(q, k, -1e9) * -0.5,
    "a small scale after": lambda q, k, b, r: causal_scores(q, k, -1e4) * 1e-4,
    "a mild mask over a hard one": lambda q, k, b, r: jnp.where(keys(r), causal_scores(q, k), 0.0),
    "a bias, then empty rows": lambda q, k, b, r: jnp.where(both(q, k, r), scores(q, k) + b, -1e9),
    "a bias that absorbs rows": lambda q, k, b, r: scores(q, k) + jnp.where(by_row(q) < 3, -1e9, b),
    "no length": lambda q, k, b, r: jnp.where(
        jnp.arange(k.shape[1]) < 30 * keys(r)[..., :1], causal_scores(q, k), -1e30
    ),
    "padded queries": lambda q, k, b, r: jnp.where(r[:, None, :, None], causal_scores(q, k), -1e30),
}
CASES = {
    **{
        name: lambda q, k, v, *rest, logits=logits: mix(logits(q, k, *rest), v)
        for name, logits in LOGITS.items()
    },
    "a term on the weights": lambda q, k, v, bias, _: mix(
        jnp.where(abs(distances(q, k)) < 4, scores(q, k), -1e9), v, lambda w: w + 0.1 * bias
    ),
    "a fill on the weights": lambda q, k, v, _, real: mix(
        causal_scores(q, k), v, lambda w: jnp.where(keys(real), w, 0.1)
    ),
    "a sink of zero beside a bias": lambda q, k, v, bias, _: mix(
        jnp.pad(scores(q, k) + bias - 4, [(0, 0)] * 3 + [(1, 0)]), v, lambda w: w[..., 1:]
    ),
}
QUICK = {"infinite padding", "mild, beside large scores", "two fills", "a term on the weights"}


@pytest.mark.thorough
@pytest.mark.parametrize("back_end", ["in_blocks", "like_cudnn"])
@pytest.mark.parametrize("name", slow_but(QUICK, CASES))
def test_each_back_end_gives_what_f32_does(name, back_end, request):
    request.getfixturevalue(back_end)
    fn, args = CASES[name], operands(64)
    assert len(fused(fn, *args)) == 1
    ours, exact = (strict(with_gradients(f))(*args) for f in (mpjax.autocast(fn, "bf16/f32"), fn))
    if name == "mild, beside large scores":  # There, rounding errors are multiplied by 256.
        ours, exact = ((result, grads[2]) for result, grads in (ours, exact))
    assert_same(ours, exact, 0.02)


def outside_a_scan(q, k, v, bias, is_real):
    mask = jnp.where(both(q, k, is_real), 0, LOWEST)
    return jax.lax.scan(lambda q, _: (mix(scores(q, k) + mask, v), None), q, length=2)[0]


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (FORMS["lengths"][0], {"lengths"}),
        (FORMS["packed window"][0], {"bias", "window"}),
        (FORMS["hugging face"][0], {"bias"}),
        (CASES["added, with empty rows"], {"bias"}),
        (CASES["two added masks"], {"bias"}),
        (CASES["padded queries"], set()),
        (outside_a_scan, {"bias"}),
    ],
)
def test_cudnn_gets_causality_as_a_flag(fn, expected, like_cudnn):
    jax.jit(mpjax.autocast(fn, "bf16/f32")).lower(*operands())
    assert like_cudnn[-1].options == {"causal", *expected}


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["t5", "flax, padded"])
def test_what_is_not_trained_counts_in_the_backward_pass_and_gets_no_gradient(name, like_cudnn):
    fn, args = FORMS[name][0], operands()

    def gradients(fn):
        return strict(jax.grad(lambda *args: jnp.sin(fn(*args)).sum(), (0, 1, 2)))(*args)

    assert_same(gradients(mpjax.autocast(fn, "bf16/f32")), gradients(fn), 0.02)
    assert like_cudnn[-1].options - {"causal"} == {"bias"}


@pytest.mark.thorough
@pytest.mark.parametrize(("name", "most"), [("t5", 1), ("grouped", 1), ("lengths", 3)])
def test_too_many_examples_or_heads_are_split(name, most, like_cudnn, monkeypatch):
    monkeypatch.setattr(mpjax._ops.thresholds, "CUDNN_BATCH", most)
    fn, args = FORMS[name][0], operands(32, heads=most + 1)
    ours, exact = (strict(with_gradients(f))(*args) for f in (mpjax.autocast(fn, "bf16/f32"), fn))
    assert_same(ours, exact, 0.02)
    assert np.max([call.queries[::2] for call in like_cudnn]) <= most
