"""`mpjax convert` writes what other tools load: one file of weights, a true config, and fp8."""

import json
import os

import gfloat
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors
from flax import nnx, serialization
from gfloat.formats import format_info_ocp_e4m3
from safetensors.numpy import load_file, save_file

import mpjax
from tests.optimizer.helpers import assert_same_bits
from tests.tools.test_convert_checkpoints import CODECS, command, flat, save_orbax, save_shards
from tests.tools.test_convert_downloads import normal

WEIGHTS = {"up": {"kernel": normal(4, 3), "bias": np.float32([1.001, 3, -2])}}


@pytest.fixture(scope="module")
def run():
    tx = mpjax.optimizer(optax.adam(1.0), "bf16/bf16")
    params, opt_state = mpjax.convert(WEIGHTS, "bf16/bf16", tx)
    return {"step": np.array(7), "params": params, "opt_state": opt_state}


@pytest.mark.parametrize("kind", ["orbax", "msgpack"])
def test_a_run_becomes_one_file_of_its_exact_weights(kind, run, tmp_path, capsys):
    CODECS[kind][0](run | {"rate": 0.1}, tmp_path / "run")
    assert command(tmp_path / "run", tmp_path / "model.safetensors", "f32") == 0
    assert_same_bits(load_file(tmp_path / "model.safetensors"), flat(WEIGHTS))
    said = capsys.readouterr().out
    assert "the state of training" in said and "no tensors: 'rate'" in said
    assert "Left alone" not in said and not os.access(tmp_path / "model.safetensors", os.X_OK)


@pytest.mark.parametrize("kind", ["orbax", "safetensors", "shards"])
def test_a_flax_file_keeps_the_collections_and_what_is_asked_for(kind, run, tmp_path):
    others = {"batch_stats": {"mean": normal(3)}, "ids": np.arange(6, dtype=np.int32).reshape(2, 3)}
    CODECS[kind][0](run | others, tmp_path / "run")
    assert command(tmp_path / "run", tmp_path / "model.msgpack", "f32", "--keep", "step") == 0
    found = serialization.msgpack_restore((tmp_path / "model.msgpack").read_bytes())
    assert_same_bits(found, {"params": WEIGHTS, "step": run["step"], **others})


def test_an_nnx_model_keeps_its_statistics_and_loses_its_boxes_and_keys(tmp_path):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.BatchNorm(2, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    optimizer = nnx.Optimizer(model, optax.adam(1.0), wrt=nnx.Param)
    save_orbax({"model": nnx.state(model), "optimizer": nnx.state(optimizer)}, tmp_path / "run")
    assert command(tmp_path / "run", tmp_path / "out.safetensors", "bf16") == 0
    sizes = {name: x.itemsize for name, x in load_file(tmp_path / "out.safetensors").items()}
    expected = {"scale": 2, "bias": 2, "mean": 4, "var": 4}
    assert sizes == {f"model.layers.0.{name}": size for name, size in expected.items()}


def test_a_parameter_with_the_name_of_state_is_not_left_out(tmp_path):
    tensors = {"log_step": normal(2), "optimizer": {"kernel": normal(2)}}
    CODECS["msgpack"][0]({"params": tensors, "rng": np.uint32([0, 1])}, tmp_path / "in")
    assert command(tmp_path / "in", tmp_path / "out.safetensors", "f32") == 0
    assert_same_bits(load_file(tmp_path / "out.safetensors"), flat(tensors))


def test_shards_are_joined(tmp_path):
    save_shards(flat(WEIGHTS), tmp_path / "in")
    assert command(tmp_path / "in", tmp_path / "one.safetensors", "f32") == 0
    assert_same_bits(load_file(tmp_path / "one.safetensors"), flat(WEIGHTS))


@pytest.mark.parametrize(
    ("kind", "tree", "target", "cause"),
    [
        ("msgpack", {"a.b": normal(1), "a": {"b": normal(1)}}, "safetensors", "the name 'a.b'"),
        ("msgpack", {"a": np.ones(1, np.complex128)}, "safetensors", "safetensors lacks"),
        ("msgpack", {"opt_state": {"a": normal(1)}}, "safetensors", "no weights"),
        ("safetensors", {"a": normal(1), "a.b": normal(1)}, "msgpack", "a tensor and a group"),
    ],
)
def test_what_the_other_kind_cannot_hold_is_refused(kind, tree, target, cause, tmp_path, capsys):
    CODECS[kind][0](tree, tmp_path / "in")
    assert command(tmp_path / "in", tmp_path / f"out.{target}", "f32") == 1
    assert cause in capsys.readouterr().err and os.listdir(tmp_path) == ["in"]


def save_model(folder, tensors, config):
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(config if isinstance(config, str) else json.dumps(config))


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"torch_dtype": "float32", "n": 1}, {"torch_dtype": "float16", "n": 1}),
        ({"model_type": "llama"}, {"model_type": "llama", "torch_dtype": "float16"}),
        (
            {"dtype": None, "text_config": {"dtype": "float32"}, "data": {"dtype": "int32"}},
            {"dtype": "float16", "text_config": {"dtype": "float16"}, "data": {"dtype": "int32"}},
        ),
        ({"quantization_config": {"bits": 4}},) * 2,
    ],
)
def test_the_config_names_the_new_dtype(before, after, tmp_path):
    save_model(tmp_path / "in", flat(WEIGHTS), before)
    assert command(tmp_path / "in", tmp_path / "out", "f16") == 0
    assert (config_of(tmp_path / "in"), config_of(tmp_path / "out")) == (before, after)


def test_the_config_names_frozen_matrices_for_as_long_as_there_are_any(tmp_path):
    save_model(tmp_path / "0", {"up.weight": normal(64, 64)}, {"dtype": "float32"})
    assert command(tmp_path / "0", tmp_path / "1", "int8") == 0
    ours = {"quant_method": "mpjax", "formats": ["int8_v1"]}
    config = config_of(tmp_path / "1")
    assert "mpjax convert" in config.pop("transformers_weights")
    assert config == {"dtype": "bfloat16", "quantization_config": ours}
    assert command(tmp_path / "1", tmp_path / "2", "f32") == 0
    assert config_of(tmp_path / "2") == config_of(tmp_path / "0")


def read_raw(path):
    """NumPy gets no fp8 from safetensors, so its bytes are decoded by the format's definition."""
    levels = gfloat.decode_ndarray(format_info_ocp_e4m3, np.arange(256))
    tensors = {}
    for name, entry in safetensors.deserialize(path.read_bytes()):
        if entry["dtype"] == "F8_E4M3":
            values = levels[np.frombuffer(entry["data"], np.uint8)]
        else:
            values = np.frombuffer(entry["data"], {"BF16": jnp.bfloat16}[entry["dtype"]])
        tensors[name] = values.reshape(entry["shape"])
    return tensors


LINEAR = "model.layers.0.mlp.up_proj.weight"
LLAMA = {
    "model.embed_tokens.weight": normal(96, 64),
    "model.embed_positions.weight": normal(32, 64),
    "model.layers.0.mlp.gate.weight": normal(16, 64),
    "model.layers.0.q_norm.weight": normal(16, 16),
    "model.norm.weight": normal(64),
    LINEAR: normal(80, 64) * np.float32([0, *np.logspace(-6, 6, 79)])[:, None],
}


def test_fp8_takes_the_nearest_code_and_the_config_lists_the_other_layers(tmp_path):
    save_model(tmp_path / "in", LLAMA, {"dtype": "float32"})
    assert command(tmp_path / "in", tmp_path / "out", "fp8") == 0
    found = read_raw(tmp_path / "out/model.safetensors")
    codes, scales = found.pop(LINEAR), found.pop(f"{LINEAR}_scale").astype(np.float32)
    assert_same_bits(
        found, {name: LLAMA[name].astype(jnp.bfloat16) for name in LLAMA.keys() - {LINEAR}}
    )
    assert scales.shape == (80, 1) and (scales > 0).all() and (abs(codes[1:]).max(1) == 448).all()
    nearest = gfloat.round_ndarray(
        format_info_ocp_e4m3, np.float64(LLAMA[LINEAR] / scales), sat=True
    )
    np.testing.assert_array_equal(codes, nearest)

    config = config_of(tmp_path / "out")
    entry = config["quantization_config"]
    (group,) = entry["config_groups"].values()
    assert (config["dtype"], entry["format"]) == ("bfloat16", "float-quantized")
    assert (group["targets"], group["weights"]["strategy"]) == (["Linear"], "channel")
    matrices = {name.removesuffix(".weight") for name, x in found.items() if x.ndim == 2}
    assert {"lm_head", *matrices} <= set(entry["ignore"])
    assert LINEAR.removesuffix(".weight") not in entry["ignore"]


def test_a_run_goes_to_fp8_in_one_step_and_its_config_is_printed(tmp_path, capsys):
    tx = mpjax.optimizer(optax.sgd(1.0), "bf16/bf16")
    params, opt_state = mpjax.convert({LINEAR: LLAMA[LINEAR]}, "bf16/bf16", tx)
    save_orbax({"params": params, "opt_state": jax.device_get(opt_state)}, tmp_path / "run")
    save_file({LINEAR: LLAMA[LINEAR]}, tmp_path / "exact")
    for name in ("run", "exact"):
        assert command(tmp_path / name, tmp_path / f"{name}.safetensors", "fp8") == 0
        printed = capsys.readouterr().out.partition("config.json: ")[2].splitlines()[0]
        assert json.loads(printed)["quantization_config"]["quant_method"] == "compressed-tensors"
    np.testing.assert_equal(
        *(read_raw(tmp_path / f"{name}.safetensors") for name in ("run", "exact"))
    )


@pytest.mark.parametrize(
    ("tensors", "config", "target", "cause"),
    [
        (LLAMA, {}, "out.msgpack", "fp8 is for safetensors"),
        (LLAMA, "[", "out", "not a JSON object"),
        (LLAMA, {"quantization_config": {"quant_method": "awq"}}, "out", "quantized already"),
        (LLAMA | {"a.qweight": np.ones(2, np.int32)}, {}, "out", "'a.qweight' is quantized"),
        ({"up.kernel": normal(64, 64)}, {}, "out", "no layer for fp8"),
        ({"c_fc.weight": normal(16, 64), "c_fc.bias": normal(64)}, {}, "out", "outputs last"),
        ({"up.weight": np.full((16, 16), np.nan, np.float32)}, {}, "out", "fp8 cannot store"),
    ],
)
def test_what_no_loader_would_take_in_fp8_is_refused(
    tensors, config, target, cause, tmp_path, capsys
):
    save_model(tmp_path / "in", tensors, config)
    assert command(tmp_path / "in", tmp_path / target, "fp8") == 1
    assert cause in capsys.readouterr().err and os.listdir(tmp_path) == ["in"]
