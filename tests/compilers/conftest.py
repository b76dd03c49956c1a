"""Tests here compile for accelerators with no device. `make compilers` installs what they need."""

import functools
import types

import jax
import pytest
from jax._src.cudnn import fused_attention_stablehlo

from benchmarks import compilers
from mpjax._formats import devices


def _compiler(target, config):
    if not (config.getoption("compile_only") and compilers.is_installed(target)):
        pytest.skip(f"it needs the {target} compiler: run `make compilers`")
    return functools.partial(compilers.compile_for, target)


@pytest.fixture
def h100(pytestconfig):
    """`h100(fn, *args)` compiles `fn` for an H100."""
    return _compiler("h100", pytestconfig)


@pytest.fixture
def v5e(pytestconfig):
    """`v5e(fn, *args)` compiles `fn` for a TPU v5e."""
    return _compiler("v5e", pytestconfig)


@pytest.fixture
def cards(h100, monkeypatch):
    """`cards(capability)` gives four such cards. Both JAX and mpjax then take one for their own."""
    first_device = devices.first_device

    def install(capability):
        card = types.SimpleNamespace(platform="gpu", compute_capability=capability, device_kind="")
        monkeypatch.setattr(
            devices, "first_device", lambda name: card if name == "cuda" else first_device(name)
        )
        monkeypatch.setattr(
            fused_attention_stablehlo,
            "check_compute_capability",
            lambda least: float(capability) >= float(least),
        )
        return compilers.devices("h100", capability)

    yield install
    jax.clear_caches()
