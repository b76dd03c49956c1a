import jax
import jax.numpy as jnp
import pytest

from benchmarks import compilers

MATRIX = jax.ShapeDtypeStruct((1024, 1024), jnp.bfloat16)


def test_h100_traffic_is_a_matmuls_operands_and_result(h100):
    figures = compilers.figures("h100", h100(jnp.matmul, MATRIX, MATRIX))
    assert figures.cost == 3 * 2 * MATRIX.size
    assert figures.matmuls == {"bf16": 1}


def test_v5e_cycles_grow_with_the_work(v5e):
    tall = jax.ShapeDtypeStruct((8 * 1024, 1024), jnp.bfloat16)
    one, eight = (compilers.figures("v5e", v5e(jnp.matmul, x, MATRIX)) for x in (MATRIX, tall))
    assert eight.cost / one.cost == pytest.approx(8, rel=0.5)
    assert one.matmuls == {"bf16": 1}
