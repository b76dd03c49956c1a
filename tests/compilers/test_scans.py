"""What the H100's compiler makes of scanned layers, in a quantized format or 16-bit storage."""

import re

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import AxisType

import mpjax
from benchmarks import at_scale, compilers, hlo
from benchmarks.models import MLP, ScannedDecoder, Workload

pytestmark = [
    pytest.mark.filterwarnings("ignore:.* matmuls are emulated:UserWarning"),
    pytest.mark.usefixtures("h100"),
]

DEPTH, WIDTH = 3, 256
DECODER = Workload(ScannedDecoder(WIDTH, 2, DEPTH, 128), (4, 128))


@pytest.mark.parametrize("kind", ["fp8", "int8"])
def test_no_stack_of_weights_is_transposed(kind):
    text = at_scale.compile_step(DECODER, f"{kind}/f32", cards=1).as_text()
    assert f"f32[{DEPTH},{WIDTH},{WIDTH}]" in text
    assert not re.search(rf"f32\[\d{{3}},{DEPTH},\d{{3}}\]", text)


def test_fp8_gathers_each_weight_once_in_each_pass():
    text = at_scale.compile_step(DECODER, "fp8/f32", cards=4).as_text()
    weights = DEPTH * (4 + 3 * 3) * WIDTH**2
    assert 2 * weights <= hlo.collectives(text)["gathers"] < 2.4 * weights


@pytest.mark.parametrize("storage", ["f16", "bf16"])
def test_only_attention_is_left_in_f32_under_16_bit_storage(storage):
    text = at_scale.compile_step(DECODER, f"f32/{storage}", cards=4).as_text()
    dtypes = hlo.matmul_dtypes(text)
    assert dtypes.keys() == {"f32", storage}
    assert dtypes["f32"] <= 2 + 2 + 5  # Forward, under the checkpoint, and backward.
    assert "reduce-precision" in text  # Without it, the low parts would be zero.


def test_widened_weights_are_not_held_until_the_update():
    workload = Workload(MLP(1024, 16, 1024), (8, 1024), clips=True)
    wide, narrow = (
        at_scale.compile_step(workload, policy, cards=1).memory_analysis().temp_size_in_bytes
        for policy in ("f32/f32", "f32/f16")
    )
    assert narrow < 1.25 * wide


@pytest.mark.parametrize("is_manual", [False, True])
def test_fp8_stays_native_on_an_explicit_mesh_and_in_a_shard_map(is_manual):
    mesh = jax.sharding.Mesh(compilers.devices("h100"), "data", axis_types=(AxisType.Explicit,))
    specs = jax.P(), jax.P("data")

    def layer(w, x):
        return jnp.tanh(x @ w) + x

    if is_manual:
        layer = jax.shard_map(layer, mesh=mesh, in_specs=specs, out_specs=specs[1])
    state = mpjax.optimizer(optax.sgd(1.0), "fp8/f32").init(jnp.zeros(1))
    step = mpjax.grad(lambda *args: mpjax.autocast(layer, "fp8/f32")(*args).sum(), state, (0, 1))
    arguments = (
        jax.ShapeDtypeStruct((WIDTH, WIDTH), jnp.float32, sharding=jax.NamedSharding(mesh, spec))
        for spec in specs
    )
    text = jax.jit(step).lower(*arguments).compile(compilers.H100_OPTIONS).as_text()
    assert hlo.matmul_dtypes(text) == {"f8e4m3fn": 1, "f8e4m3fn*f8e5m2": 2}
    assert hlo.collectives(text)["gathers"] == 0
