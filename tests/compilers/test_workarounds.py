"""What the H100's compiler does without each of `xla_workarounds`."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from jax._src.interpreters import mlir

import mpjax
from benchmarks import compilers
from mpjax._ops import xla_workarounds


class Residual(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Dense(256)(x)
        for _ in range(3):
            x = x + nn.Dense(256)(nn.gelu(nn.Dense(256)(nn.LayerNorm()(x))))
        return nn.Dense(256)(x)


@pytest.fixture
def with_and_without(h100, monkeypatch):
    """Compiles a function twice, the second time with a primitive as a plain identity."""

    def compile_both(primitive, fn, *args):
        compiled = h100(fn, *args)
        jax.clear_caches()
        monkeypatch.delitem(mlir._platform_specific_lowerings["cuda"], primitive)
        return compiled, h100(fn, *args)

    yield compile_both
    jax.clear_caches()


@pytest.mark.parametrize(
    ("primitive", "policy", "figure", "least"),
    [
        (xla_workarounds._wait_p, "bf16/f32", "memory", 1.2),
        (xla_workarounds._wait_p, "bf16/int8", "memory", 1.1),
        (xla_workarounds._round_cotangent_p, "bf16/f32", "cost", 1.04),
        (xla_workarounds._kept_narrow_p, "bf16/f32,stream=bf16", "cost", 1.05),
    ],
    ids=["recomputation", "dequantization", "a bias's gradient", "a bf16 stream"],
)
def test_a_gradient_takes_more_without(with_and_without, primitive, policy, figure, least):
    model, is_frozen = mpjax.wrap(Residual(), policy), policy.endswith("/int8")
    x = jax.ShapeDtypeStruct((8 if is_frozen else 8192, 256), jnp.float32)
    variables = jax.eval_shape(model.init, jax.random.key(0), x)
    gradient = jax.grad(lambda *args: (model.apply(*args) ** 2).sum(), int(is_frozen))
    ours, plain = (
        getattr(compilers.figures("h100", compiled), figure)
        for compiled in with_and_without(primitive, gradient, variables, x)
    )
    assert plain > least * ours


def test_a_copy_never_exists_unless_it_is_materialized(with_and_without):
    def from_a_copy(x):
        return jnp.sin(xla_workarounds.materialize(x.astype(jnp.bfloat16)).astype(x.dtype))

    x = jax.ShapeDtypeStruct((1024, 1024), jnp.float32)
    ours, plain = with_and_without(xla_workarounds._materialize_p, from_a_copy, x)
    assert ours.memory_analysis().temp_size_in_bytes >= 2 * x.size
    assert plain.memory_analysis().temp_size_in_bytes == 0
