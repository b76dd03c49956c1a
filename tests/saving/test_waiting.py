"""`wait` changes no value, and ties its readers to what it waits for."""

import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mpjax
from mpjax._ops.xla_workarounds import EVERYWHERE, GPUS, wait

VALUES = np.float32([-2, -0.0, 3, np.inf, np.nan])


def doubled(x, awaited, on=EVERYWHERE):
    return 2 * wait(x, awaited, on=on)


def test_values_and_derivatives_are_the_operands_whatever_is_awaited():
    awaited = np.float32([-1, 0, np.nan, -np.nan, -np.inf])[:, None]
    found, slopes = jax.jit(
        jax.vmap(jax.vmap(jax.value_and_grad(doubled, (0, 1)), (0, None)), (None, 0))
    )(VALUES, awaited)
    np.testing.assert_array_equal(found, np.tile(2 * VALUES, (5, 1)))
    assert (slopes[0] == 2).all() and (slopes[1] == 0).all()


@pytest.mark.cpu
@pytest.mark.parametrize(("on", "waits"), [(EVERYWHERE, True), (GPUS, False)])
def test_a_cpu_computes_what_is_awaited_only_if_it_is_named(on, waits):
    compiled = jax.jit(lambda x: doubled(x, jnp.cos(x), on)).lower(VALUES).compile()
    assert (" cosine(" in compiled.as_text()) == waits


def test_on_a_gpu_the_forward_pass_waits_for_the_codes_of_a_wide_stream():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = x + nn.Dense(64)(x)
            return x + nn.Dense(64)(nn.LayerNorm()(x))

    model, x = mpjax.wrap(Block(), "bf16/f32,saved=int8"), jnp.ones((128, 64))
    step = jax.jit(jax.value_and_grad(lambda variables: model.apply(variables, x).sum()))
    traced = step.trace(jax.eval_shape(model.init, jax.random.key(0), x))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert re.search(r"optimization_barrier.*128x64xbf16>, tensor<128x64xi8>", text)
