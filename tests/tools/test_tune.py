import functools
import json
import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import yaml
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

import mpjax
from benchmarks.inspection import compilations, planted
from mpjax._modules.rules import make_plan
from mpjax._tools.inspection.rule_writing import write_rules
from mpjax._tools.tuning.entry import choose_wide
from tests.processes import in_two_processes
from tests.tools import tuner
from tests.tools.test_inspect import X, mean_square, variables_of, with_raw_feature

quiet_tune = functools.partial(mpjax.tune, progress=False)


def true_error(loss_fn, plain, wrapped, args):
    """Against the plain model, by JAX's and Flax's own differentiation."""

    def gradient(model):
        if isinstance(model, nnx.Module):
            return nnx.jit(nnx.grad(loss_fn))(model, *args)
        return jax.jit(jax.grad(functools.partial(loss_fn, model)))(*args)

    found, exact = (
        np.hstack([np.ravel(x) for x in jax.tree.leaves(gradient(m))]) for m in (wrapped, plain)
    )
    return np.linalg.norm(found - exact) / np.linalg.norm(exact)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("family", "depth"),
    [("nnx", 2), *(pytest.param(name, 24, marks=pytest.mark.slow) for name in ("linen", "nnx"))],
)
def test_cures_a_planted_overflow_in_few_compilations(family, depth, capsys):
    loss_fn, model, args, path = planted(family, depth, layer=depth // 2)
    with compilations() as compiled:
        tuned = mpjax.tune(loss_fn, model, *args, policy="f16/f16", tolerance=0.01)
    assert tuned.rules == {path: "f32/f32"}
    assert 0 < len(compiled) <= 20
    assert tuned.met
    # Each layer has three products of one size, but the first has no input gradient.
    assert tuned.narrow_share == pytest.approx(1 - 3 / (6 * depth - 1))
    assert f"1 of {3 * depth} modules wide" in capsys.readouterr().err
    wrapped = mpjax.wrap(model, tuned.policy, yaml.safe_load(yaml.safe_dump(tuned.rules)))
    assert true_error(loss_fn, model, wrapped, args) < 0.01


@pytest.mark.thorough
def test_cures_values_flushed_beside_a_larger_one_and_leaves_large_ones_narrow():
    model = nn.Sequential([nn.Dense(16), lambda x: 1e9 * x, nn.Dense(16), nn.LayerNorm()])
    args = with_raw_feature(variables_of(model, X), X, "layers_0")
    tuned = quiet_tune(mean_square, model, *args, policy="f16/f32")
    assert tuned.rules == {"layers_0": "f32/f32"}
    assert true_error(mean_square, model, mpjax.wrap(model, "f16/f32", tuned.rules), args) < 0.01


@pytest.mark.thorough
def test_counts_the_rounding_of_activations_saved_in_8_bits():
    model = nn.Sequential([nn.Dense(64), nn.gelu, nn.Dense(4)])
    args = variables_of(model, X), np.random.default_rng(0).standard_normal((1024, 16), np.float32)
    tuned = quiet_tune(mean_square, model, *args, policy="f16/f32,saved=int8", loss_scale=False)
    wrapped = mpjax.wrap(model, tuned.policy)
    assert tuned.error == pytest.approx(true_error(mean_square, model, wrapped, args), rel=0.02)


@pytest.mark.thorough
def test_refuses_to_give_rules_under_which_the_gradient_is_not_finite():
    model = nn.Sequential([nn.Dense(4), nn.Dense(4, dtype=jnp.float16), nn.LayerNorm()])
    with pytest.raises(ValueError, match="not finite even with every module in f32"):
        quiet_tune(mean_square, model, variables_of(model, X), 1e6 * X, policy="f16/f32")


def test_gives_no_rules_where_none_are_needed(capsys):
    model = nn.Dense(4)
    args = (variables_of(model, X), X)
    tuned = quiet_tune(mean_square, model, *args, policy="bf16/f32")
    assert (tuned.rules, tuned.narrow_share) == ({}, 1)
    wrapped = mpjax.wrap(model, "bf16/f32")
    assert tuned.error == pytest.approx(true_error(mean_square, model, wrapped, args), rel=0.02)
    assert capsys.readouterr() == ("", "")


@pytest.mark.thorough
def test_counts_the_rounding_of_stored_parameters():
    """The phase is near 1000, where bf16 has steps of 4."""

    class Wave(nn.Module):
        @nn.compact
        def __call__(self, x):
            return jnp.sin(x + self.param("phase", nn.initializers.ones, (4,)))

    model = nn.Sequential([nn.Dense(4), Wave()])
    variables = variables_of(model, X)
    variables["params"]["layers_1"]["phase"] += 1001
    tuned = quiet_tune(mean_square, model, variables, X, policy="bf16/bf16", tolerance=0.05)
    assert (tuned.rules, tuned.narrow_share) == ({"layers_1": "f32/f32"}, 1)


@pytest.mark.slow
def test_leaves_the_children_of_a_wide_module_narrow():
    sizes = np.float32([2**40] + 15 * [1])

    class Parent(nn.Module):
        @nn.compact
        def __call__(self, x):
            a, b = nn.Dense(16, name="a")(x), nn.Dense(16, name="b")(x)
            return (a * sizes) @ (b / sizes).T

    model = Parent()
    args = (variables_of(model, X), X)
    tuned = quiet_tune(mean_square, model, *args, policy="f16/f32")
    assert tuned.rules == {"": "f32/f32", "*": "f16/f32"}
    assert true_error(mean_square, model, mpjax.wrap(model, "f16/f32", tuned.rules), args) < 0.01


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("dtype", "warning"),
    [
        (None, "with any module under"),
        pytest.param(jnp.bfloat16, "16-bit casts", marks=pytest.mark.slow),
    ],
)
def test_says_when_the_tolerance_cannot_be_met(dtype, warning):
    model = nn.Sequential([nn.Dense(16), nn.Dense(4, dtype=dtype)])
    with pytest.warns(UserWarning, match=f"cannot be met.*{warning}"):
        tuned = quiet_tune(
            mean_square, model, variables_of(model, X), X, policy="bf16/f32", tolerance=1e-5
        )
    assert tuned.rules == {"**": "f32/f32"}
    assert tuned.met == (dtype is None) == ("NOT" not in str(tuned))


@pytest.mark.slow
def test_two_processes_find_what_one_does():
    first, second = map(json.loads, in_two_processes("tests.tools.tuner"))
    *expected, error = tuner.findings(jnp.asarray)
    assert first == second
    assert first[:-1] == expected and first[-1] == pytest.approx(error, abs=1e-3)
    rules, scale, counts = expected
    assert rules == {"layers_0": "f32/f32"} and scale < 2**15 and counts


def test_explains_bad_input():
    model = nn.Dense(4)
    variables = variables_of(model, X)
    tune = functools.partial(quiet_tune, mean_square, policy="f16/f32")
    for tolerance in (0, -1, math.nan, math.inf, "0.1", True):
        with pytest.raises(ValueError, match="tolerance must be"):
            tune(model, variables, X, tolerance=tolerance)
    with pytest.raises(TypeError, match="before wrap"):
        tune(mpjax.wrap(model, "f16/f32"), variables, X)
    with pytest.raises(TypeError, match="real arrays"):
        tune(model, variables, jax.ShapeDtypeStruct(X.shape, X.dtype))
    with pytest.raises(ValueError, match="not finite in f32"):
        tune(model, variables, X * np.nan)


def test_search_finds_two_faults_among_a_thousand_in_few_runs():
    @functools.cache
    def error(wide):
        return 0.001 if {"17", "803"} <= wide else math.inf

    assert choose_wide(dict.fromkeys(map(str, range(1000)), 1), error, 0.01) == {"17", "803"}
    assert error.cache_info().misses < 60


def test_search_prefers_two_cheap_modules_to_a_costly_one():
    squares, costs = {"big": 6, "a": 3, "b": 3, "calm": 1}, {"big": 10, "a": 1, "b": 1, "calm": 5}

    def error(wide):
        return math.sqrt(sum(square for path, square in squares.items() if path not in wide))

    assert choose_wide(costs, error, math.sqrt(7.5)) == {"a", "b"}


F16 = mpjax.get_policy("f16/f32")
PATHS = ["", "head", "odd[*]1"] + [
    f"blocks_{n}/{name}" for n in (0, 1, 10) for name in ("attn", "attn/q", "attn/k", "router")
]


@settings(max_examples=100)
@given(st.dictionaries(st.sampled_from(PATHS), st.booleans(), min_size=1))
def test_written_rules_mean_to_wrap_what_was_chosen(is_wide):
    rules = write_rules(is_wide, PATHS, F16)
    plan = make_plan(F16, rules, nn.Module)
    for path in PATHS:
        names = tuple(path.split("/")) if path else ()
        matches = [plan.match([names[:depth]], []) for depth in range(len(names) + 1)]
        policy = [plan.policy, *filter(None, matches)][-1]
        assert is_wide.get(path) in (None, str(policy) == "f32/f32")


def test_one_glob_stands_for_a_module_of_every_block():
    is_wide = {path: path.endswith("router") for path in PATHS}
    assert write_rules(is_wide, PATHS, F16) == {"blocks_*/router": "f32/f32"}
