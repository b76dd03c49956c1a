"""What a GPU's compiler makes of a wrapped model's `init`."""

import flax.linen as nn
import jax
import jax.numpy as jnp

import mpjax


def test_the_check_for_overflow_writes_out_no_wide_parameter(h100):
    model = mpjax.wrap(nn.Sequential([nn.Dense(1024) for _ in range(4)]), "f16/f16")
    compiled = h100(lambda seed: model.init(jax.random.key(seed), jnp.ones(1024)), jnp.int32(0))
    assert compiled.memory_analysis().temp_size_in_bytes < 1024 * 1024
