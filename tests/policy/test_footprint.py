"""The bytes that `describe()` promises, against those that the arrays take."""

import re

import jax
import optax
import pytest

import mpjax
from tests.frozen.reference import size


def bytes_with_adam(policy):
    params = jax.ShapeDtypeStruct((1024, 1024), mpjax.get_policy(policy).param_dtype)
    state = jax.eval_shape(mpjax.optimizer(optax.adam(1e-3), policy).init, params)
    return size((params, state)) / params.size


@pytest.mark.parametrize(
    "policy",
    [
        "bf16/f32",
        "f32/f16",
        "bf16/bf16,state=bf16",
        "f16/f16,state=int8",
        "f32/f16,rounding=nearest",
    ],
)
def test_the_bytes_as_given_and_with_the_options_advised(policy):
    text = mpjax.get_policy(policy).describe()
    given, lean, options = re.search(
        r"(\S+) bytes a parameter, or (\S+) with (\S+)\.", text
    ).groups()
    assert bytes_with_adam(policy) == pytest.approx(float(given), abs=0.05)
    advised = dict(item.split("=") for item in [*policy.split(",")[1:], *options.split(",")])
    advised = ",".join([policy.split(",")[0], *map("=".join, advised.items())])
    assert bytes_with_adam(advised) == pytest.approx(float(lean), abs=0.05)


def test_the_leanest_string_alone_trains_in_under_4_2_bytes():
    assert bytes_with_adam("f32/f16,state=int8,rounding=stochastic") <= 4.2
