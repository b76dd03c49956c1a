import jax
import jax.numpy as jnp

from benchmarks import hlo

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


def test_sizes_cover_tuples_scalars_and_packed_formats():
    assert hlo.size_in_bytes("(bf16[3,2]{1,0}, pred[5]{0}, f32[], f4e2m1fn[8]{0})") == 25


def test_traffic_is_what_kernels_read_and_write_less_scratch_space():
    assert hlo.traffic(PROGRAM) == (128 + 64) + (64 + 16 + 32)


def test_cycles_are_summed():
    assert hlo.cycles(PROGRAM) == 42


def test_matmul_dtypes_come_from_the_operands():
    assert hlo.matmul_dtypes(PROGRAM) == {"bf16*f8e4m3fn": 1}


def test_the_text_of_a_real_program_is_understood():
    x = jnp.ones((8, 8))
    text = jax.jit(lambda x: jnp.tanh(x @ x)).lower(x).compile().as_text()
    assert hlo.matmul_dtypes(text) == {"f32": 1}
    assert hlo.traffic(text) >= 2 * x.nbytes
