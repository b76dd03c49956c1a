"""What a mask hides in f32 stays hidden, whatever it holds, and cuDNN's faults reach no result."""

import itertools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mpjax
from mpjax._formats import devices
from mpjax._ops.attention import cudnn, describe_back_end
from tests.attention.forms import FORMS, assert_same, fused, mix, operands, scores, with_gradients
from tests.autocast.checks import strict
from tests.marks import slow_but

LENGTH, SPOILT = 48, 40
# Of a query's and a key's position. None lets the first 24 queries see the key at `SPOILT`.
MASKS = {
    "documents": lambda i, j: i // 24 == j // 24,
    "causal": lambda i, j: i >= j,
    "window": lambda i, j: (i >= j) & (i - j < 5),
    "two-sided window": lambda i, j: abs(i - j) < 5,
    "padding": lambda i, j: j % 20 != 0,
    "lengths": lambda i, j: j < jnp.array([30, 36], np.int32)[:, None, None, None],
}


def masked(name):
    def attend(q, k, v, *_):
        allowed = MASKS[name](jnp.arange(LENGTH)[:, None], jnp.arange(LENGTH))
        return mix(jnp.where(allowed, scores(q, k), -jnp.inf), v)

    return attend


def spoilt(position, value):
    """The operands, with one query, key or value of the first example's first head replaced."""
    args = [np.array(x) for x in operands(LENGTH)]
    args[position][0, SPOILT, 0] = value
    return args


def both_ways(fn, args, policy):
    return (strict(with_gradients(f))(*args) for f in (mpjax.autocast(fn, policy), fn))


CASES = list(itertools.product(MASKS, [np.nan, np.inf, 2.0**17, 2.0**60], ["bf16/f32", "f16/f32"]))
QUICK = [("documents", 2.0**60, "bf16/f32"), ("window", np.nan, "f16/f32")]


@pytest.mark.thorough
@pytest.mark.parametrize("case", slow_but(QUICK, CASES), ids=str)
def test_a_masked_key_does_what_it_does_in_f32(case, like_cudnn):
    name, value, policy = case
    assert_same(*both_ways(masked(name), spoilt(1, value), policy), 0.02)


@pytest.mark.thorough
@pytest.mark.parametrize("policy", slow_but(["f16/f32"], ["bf16/f32", "f16/f32"]))
def test_a_fault_in_one_head_changes_no_bit_of_another(policy, like_cudnn):
    step = strict(with_gradients(mpjax.autocast(masked("documents"), policy)))
    clean, found = (jax.tree.leaves(step(*spoilt(1, value)))[:4] for value in (1, np.nan))
    for x, y in zip(clean, found, strict=True):
        np.testing.assert_array_equal(x[1], y[1])
        np.testing.assert_array_equal(x[0, :, 1], y[0, :, 1])


@pytest.mark.thorough
@pytest.mark.parametrize("is_added", [False, True])
def test_large_scores_do_not_outweigh_a_mask_in_f16(is_added, like_cudnn):
    def attend(q, k, v, mask):
        return mix(
            scores(q, k) + mask if is_added else jnp.where(mask == 0, scores(q, k), -1e30), v
        )

    is_second = np.arange(LENGTH) >= 24
    mask = np.float32(is_second[:, None] != is_second) * -1e9
    q, k, v = (np.array(x) for x in operands(LENGTH)[:3])
    # The masked scores cancel what JAX makes of the mask, so the kernel's statistics look ordinary.
    q[:, :24, :, 0], q[:, 24:, :, 0], k[:, :24, :, 0], k[:, 24:, :, 0] = 256, 0, 0, 512
    v[:, :24] = 0
    assert not strict(mpjax.autocast(attend, "f16/f32"))(q, k, v, mask)[:, :24].any()


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "lengths"), [("vit", (64, 64)), ("vit", (40, 191)), ("causal", (80, 64))]
)
def test_low_logits_at_hoppers_bad_lengths(name, lengths, only_cudnn):
    q, k, *rest = operands(*lengths)
    args = jnp.array(q).at[..., 0].set(16), jnp.array(k).at[..., 0].set(-32), *rest
    (result, gradients), (exact, wanted) = both_ways(FORMS[name][0], args, "bf16/f32")
    assert np.isfinite(gradients[0]).all()
    assert_same((result, gradients[2]), (exact, wanted[2]), 0.02)


@pytest.mark.parametrize(
    ("version", "card", "flags", "expected"),
    [
        (91001, "9.0", "", "faulty"),
        (91700, "10.0", "--xla_gpu_deterministic_ops=true", "9.18"),
        (91700, "10.3", "--xla_gpu_exclude_nondeterministic_ops", "9.18"),
        (91700, "10.0", "--xla_gpu_deterministic_ops=false", None),
        (91700, "9.0", "--xla_gpu_deterministic_ops=true", None),
        (91800, "10.0", "--xla_gpu_deterministic_ops=true", None),
    ],
)
def test_a_release_that_would_not_compile_is_passed_over(
    version, card, flags, expected, like_cudnn, monkeypatch
):
    (node,) = fused(FORMS["causal"][0], *operands())
    device = types.SimpleNamespace(platform="gpu", compute_capability=card)
    monkeypatch.setattr(devices, "first_device", lambda _: device)
    monkeypatch.setattr(cudnn, "version", lambda: version)
    monkeypatch.setenv("XLA_FLAGS", flags)
    words = describe_back_end(node.params["spec"], [atom.aval for atom in node.inputs], "cuda")
    assert expected in words if expected else words == "cuDNN"
