import jax
import jax.numpy as jnp
import pytest

from benchmarks import hlo, roofline

PROGRAM = """HloModule step

%fused (a: f32[4,8]) -> bf16[4,8] {
  %a = f32[4,8]{1,0} parameter(0)
  ROOT %narrow = bf16[4,8]{1,0} convert(%a)
}

ENTRY %main (x: f32[4,8], w: f8e4m3fn[8,2]) -> f32[4,2] {
  %x = f32[4,8]{1,0:T(8,128)} parameter(0)
  %w = f8e4m3fn[8,2]{1,0} parameter(1)
  %cast = bf16[4,8]{1,0} fusion(%x), calls=%fused, backend_config={"estimated_cycles":"30"}
  %gemm = (f32[4,2]{1,0}, s8[4096]{0}) custom-call(%cast, %w), custom_call_target="__cublas$gemm"
  ROOT %out = f32[4,2]{1,0} get-tuple-element(%gemm), backend_config={"estimated_cycles":"12"}
}
"""
LOOP = """HloModule step

%layer (x: bf16[4096,4096]) -> bf16[4096,4096] {
  %x = bf16[4096,4096]{1,0} parameter(0)
  %same = bf16[4096,4096]{1,0} copy(%x)
  ROOT %gemm = bf16[4096,4096]{1,0} custom-call(%same, %x), custom_call_target="__cublas$gemm", \
backend_config={"gemm_backend_config":{"dot_dimension_numbers":{"lhs_contracting_dimensions":["1"]}}}
}

ENTRY %main (y: bf16[4096,4096]) -> bf16[4096,4096] {
  %y = bf16[4096,4096]{1,0} parameter(0)
  ROOT %loop = bf16[4096,4096]{1,0} while(%y), body=%layer, \
backend_config={"known_trip_count":{"n":"3"}}
}
"""


def test_sizes_cover_tuples_scalars_and_packed_formats():
    assert hlo.size_in_bytes("(bf16[3,2]{1,0}, pred[5]{0}, f32[], f4e2m1fn[8]{0})") == 25


def test_traffic_is_what_kernels_read_and_write_less_scratch_space():
    assert hlo.traffic(PROGRAM) == (128 + 64) + (64 + 16 + 32)


def test_a_kernel_takes_the_longer_of_its_arithmetic_and_its_traffic():
    seconds = roofline.seconds(LOOP)
    assert seconds["matmuls"] == pytest.approx(3 * 2 * 4096**3 / roofline.FLOPS_BY_BITS[16])
    assert seconds["other"] == pytest.approx(3 * 4 * 4096**2 / roofline.BYTES_A_SECOND)


@pytest.mark.parametrize(
    ("precision", "rate"),
    [
        ('{"operand_precision":["DEFAULT","DEFAULT"]}', 350e12),
        ('{"operand_precision":["HIGH","HIGH"]}', 350e12),
        ('{"operand_precision":["HIGHEST","HIGHEST"]}', 47e12),
        ('{"algorithm":"ALG_DOT_F32_F32_F32"}', 47e12),
    ],
)
def test_true_f32_runs_outside_the_tensor_cores(precision, rate):
    key = '"dot_dimension_numbers"'
    text = LOOP.replace("bf16", "f32").replace(key, f'"precision_config":{precision},{key}')
    assert roofline.seconds(text)["matmuls"] == pytest.approx(3 * 2 * 4096**3 / rate)


def test_cycles_are_summed():
    assert hlo.cycles(PROGRAM) == 42


def test_matmul_dtypes_come_from_the_operands():
    assert hlo.matmul_dtypes(PROGRAM) == {"bf16*f8e4m3fn": 1}


def test_the_text_of_a_real_program_is_understood():
    x = jnp.ones((8, 8))
    text = jax.jit(lambda x: jnp.tanh(x @ x)).lower(x).compile().as_text()
    assert hlo.matmul_dtypes(text) == {"f32": 1}
    assert hlo.traffic(text) >= 2 * x.nbytes
