"""A GPU that lacks bf16 and tf32 must round as one that has them."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mpjax
from mpjax._formats import devices
from mpjax._ops.matmul import lowering
from tests.autocast.checks import W, X, error

T4 = types.SimpleNamespace(platform="gpu", compute_capability="7.5", device_kind="Tesla T4")


@pytest.fixture(autouse=True)
def on_a_t4(monkeypatch):
    monkeypatch.setattr(devices, "first_device", lambda platform: T4)
    yield
    jax.clear_caches()


@pytest.mark.parametrize("name", ["bf16", "tf32"])
def test_the_operands_are_rounded_on_their_bits(name, monkeypatch):
    lowered = []
    monkeypatch.setattr(lowering, "_emulated", spying(lowering._emulated, lowered))
    jax.jit(mpjax.autocast(jnp.matmul, f"{name}/f32")).trace(X, W).lower(
        lowering_platforms=("cuda",)
    )
    (run,) = lowered
    x, w = (np.float64(mpjax.get_format(name).round(a)) for a in (X, W))
    assert error(jax.jit(run)(X, W), x @ w) < 1e-6 < 100 * 1e-6 < error(X @ W, x @ w)


def spying(emulated, calls):
    def spy(spec, *operands):
        calls.append(lambda *arrays: emulated(spec, *arrays))
        return emulated(spec, *operands)

    return spy


@pytest.mark.parametrize("name", ["bf16", "tf32"])
def test_the_gpu_compiler_keeps_those_roundings(h100, name):
    text = h100(mpjax.autocast(jnp.matmul, f"{name}/f32"), X, W).as_text()
    assert text.count("shift-right-logical(") >= 2
