"""What the accelerators' compilers make of rounding and of the quantized formats."""

import re

import jax
import jax.numpy as jnp
import pytest

import mpjax
from benchmarks import hlo, variants
from benchmarks.models import WORKLOADS

pytestmark = pytest.mark.filterwarnings("ignore:.* matmuls are emulated:UserWarning")

FP8 = {"f8e4m3fn": 1, "f8e4m3fn*f8e5m2": 2}


def f32(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def layer_text(compiler, kind, tokens=256, outputs=512):
    def forward_and_backward(x, w, g):
        y, pull_back = jax.vjp(mpjax.autocast(jnp.matmul, f"{kind}/f32"), x, w)
        return y, pull_back(g)

    arguments = f32(3, tokens, 128), f32(128, outputs), f32(3, tokens, outputs)
    return compiler(forward_and_backward, *arguments).as_text()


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
def test_fp8_is_native_forward_and_backward(h100, kind, tokens, outputs):
    text = layer_text(h100, kind, tokens, outputs)
    assert hlo.matmul_dtypes(text) == FP8
    assert text.count('custom_call_target="__cublas$lt$matmul$f8"') == 3


def test_a_transformer_leaves_only_attention_in_16_bits(h100):
    training = variants.build(WORKLOADS["tiny"]["transformer"], "fp8/f32")
    text = h100(training.step, *training.abstract_arguments()).as_text()
    dtypes = hlo.matmul_dtypes(text)
    assert dtypes.pop("cuDNN forward") == dtypes.pop("cuDNN backward") == 1
    assert set(dtypes) == set(FP8)
    assert text.count('custom_call_target="__cublas$lt$matmul$f8"') == sum(dtypes.values())


def test_int8_is_native_on_the_h100(h100):
    text = layer_text(h100, "int8")
    assert hlo.matmul_dtypes(text) == {"s8": 3}
    assert len(hlo.LIBRARY_MATMUL.findall(text)) == 3


@pytest.mark.parametrize(("kind", "offset"), [("mxfp8", 1.5 * 2**20), ("mxfp4", 1.5 * 2**22)])
def test_emulated_rounding_survives_the_h100(h100, kind, offset):
    """Rounding adds a multiple of `offset` and subtracts it again, which could be folded away."""
    text = layer_text(h100, kind)
    assert hlo.matmul_dtypes(text) == {"bf16": 3}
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
    assert dtypes == {"int8": {"s8": 3}, "fp8": FP8, "fp8-row": FP8}.get(kind, {"bf16": 3})
