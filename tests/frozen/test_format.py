"""The stored form of frozen matrices, and converting to it and from it."""

import tracemalloc
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization

import mpjax
from mpjax._formats import Precision, matrix_codes
from mpjax._formats.tiles import scale_grid
from tests.devices import make_mesh
from tests.frozen.reference import decode, decoded, nf4_levels, size
from tests.modules.helpers import KEY, assert_close, dtypes
from tests.optimizer.helpers import assert_same_bits

each_format = pytest.mark.parametrize("storage", ["int8", "nf4"])
BYTES = {"int8": 1.07, "nf4": 0.57}
FIXTURE = Path(__file__).parent / "v1.msgpack"


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def frozen_kernel(kernel, storage):
    return mpjax.convert({"kernel": kernel}, f"bf16/{storage}")[0]["kernel"]


@each_format
@pytest.mark.parametrize("shape", [(64, 64), (100, 67), (2, 128, 4, 16)])
def test_each_value_takes_its_nearest_code(storage, shape):
    kernel = normal(*shape) * 10.0 ** np.linspace(-6, 6, shape[-1], dtype=np.float32)
    kernel[..., 0] = 0
    matrix = frozen_kernel(kernel, storage)
    assert size(matrix) <= BYTES[storage] * kernel.size
    peaks = np.asarray(matrix[f"{storage}_v1_scales"]) * (127 if storage == "int8" else 1)
    for axis, length in enumerate(shape):
        peaks = np.repeat(peaks, length // peaks.shape[axis], axis)
    levels = np.linspace(-1, 1, 255) if storage == "int8" else nf4_levels()
    least = np.abs(kernel[..., None] - levels * peaks[..., None]).min(-1)
    assert (np.abs(decode(matrix) - kernel) <= least + 1e-6 * peaks).all()
    assert (np.abs(kernel) <= peaks * (1 + 1e-6)).all()
    back, _ = mpjax.convert({"kernel": matrix}, "f32")
    np.testing.assert_allclose(back["kernel"], decode(matrix), rtol=1e-5, strict=True)


@pytest.mark.parametrize(("storage", "budget"), [("int8", 0.008), ("nf4", 0.095)])
def test_the_error_on_normal_weights(storage, budget):
    assert_close(decode(frozen_kernel(normal(512, 64), storage)), normal(512, 64), budget)


# A template that a later release makes must fit a checkpoint of this one, so these are for good.
@pytest.mark.parametrize(
    ("name", "shape", "int8", "nf4"),
    [
        ("mlp/kernel", (4096, 1024), (1, 1024), (64, 1024)),
        ("mlp/kernel", (768, 3072), (1, 3072), (24, 1536)),
        ("mlp/kernel", (24, 512, 512), (24, 1, 512), (24, 8, 512)),
        ("head/kernel", (768, 50257), (1, 50257), (12, 50257)),
        ("wte/embedding", (50257, 768), (50257, 1), (50257, 12)),
        ("query/kernel", (512, 8, 64), (1, 8, 64), (8, 8, 64)),
        ("out/kernel", (8, 64, 512), (1, 1, 512), (8, 8, 64)),
        ("conv/kernel", (3, 3, 64, 64), (3, 3, 1, 64), (3, 3, 8, 8)),
        ("mlp/bias", (80, 8192), None, None),
        ("ln_1/weight", (80, 8192), None, None),
        ("router/kernel", (4096, 8), None, None),
        ("mlp/lora_b", (24, 8, 4096), None, None),
        ("mlp/lora_a", (4096, 128), None, None),
        ("q_proj.lora_A.default.weight", (128, 4096), None, None),
        ("lora/base_module/kernel", (4096, 1024), (1, 1024), (64, 1024)),
    ],
)
def test_which_parameters_are_frozen_and_in_what_tiles(name, shape, int8, nf4):
    grids = [scale_grid(name.split("/"), shape, p) for p in (Precision.INT8, Precision.NF4)]
    assert grids == [int8, nf4]


@each_format
def test_version_1_opens_and_is_what_this_release_writes(storage):
    saved = serialization.msgpack_restore(FIXTURE.read_bytes())[storage]
    kernel = np.sin(np.arange(64 * 65, dtype=np.float64)).reshape(64, 65).astype(np.float32)
    assert_close(decode(saved), kernel, 0.13 if storage == "nf4" else 0.004)
    assert_close(frozen_kernel(kernel, storage), saved, 1e-6)


def test_what_cannot_be_stored_or_read_is_refused():
    kernel, matrix = normal(64, 64), frozen_kernel(normal(64, 64), "nf4")
    kernel[3, 5] = np.nan
    with pytest.raises(ValueError, match=r"\['kernel'\] holds an inf or a NaN"):
        frozen_kernel(kernel, "nf4")
    apply = mpjax.wrap(nn.Dense(64, use_bias=False), "bf16/nf4").apply
    with pytest.raises(ValueError, match=r"format v2.*Upgrade"):
        apply({"params": {"kernel": {k.replace("v1", "v2"): v for k, v in matrix.items()}}}, kernel)
    with pytest.raises(ValueError, match="Do not cast or average"):
        apply({"params": {"kernel": optax.incremental_update(matrix, matrix, 0.5)}}, kernel)


def test_a_cast_leaves_the_scales():
    params = {"kernel": frozen_kernel(normal(64, 64), "int8"), "bias": normal(2)}
    cast = mpjax.get_policy("f16/f32").cast_to_compute(params)
    assert_same_bits(cast["kernel"], params["kernel"])
    assert cast["bias"].dtype == np.float16


@each_format
def test_a_large_matrix_is_frozen_in_slabs_with_no_wide_copy(storage, monkeypatch):
    kernel = normal(1024, 2048)
    expected, largest, whole = frozen_kernel(kernel, storage), [], matrix_codes._quantize
    monkeypatch.setattr(matrix_codes, "_SLAB", 2**17)

    def watched(slab, *layout):
        largest.append(slab.size)
        return whole(slab, *layout)

    monkeypatch.setattr(matrix_codes, "_quantize", watched)
    frozen_kernel(kernel, storage)
    tracemalloc.start()
    matrix = frozen_kernel(kernel, storage)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert_same_bits(matrix, expected)
    assert max(largest) == 2**17 and peak < kernel.nbytes / 4


@each_format
def test_pretrained_weights_go_into_a_template_and_through_orbax(storage, tmp_path):
    plain, x = nn.Sequential([nn.Dense(64), nn.BatchNorm(True), nn.Dense(64)]), normal(2, 64)
    pretrained = jax.device_get(jax.jit(plain.init)(KEY, x))
    model = mpjax.wrap(plain, f"bf16/{storage}", {"layers_2/kernel": "bf16/f32"})
    template = jax.eval_shape(model.init, KEY, x)
    variables, _ = mpjax.convert(pretrained, template)
    assert jax.tree.map(jax.typeof, variables) == jax.tree.map(jax.typeof, template)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "model", variables)
        checkpointer.wait_until_finished()
        for like in (variables, None):
            assert_same_bits(checkpointer.restore(tmp_path / "model", like), variables)
    assert_same_bits(mpjax.convert(variables, template)[0], variables)
    assert_close(mpjax.convert(variables, pretrained)[0], decoded(variables))
    assert_close(mpjax.master_weights(variables), decoded(variables))


@pytest.mark.thorough
def test_a_template_shards_codes_and_scales_and_a_run_carries_over():
    mesh = make_mesh((4,), ("x",), axis_types=(jax.sharding.AxisType.Auto,))
    sharding = jax.NamedSharding(mesh, jax.P(None, "x"))
    params = {"kernel": normal(64, 128), "bias": normal(128)}
    tx = mpjax.optimizer(optax.adam(1e-3), "bf16/nf4")
    old, state = mpjax.convert(params, "bf16/int8", tx)
    like = {**old, "kernel": jax.device_put(frozen_kernel(params["kernel"], "nf4"), sharding)}
    new, state = mpjax.convert(old, like, tx, state)
    assert [leaf.sharding for leaf in new["kernel"].values()] == [sharding] * 2
    assert_same_bits(mpjax.master_weights(new, state)["bias"], params["bias"])
    sharded = frozen_kernel(jax.device_put(params["kernel"], sharding), "nf4")
    assert [leaf.sharding for leaf in sharded.values()] == [sharding] * 2


def test_an_nnx_model_is_converted_both_ways():
    original, x = nnx.Sequential(nnx.Linear(64, 64, rngs=nnx.Rngs(0))), normal(2, 64)
    abstract = mpjax.wrap(nnx.eval_shape(lambda: original), "f32/int8")
    model, _ = mpjax.convert(original, abstract)
    assert_same_bits(nnx.state(model), nnx.state(mpjax.wrap(original, "f32/int8")))
    assert_same_bits(nnx.state(model), nnx.state(mpjax.convert(original, "f32/int8")[0]))
    for wide in (
        *(mpjax.convert(model, to)[0] for to in (original, "f32")),
        mpjax.master_weights(model),
    ):
        assert dtypes(nnx.state(wide)) == {"float32"}
        assert_close(wide(x), model(x), 1e-5)
    assert model.layers[0].bias.dtype == jnp.bfloat16


@each_format
@pytest.mark.parametrize("shape", [(64, 64), (64, 65), (3, 128, 67)])
def test_an_abstract_matrix_has_the_parts_of_a_real_one(storage, shape):
    precision = Precision(storage)
    grid = scale_grid(["kernel"], shape, precision)

    def parts(matrix):
        return [(x.shape, x.dtype) for x in matrix_codes.quantize(matrix, precision, grid)]

    assert parts(jax.ShapeDtypeStruct(shape, np.float32)) == parts(np.ones(shape, np.float32))
