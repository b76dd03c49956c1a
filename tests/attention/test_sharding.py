"""Sharded attention's values, through the partitioning rule and the arguments that cuDNN gets."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import Mesh, NamedSharding

import mpjax
from tests.attention.forms import FORMS, assert_same, operands
from tests.attention.sweep import CHOSEN, SHARES, Case
from tests.autocast.checks import strict
from tests.marks import slow_but

pytestmark = pytest.mark.cpu
EXACT = {"xla_allow_excess_precision": False}
QUICK = ("shared keys", "two groups on four cards")


def assert_right(case):
    with case.on(jax.devices()) as lower:
        try:
            plain = lower(is_wrapped=False)
        except Exception as error:
            pytest.skip(f"JAX refuses it unwrapped: {type(error).__name__}")
        steps = lower(is_wrapped=True).compile(EXACT), plain.compile()
    assert_same(*(step(*case.arrays()) for step in steps), 0.03)


@pytest.mark.thorough
@pytest.mark.parametrize("name", slow_but(QUICK, CHOSEN))
def test_each_way_to_share_attention(name, like_cudnn):
    assert_right(CHOSEN[name])
    if name != "half manual":
        assert SHARES[name] * np.prod(like_cudnn[-1].queries) == CHOSEN[name].arrays()[0].size


@pytest.mark.thorough
@pytest.mark.parametrize("name", slow_but(["an explicit mesh that is set"], CHOSEN))
def test_each_way_with_f16s_scales(name, like_cudnn):
    assert_right(dataclasses.replace(CHOSEN[name], policy="f16/f32"))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(60))
def test_the_sweep(seed, like_cudnn):
    assert_right(Case.draw(seed))


@pytest.mark.thorough
@pytest.mark.parametrize(("name", "rows"), [("vit", 8), ("causal", 32)])
def test_a_sequence_that_no_head_can_take_over_is_cut_if_it_has_no_band(name, rows, like_cudnn):
    along = NamedSharding(Mesh(jax.devices(), "x"), P(None, "x"))
    args = [jax.device_put(x[:1], along) for x in operands(32, heads=1)[:3]]
    ours, exact = (
        strict(jax.grad(lambda *xs, fn=fn: jnp.sin(fn(*xs)).sum(), (0, 1, 2)))(*args)
        for fn in (mpjax.autocast(FORMS[name][0], "bf16/f32"), FORMS[name][0])
    )
    assert_same(ours, exact, 0.02)
    assert like_cudnn[-1].queries == (1, rows, 1, 16)
