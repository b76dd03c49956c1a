"""Under f16, attention has f32's range and f16's digits, with no loss scale, on each back end."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mpjax
from tests.attention.forms import FORMS, distances, mix, operands, scores
from tests.autocast.checks import error, normal, strict
from tests.marks import slow_but

BUDGET = 1.5e-3  # A few roundings in f16. In bf16 they come to 4e-3.
LENGTH = 48
SECOND = np.arange(LENGTH) >= 24  # Of two packed documents.
PARTS = np.s_[0, :24, 0], np.s_[0, 24:, 0], np.s_[0, :, 1], np.s_[1]


def causal(q, k, v, bias):
    return mix(jnp.where(distances(q, k) >= 0, scores(q, k), -jnp.inf), v)


def packed(q, k, v, bias):
    return mix(jnp.where(SECOND[:, None] == SECOND, scores(q, k), -jnp.inf), v)


def biased(q, k, v, bias):
    return mix(scores(q, k) + bias, v)


def gradients(fn):
    def run(*args):
        result, pullback = jax.vjp(fn, *args[:4])
        return result, *pullback(args[4])

    return run


def forward_mode(fn):
    return lambda *args: jax.jvp(fn, args[:4], tuple(x[::-1] for x in args[:4]))


def second_derivatives(fn):
    return lambda *args: jax.jvp(gradients(fn), args, tuple(x[::-1] for x in args))[1]


@functools.cache
def steps(fn, back_end, derivative=gradients):
    """A step is compiled once for each back end, whose fixture its first call runs under."""
    return [strict(derivative(f)) for f in (mpjax.autocast(fn, "f16/f32"), fn)]


def arguments(*factors, part=np.s_[:]):
    """q, k, v, a bias and a cotangent. `part` of all but the bias is multiplied by its factor."""
    q, k, v, bias = (np.array(x) for x in operands(LENGTH)[:4])
    cotangent = np.array(normal(*q.shape, seed=9))
    for x, factor in zip((q, k, v, cotangent), factors, strict=True):
        x[part] *= factor
    return q, k, v, bias, cotangent


def assert_right(steps, args, budget=BUDGET, parts=PARTS):
    """Each document, head and example is measured against its own size."""
    for place, (found, wanted) in enumerate(zip(*(step(*args) for step in steps), strict=True)):
        found, wanted = (np.asarray(x, np.float64) for x in (found, wanted))
        for part in parts if wanted.ndim == 4 else [np.s_[:]]:
            off = np.linalg.norm(found[part] - wanted[part])
            assert off <= budget * np.linalg.norm(wanted[part]) + 1e-35, (place, part)


# The factors of q, k, v and the cotangent that the kernel itself takes, and those that it cannot.
FITTING = [
    (1, 1, 1, 1),
    (1e20, 1e-20, 1, 1),
    (1e-20, 1e20, 1e-10, 1),
    (1, 1, 1e20, 1e-20),
    (1, 1, 1e-20, 1e20),
    (1, 1, 1e-20, 1e-20),
    (1, 1, 1, 1e-20),
    (1, 1, 1e20, 1e10),
    (0, 1e20, 1, 1),
]
OTHERS = [(1e-20, 1, 1, 1), (1, 1e-20, 1e20, 1), (1e-10, 1e-10, 1, 1e20)]
QUICK = [(causal, "in_blocks"), (causal, "only_cudnn"), (biased, "only_cudnn")]
BACK_ENDS = list(itertools.product([causal, packed, biased], ["in_blocks", "only_cudnn"]))


def name_of(case):
    return f"{case[0].__name__}-{case[1]}"


@pytest.mark.thorough
@pytest.mark.parametrize("case", slow_but(QUICK, BACK_ENDS), ids=name_of)
def test_operands_and_cotangents_of_any_size(case, request):
    request.getfixturevalue(case[1])
    for factors, part in itertools.product(FITTING, [np.s_[:], np.s_[0, :, 0]]):
        assert_right(steps(*case), arguments(*factors, part=part))


@pytest.mark.thorough
@pytest.mark.parametrize("back_end", ["in_blocks", "like_cudnn"])
def test_scores_that_no_static_factor_holds(back_end, request):
    request.getfixturevalue(back_end)
    for factors in OTHERS:
        assert_right(steps(packed, back_end), arguments(*factors))


@pytest.mark.parametrize("back_end", ["in_blocks", "like_cudnn"])
def test_one_documents_size_does_not_reach_another(back_end, request):
    request.getfixturevalue(back_end)
    for size in (1e-15, 1e-3, 1e2, 1e3, 1e5, 1e15):
        for factors in ((1, 1, size, 1), (1, 1, size, size), (1 / size, size, 1, 1)):
            assert_right(steps(packed, back_end), arguments(*factors, part=PARTS[1]), 2 * BUDGET)
    for position, features in itertools.product([1, 2], [np.s_[:], 0]):
        args = arguments(1, 1, 1, 1)
        args[position][0, 40, 0, features] = 1e20
        assert_right(steps(packed, back_end), args, parts=[PARTS[0], *PARTS[2:]])


@pytest.mark.thorough
def test_the_kernel_takes_cotangents_of_many_sizes_in_bands(only_cudnn):
    for size in (1e-20, 1e-5, 1e-3, 1e20):
        args = arguments(1, 1, 1, size, part=PARTS[1])
        assert_right(steps(packed, "only_cudnn"), args)


@pytest.mark.thorough
@pytest.mark.parametrize("derivative", [forward_mode, second_derivatives])
def test_other_derivatives(derivative, in_blocks):
    for factors in [(1e15, 1e-15, 1e-20, 1e20), (1, 1, 1e20, 1e-10), (1e-20, 1, 1, 1)]:
        assert_right(steps(causal, "in_blocks", derivative), arguments(*factors), 4 * BUDGET)


@pytest.mark.thorough
def test_a_small_static_factor_beside_large_scores(only_cudnn):
    def attend(q, k, v, bias):
        return mix(scores(q, k) * 1e-12, v)

    assert_right(steps(attend, "only_cudnn"), arguments(1e6, 1e6, 1, 1))


@pytest.mark.thorough
def test_a_sink_that_takes_nearly_all_weight(like_cudnn):
    def attend(q, k, v, bias):
        return FORMS["a sink as a column"][0](q, k, v, bias + 30, None)

    assert_right(steps(attend, "like_cudnn"), arguments(1, 1, 1, 1), 2 * BUDGET)


@pytest.mark.thorough
def test_the_authors_own_f16_keys_and_values(only_cudnn):
    q, k, v, bias, _ = arguments(1, 1, 1e-3, 1)
    args = q, k.astype(np.float16), v.astype(np.float16), bias
    assert error(strict(mpjax.autocast(causal, "f16/f32"))(*args), causal(*args)) < BUDGET


def test_only_codes_and_scales_are_saved():
    def saved(policy):
        attend = mpjax.autocast(causal, policy)
        pullback = jax.eval_shape(lambda *xs: jax.vjp(attend, *xs)[1], *[q] * 3, None)
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(pullback))

    q = jax.ShapeDtypeStruct((2, 64, 2, 128), np.float32)
    assert saved("f16/f32") < 1.02 * saved("bf16/f32")
