"""Attention under f32, tf32 and f64: it keeps its digits, and saves no scores."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import mpjax
from tests.attention.forms import (
    FORMS,
    KEY,
    assert_same,
    flaxs,
    fused,
    mix,
    operands,
    scores,
    with_gradients,
)
from tests.attention.test_fusion import AROUND, CAUSAL
from tests.autocast.checks import error, normal, strict
from tests.marks import slow_but
from tests.reading import is_chunked, is_fused


@pytest.mark.parametrize(
    ("policy", "is_fused"),
    [
        *((each, True) for each in ("f32/f16", "tf32/bf16", "f64/f32", "f32/f32,saved=int8")),
        *((each, False) for each in ("f32/f32", "tf32/f32", "f64/f64", "off", "f32/f16,fuse=off")),
    ],
)
def test_it_is_fused_where_bits_may_change(policy, is_fused):
    with jax.enable_x64(policy.startswith("f64")):
        assert len(fused(FORMS["t5"][0], *operands(), policy=policy)) == is_fused


@pytest.mark.parametrize(("policy", "count"), [("f32/f16", 1), ("tf32/f16", 0), ("bf16/f16", 0)])
def test_asking_for_true_f32_stops_it_only_under_less(policy, count):
    assert len(fused(flaxs(precision="highest"), *operands(), policy=policy)) == count


@pytest.mark.thorough
@pytest.mark.parametrize(
    "policy", slow_but(["f64/f32"], ["f32/f16", "tf32/bf16", "f64/f32", "f32/f32,saved=int8"])
)
def test_inspect_finds_neither_scores_nor_logits_kept(policy):
    layers = [nn.Embed(4096, 32), nn.MultiHeadAttention(2), nn.Dense(4096)]
    tokens = np.zeros((16, 128), np.int32)

    def loss(model, variables, tokens):
        logits = model.apply(variables, tokens)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens).mean()

    with jax.enable_x64(policy.startswith("f64")):
        model = mpjax.wrap(nn.Sequential(layers), policy)
        shapes = jax.eval_shape(lambda: (model.init(KEY, tokens), tokens))
        report = mpjax.inspect(loss, model, *shapes)
    assert is_fused(report) and is_chunked(report)


def test_a_gpu_is_asked_for_true_f32():
    def layer(x, w):
        return CAUSAL(x @ w, x, x).sum()

    step = jax.jit(jax.value_and_grad(mpjax.autocast(layer, "f32/f16")))
    traced = step.trace(operands()[0], np.ones((16, 16), np.float32))
    lines = traced.lower(lowering_platforms=("cuda",)).as_text().splitlines()
    dots = [line for line in lines if "dot_general" in line]
    assert len(dots) > 8 and all("HIGHEST, HIGHEST" in line for line in dots)


@pytest.mark.thorough
@pytest.mark.parametrize("name", slow_but(["flax, padded"], FORMS))
def test_blocks_give_f32s_values_and_gradients(name, in_blocks):
    fn, args = FORMS[name][0], operands(47)
    assert len(fused(fn, *args, policy="f32/f16")) == 1
    exact, ours = (
        strict(with_gradients(f))(*args) for f in (fn, mpjax.autocast(fn, "f32/f16/f32"))
    )
    assert_same(ours[0], exact[0], 1e-6)
    assert_same(ours[1], exact[1], 2e-3)  # It grows with the logits, which a temperature raises.


@pytest.mark.parametrize(
    ("policy", "saved", "of_values", "of_gradients"),
    [
        ("f32/f16/f32", 2, 1e-6, 1e-3),
        ("f32/bf16/f32", 2, 1e-6, 8e-3),
        ("f32/f16/f32,saved=wide", 4, 1e-6, 1e-6),
        ("tf32/f16/f32", 2, 1e-3, 2e-3),
        ("f64/f32/f64", 4, 1e-14, 2e-7),
        ("f64/f16/f64", 2, 1e-14, 1e-3),
        ("f64/f16/f64,saved=wide", 8, 1e-14, 1e-14),
    ],
)
def test_it_saves_only_its_operands_in_the_storage_dtype(policy, saved, of_values, of_gradients):
    is_f64 = policy.startswith("f64")
    q, k, v, *rest = (x.astype(float) if is_f64 and x.ndim > 2 else x for x in operands())
    far = 1e60 if is_f64 else 1e12  # Beyond the range of the storage.
    args = q * far, k / far, v * far, *rest
    plain = FORMS["gpt2"][0]
    with jax.enable_x64(is_f64):
        fn = mpjax.autocast(plain, policy)
        kept = jax.eval_shape(lambda *xs: jax.vjp(lambda *xs: fn(*xs, *rest), *xs)[1], *args[:3])
        large = [x for x in jax.tree.leaves(kept) if x.size >= q.size]
        assert [(x.size, x.dtype.itemsize) for x in large] == [(q.size, saved)] * 3

        def both(fn):
            def run(*xs):
                result, pullback = jax.vjp(lambda *xs: fn(*xs, *rest), *xs)
                return result, *pullback(jnp.asarray(q))

            return strict(run)(*args[:3])

        values, *gradients = map(error, both(fn), both(plain))
    assert values < of_values
    assert max(gradients) < of_gradients


def test_a_large_bias_of_the_keys_and_values_costs_the_gradient_no_digits():
    q, k, v, bias, is_real = operands()
    k, v = k + 300 * normal(16), v + 300 * normal(16)
    k[1, :5] *= 1e6  # Padding, which no query sees.

    def plain(q, k, v, bias, is_real):
        return mix(jnp.where(is_real[:, None, None], scores(q, k), -jnp.inf), v)

    fns = mpjax.autocast(plain, "f32/f16/f32"), plain
    ours, exact = (strict(with_gradients(f))(q, k, v, bias, is_real)[1][1:3] for f in fns)
    assert max(map(error, ours, exact)) < 1e-3


@pytest.mark.thorough
@pytest.mark.parametrize("name", slow_but(["bert"], ["bert", "a sink in the denominator"]))
def test_f64_keeps_its_digits_in_blocks(name, in_blocks, x64):
    *floats, is_real = operands(47)
    args = *(x.astype(float) for x in floats), is_real & np.array([[True], [False]])

    def both(fn):
        return strict(jax.value_and_grad(lambda *xs: jnp.sin(fn(*xs)).sum(), (0, 1, 2)))(*args)

    fn, policy = FORMS[name][0], "f64/f32/f64,saved=wide"
    assert len(fused(fn, *args, policy=policy)) == 1
    assert error(both(mpjax.autocast(fn, policy)), both(fn)) < (1e-7 if name == "bert" else 1e-13)


@pytest.mark.parametrize("name", slow_but(["vmap of grad"], AROUND))
def test_transformations(name):
    args = operands()[:3]
    ours, exact = (
        jax.jit(AROUND[name](f))(*args) for f in (mpjax.autocast(CAUSAL, "f32/f16/f32"), CAUSAL)
    )
    assert error(ours, exact) < (4e-3 if name.count("grad") + name.count("jvp") > 1 else 1e-3)
