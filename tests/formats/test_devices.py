from types import SimpleNamespace

import jax.numpy as jnp
import pytest

from mpjax import Format, Precision, get_format
from mpjax._formats import devices


def gpu(architecture):
    return SimpleNamespace(platform="gpu", compute_capability=architecture)


def tpu(kind):
    return SimpleNamespace(platform="tpu", device_kind=kind)


def native_on(device):
    return " ".join(str(p) for p in Precision if devices.runs_natively(p, device))


@pytest.mark.parametrize(
    ("device", "native"),
    [
        (gpu("7.5"), "f64 f32 f16 int8"),
        (gpu("8.0"), "f64 f32 tf32 bf16 f16 int8"),
        (gpu("9.0"), "f64 f32 tf32 bf16 f16 fp8 fp8-row int8"),
        (gpu("10.0"), "f64 f32 tf32 bf16 f16 fp8 fp8-row int8 mxfp8 mxfp4 nvfp4"),
        (gpu("gfx90a"), "f64 f32 bf16 f16 int8"),
        (gpu("gfx942"), "f64 f32 tf32 bf16 f16 fp8 fp8-row int8"),
        (gpu("gfx950"), "f64 f32 bf16 f16 fp8 fp8-row int8 mxfp8 mxfp4"),
        (tpu("TPU v4"), "bf16"),
        (tpu("TPU v5 lite"), "bf16 int8"),
        (tpu("TPU v6 lite"), "bf16 int8"),
        (tpu("TPU7x"), "bf16 fp8 fp8-row"),
        (SimpleNamespace(platform="other"), "f32"),
    ],
)
def test_accelerators(device, native):
    assert native_on(device) == native


@pytest.mark.parametrize(
    ("architecture", "name", "f16", "bf16"),
    [
        ("6.0", "Tesla P100", 1, 1),
        ("7.5", "NVIDIA GeForce GTX 1660", 1, 1),
        ("7.5", "Tesla T4", 8, 1),
        ("8.6", "NVIDIA A10", 4, 4),
        ("8.9", "NVIDIA GeForce RTX 4090", 2, 2),
        ("10.0", "NVIDIA B200", 8, 8),
        ("gfx942", "AMD Instinct MI300X", 8, 8),
        ("gfx1100", "Radeon RX 7900", 1, 1),
    ],
)
def test_what_16_bits_gain_over_true_f32(architecture, name, f16, bf16):
    device = SimpleNamespace(platform="gpu", compute_capability=architecture, device_kind=name)
    found = [devices.speedup_over_f32(each, device) for each in (Precision.FP16, Precision.BF16)]
    assert found == [f16, bf16]


@pytest.mark.parametrize(
    ("flags", "native"),
    [("avx2", "f64 f32"), ("avx512_vnni", "f64 f32 int8"), ("avx512_bf16", "f64 f32 bf16")],
)
def test_the_default_device_is_the_cpu_and_its_flags_decide(flags, native, monkeypatch):
    monkeypatch.setattr(devices, "_cpu_flags", lambda: {flags})
    assert native_on(None) == native


@pytest.mark.parametrize(
    ("chip", "kind"),
    [
        ("V4", "TPU v4"),
        ("V5E", "TPU v5 lite"),
        ("V5P", "TPU v5"),
        ("V6E", "TPU v6 lite"),
        ("7X", "TPU7x"),
    ],
)
def test_tpus_follow_jaxs_own_table(chip, kind):
    from jax.experimental.pallas import tpu as pallas  # It is slow to import, and loads no library.

    info = pallas.get_tpu_info_for_chip(pallas.ChipVersion[f"TPU_{chip}"], 1)
    for precision, dtype in ((Precision.FP8, jnp.float8_e4m3fn), (Precision.INT8, jnp.int8)):
        assert devices.runs_natively(precision, tpu(kind)) == info.is_matmul_supported(dtype, dtype)


def test_plain_fp8_is_the_devices_own():
    assert get_format("fp8", gpu("gfx942")) is Format.E4M3FNUZ
    assert get_format("fp8", gpu("gfx950")) is get_format("fp8", gpu("9.0")) is Format.E4M3
