"""Each way to write a mask gives what f32 gives for it, whether or not it is fused."""

import functools
import itertools

import jax.numpy as jnp
import numpy as np
import pytest

import mpjax
from tests.attention.forms import (
    assert_same,
    distances,
    fused,
    mix,
    operands,
    scores,
    with_gradients,
)
from tests.autocast.checks import strict
from tests.marks import slow_but

# Of the scores, what is kept as zeros and ones, and the size of the fill.
SPELLINGS = {
    "added": lambda s, kept, size: s + (1 - kept) * -size,
    "subtracted": lambda s, kept, size: s - (1 - kept) * size,
    "a choice subtracted": lambda s, kept, size: s - jnp.where(kept > 0, 0.0, size),
    "negated": lambda s, kept, size: s + -((1 - kept) * size),
    "subtracted in a sum": lambda s, kept, size: s - (0 * kept - (1 - kept) * -size),
    "less one": lambda s, kept, size: s + (kept - 1) * size,
    "subtracted from": lambda s, kept, size: -((1 - kept) * size - s),
    "scaled after": lambda s, kept, size: (4 * s - (1 - kept) * (4 * size)) / 4,
    "less its maximum": lambda s, kept, size: (t := s - (1 - kept) * size) - t.max(-1)[..., None],
    "where": lambda s, kept, size: jnp.where(kept > 0, s, -size),
    "minimum": lambda s, kept, size: jnp.minimum(s, jnp.where(kept > 0, np.inf, -size)),
    "raised": lambda s, kept, size: s - (1 - kept) * -size,
}
SIDES = {
    "queries": lambda real: real[:, None, :, None],
    "keys": lambda real: real[:, None, None],
    "both": lambda real: real[:, None, :, None] * real[:, None, None],
}
CASES = list(itertools.product(SPELLINGS, SIDES, [1e4, 1e8, 1e9, 1e30]))
QUICK = {
    ("subtracted", "queries", 1e9),
    ("subtracted", "queries", 1e8),
    ("raised", "queries", 1e9),
    ("negated", "both", 1e30),
}


@pytest.mark.parametrize("back_end", ["in_blocks", "like_cudnn"])
@pytest.mark.parametrize(
    "case",
    slow_but(QUICK, [case for i, case in enumerate(CASES) if case in QUICK or i % 5 == 0]),
    ids=str,
)
def test_each_spelling_gives_what_f32_does(case, back_end, request):
    request.getfixturevalue(back_end)
    spelling, side, size = case

    def fn(q, k, v, _, is_real):
        return mix(SPELLINGS[spelling](scores(q, k), SIDES[side](1.0 * is_real), size), v)

    # With exact scores, a large fill rounds them alike on both sides.
    q, k, *rest = operands(32)
    args = (*(x.astype(jnp.bfloat16).astype(np.float32) for x in (q, k)), *rest)
    ours, exact = (strict(with_gradients(f))(*args) for f in (mpjax.autocast(fn, "bf16/f32"), fn))
    assert_same(ours, exact, 0.02)


@pytest.mark.parametrize(
    "spelling", ["subtracted", "a choice subtracted", "negated", "scaled after", "less its maximum"]
)
def test_a_causal_mask_that_is_subtracted_skips_blocks_too(spelling):
    def fn(q, k, v, *_):
        return mix(SPELLINGS[spelling](scores(q, k), 1.0 * (distances(q, k) >= 0), 1e9), v)

    (node,) = fused(fn, *operands())
    assert node.params["spec"].band(48, 48) == (-47, 0)


LONG_CHAINS = {
    "a bias": lambda s, term: s + sum([term] * 1200, 0.0 * term),
    "a term that is subtracted": lambda s, term: s - sum([term] * 1200),
    "a mask": lambda s, term: jnp.where(
        functools.reduce(jnp.logical_and, [term > 0] * 1200), s, -1e9
    ),
    "a doubled mask": lambda s, term: (
        s + functools.reduce(lambda m, _: m * (1 - (1 - m)), range(60), 1.0 * (term < 0)) * -1e9
    ),
}


@pytest.mark.parametrize("name", LONG_CHAINS)
def test_a_mask_or_bias_that_is_made_in_many_steps_is_read(name):
    def fn(q, k, v, *_):
        term = jnp.where(q[0, :, :1, 0] > 0, distances(q, k), 1.0)
        return mix(LONG_CHAINS[name](scores(q, k), term), v)

    assert len(fused(fn, *operands())) == 1


@pytest.mark.parametrize(
    "policy", slow_but(["bf16/f32,fuse=off"], ["bf16/f32,fuse=off", "f16/f32"])
)
def test_padded_queries_weigh_all_keys_alike_under_any_spelling(policy):
    def fn(q, k, v, _, is_real):
        kept = SIDES["queries"](1.0 * is_real)
        return [mix(spell(scores(q, k), kept, 1e9), v)[1, :5] for spell in SPELLINGS.values()]

    args = operands(32)
    mean = np.broadcast_to(args[2][1].mean(0), (5, 2, 16))
    assert_same(strict(mpjax.autocast(fn, policy))(*args), [mean] * len(SPELLINGS), 0.01)
