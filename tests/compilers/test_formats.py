"""What the accelerators' compilers make of rounding and of the quantized formats."""

import re
import types

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental import topologies

import mpjax
from benchmarks import compilers, hlo, variants
from benchmarks.models import WORKLOADS
from mpjax._formats import devices

pytestmark = pytest.mark.filterwarnings("ignore:.* matmuls are emulated:UserWarning")

FP8 = {"f8e4m3fn": 1, "f8e4m3fn*f8e5m2": 2}
# mxfp4's two rotations are matmuls too, which XLA may merge.
EMULATED = {"mxfp8": [{"bf16": 3}], "mxfp4": [{"bf16": 4}, {"bf16": 5}]}


def f32(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def both_passes(kind, multiply=jnp.matmul):
    def run(x, w, g, *rest):
        layer = mpjax.autocast(multiply, f"{kind}/f32")
        y, pull_back = jax.vjp(lambda x, w: layer(x, w, *rest), x, w)
        return y, pull_back(g)

    return run


def layer_text(compiler, kind, tokens=256, outputs=512):
    arguments = f32(3, tokens, 128), f32(128, outputs), f32(3, tokens, outputs)
    return compiler(both_passes(kind), *arguments).as_text()


def experts_text(compiler, kind):
    arguments = f32(256, 128), f32(4, 128, 64), f32(256, 64), jax.ShapeDtypeStruct((4,), "int32")
    return compiler(both_passes(kind, lax.ragged_dot), *arguments).as_text()


@pytest.fixture
def on_an_h100(monkeypatch):
    """Lowers as a process that has the card does."""
    card = types.SimpleNamespace(platform="gpu", compute_capability="9.0", device_kind="H100")
    monkeypatch.setattr(devices, "first_device", lambda platform: card)
    yield
    jax.clear_caches()


def subtracts_a_value_from_itself(text):
    subtractions = [op for op in hlo.instructions(text).values() if op.opcode == "subtract"]
    return any(len(set(op.operands)) == 1 for op in subtractions)


def test_the_h100_deletes_a_cast_down_and_up(h100):
    """The fault that the next test looks for."""
    compiled = h100(lambda x: x - x.astype(jnp.bfloat16).astype(jnp.float32), f32(1024))
    assert subtracts_a_value_from_itself(compiled.as_text())


@pytest.mark.parametrize("name", ["tf32", "bf16", "f16", "e4m3", "fp4"])
def test_round_survives_the_h100(h100, name):
    text = h100(lambda x: x - mpjax.get_format(name).round(x), f32(1024)).as_text()
    assert not subtracts_a_value_from_itself(text)
    assert "shift-right-logical(" in text
    assert text.count(" fusion(") == 1


@pytest.mark.parametrize("kind", ["fp8", "fp8-row"])
@pytest.mark.parametrize(("tokens", "outputs"), [(256, 512), (1, 50257)])
def test_fp8_is_native_forward_and_backward(h100, on_an_h100, kind, tokens, outputs):
    text = layer_text(h100, kind, tokens, outputs)
    assert hlo.matmul_dtypes(text) == FP8
    assert text.count('custom_call_target="__cublas$lt$matmul$f8"') == 3


def test_fp8_is_native_under_vmap(h100, on_an_h100):
    arguments = f32(4, 64, 128), f32(4, 128, 64), f32(4, 64, 64)
    assert hlo.matmul_dtypes(h100(jax.vmap(both_passes("fp8")), *arguments).as_text()) == FP8


def test_a_transformer_leaves_only_attention_and_its_head_in_16_bits(h100):
    training = variants.build(WORKLOADS["tiny"]["transformer"], "fp8/f32")
    text = h100(training.step, *training.abstract_arguments()).as_text()
    dtypes = hlo.matmul_dtypes(text)
    assert dtypes.pop("cuDNN forward") == dtypes.pop("cuDNN backward") == 1
    assert dtypes.pop("bf16") == 3
    assert set(dtypes) == set(FP8)
    assert text.count('custom_call_target="__cublas$lt$matmul$f8"') == sum(dtypes.values())


@pytest.mark.parametrize(("kind", "dtypes"), [("fp8", FP8), ("int8", {"s8": 3})])
def test_experts_are_native_on_the_h100(h100, on_an_h100, kind, dtypes):
    assert hlo.matmul_dtypes(experts_text(h100, kind)) == dtypes


def test_triton_does_not_sum_fp8_in_fewer_bits(h100, on_an_h100, tmp_path):
    """Triton's matmuls are XLA's default. The attribute counts the terms that are summed narrow."""
    sharding = jax.NamedSharding(jax.sharding.Mesh(compilers.devices("h100")[:1], "d"), jax.P())
    x = jax.ShapeDtypeStruct((256, 256), jnp.float32, sharding=sharding)
    options = {
        "xla_gpu_autotune_level": 0,
        "xla_dump_to": str(tmp_path),
        "xla_dump_emitter_re": "triton-fusion",
    }
    layer = jax.jit(mpjax.autocast(jnp.matmul, "fp8/f32"))
    text = layer.lower(x, x).compile(options).as_text()
    files = (file for file in tmp_path.iterdir() if file.is_file())
    dumped = "".join(file.read_text(errors="ignore") for file in files)
    assert "__cublas$lt$matmul$f8" in text or re.search(r"tt\.dot .*f8E4M3FN", dumped)
    assert "maxNumImpreciseAcc" not in dumped


def blackwell_mesh(count):
    compilers.devices("h100")
    b200 = compilers.H100_SXM.replace("major: 9 feature", "major: 10 feature")
    cards = topologies.get_topology_desc("b200", "cuda", target_config=b200, topology="1x1x2")
    return jax.sharding.Mesh(cards.devices[:count], "data")


def test_nvfp4_stays_a_block_scaled_matmul_on_blackwell(h100):
    sharding = jax.NamedSharding(blackwell_mesh(1), jax.P())
    x = jax.ShapeDtypeStruct((256, 256), jnp.float32, sharding=sharding)
    lowered = jax.jit(both_passes("nvfp4")).lower(x, x, x)
    text = lowered.compile({"xla_gpu_autotune_level": 0}).as_text()
    assert text.count(" scaled-dot(") == 3
    assert "f4e2m1fn" in text


@pytest.mark.parametrize(("kind", "is_manual"), [("mxfp8", False), ("mxfp4", True)])
def test_mx_compiles_for_several_blackwell_cards(h100, kind, is_manual):
    mesh, specs = blackwell_mesh(2), (jax.P("data"), jax.P(), jax.P("data"))
    arguments = (
        jax.ShapeDtypeStruct((128, 128), jnp.float32, sharding=jax.NamedSharding(mesh, spec))
        for spec in specs
    )
    run = both_passes(kind)
    if is_manual:
        run = jax.shard_map(run, mesh=mesh, in_specs=specs, out_specs=(specs[0], specs[:2]))
    text = jax.jit(run).lower(*arguments).compile(compilers.H100_OPTIONS).as_text()
    assert set(hlo.matmul_dtypes(text)) == {"bf16"}


def test_int8_is_native_on_the_h100(h100):
    text = layer_text(h100, "int8")
    assert hlo.matmul_dtypes(text) == {"s8": 3}
    assert len(hlo.LIBRARY_MATMUL.findall(text)) == 3


@pytest.mark.parametrize(("kind", "offset"), [("mxfp8", 1.5 * 2**20), ("mxfp4", 1.5 * 2**22)])
def test_emulated_rounding_survives_the_h100(h100, kind, offset):
    """Rounding adds a multiple of `offset` and subtracts it again, which could be folded away."""
    text = layer_text(h100, kind)
    assert hlo.matmul_dtypes(text) in EMULATED[kind]
    assert offset in map(float, re.findall(r"f32\[\] constant\(([\d.e+]+)\)", text))
    ops = hlo.instructions(text)
    roundings = [
        op
        for op in ops.values()
        if op.opcode == "subtract"
        and ops[op.operands[0]].opcode == "add"
        and op.operands[1] in ops[op.operands[0]].operands
    ]
    assert len(roundings) >= 6


@pytest.mark.parametrize("kind", ["fp8", "fp8-row", "int8", "mxfp8", "mxfp4"])
def test_every_kind_compiles_for_the_v5e(v5e, kind):
    dtypes = hlo.matmul_dtypes(layer_text(v5e, kind))
    assert dtypes in {"int8": [{"s8": 3}], **EMULATED}.get(kind, [FP8])
