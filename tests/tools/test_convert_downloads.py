"""`mpjax convert` on the folders and tensors that people download."""

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import mpjax
from mpjax._policy.spared import Spared, find_spared
from tests.frozen.reference import decode
from tests.tools.test_convert_checkpoints import command, save_shards

HEAD, TIED, ROUTER, RATES = Spared
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


@pytest.fixture
def convert(tmp_path, capsys):
    """Gives the converted tensors, and the summary."""

    def run(tensors, *options):
        save_file(tensors, tmp_path / "in")
        assert command(tmp_path / "in", tmp_path / "out", *options, "--force") == 0
        return tmp_path / "out", capsys.readouterr().out

    return run


CHECKPOINTS = {
    "tied llama": {
        "model.embed_tokens.weight": ((999, 64), TIED),
        "model.layers.0.mlp.gate_proj.weight": ((128, 64), None),
    },
    "untied experts": {
        "tok_embeddings.weight": ((999, 64), None),
        "layers.0.moe.gate.weight": ((128, 64), ROUTER),
        "layers.0.moe.experts.0.w1.weight": ((128, 64), None),
        "layers.0.attention.output.weight": ((64, 64), None),
        "output.weight": ((999, 64), HEAD),
    },
    "gpt2 in flax": {
        "params/wte/embedding": ((100, 64), TIED),
        "params/wpe/embedding": ((1024, 64), None),
        "params/pos_embed/embedding": ((1024, 64), None),
        "params/h_0/mlp/gate/kernel": ((64, 256), None),
        "params/h_0/mlp/up/kernel": ((64, 256), None),
    },
    "unnamed head": {
        "params/Embed_0/embedding": ((999, 64), None),
        "params/Dense_0/kernel": ((64, 64), None),
        "params/Dense_1/kernel": ((64, 999), HEAD),
    },
    "switch": {
        "shared.weight": ((999, 64), TIED),
        "encoder.embed_tokens.weight": ((999, 64), TIED),
        "encoder.block.1.mlp.router.classifier.weight": ((128, 64), ROUTER),
        "classifier.1.weight": ((100, 64), HEAD),
    },
    "state spaces": {
        "layers.0.mixer.A_log": ((128, 64), RATES),
        "layers.0.attention.time_decay": ((64, 64), RATES),
        "layers.0.decay.weight": ((64, 64), None),
    },
    "named arrays": {
        "layers.0.up.weight.array": ((64, 64), None),
        "lm_head.weight.array": ((999, 64), HEAD),
    },
    "multi-head attention": {
        "multi_head_attention/query/kernel": ((64, 64), None),
        "layers_0/multi_head_attention/w": ((64, 64), None),
        "head/kernel": ((64, 1000), HEAD),
    },
}


@pytest.mark.parametrize("checkpoint", CHECKPOINTS.values(), ids=CHECKPOINTS)
def test_what_is_spared_by_name_and_shape(checkpoint):
    spared = find_spared({(name,): shape for name, (shape, _) in checkpoint.items()})
    assert spared == {(name,): why for name, (_, why) in checkpoint.items() if why}


def test_what_is_spared_is_named_and_what_is_frozen_stays_so(convert):
    tensors = {"embed_tokens.weight": normal(128, 64), "layers.0.router.weight": normal(64, 64)}
    path, said = convert(tensors, "int8")
    assert {x.dtype for x in load_file(path).values()} == {np.dtype(jnp.bfloat16)}
    assert "the head too (--all freezes it): 'embed_tokens.weight'" in said
    assert "a router (--all freezes it): 'layers.0.router.weight'" in said
    assert mpjax.convert(tensors, "bf16/int8")[0]["embed_tokens.weight"].dtype == jnp.bfloat16

    frozen = load_file(convert(tensors, "int8", "--all")[0])
    assert len(frozen) == 4
    assert load_file(convert(frozen, "int8")[0]).keys() == frozen.keys()
    head = {
        part: frozen[f"embed_tokens.weight.{part}"] for part in ("int8_v1_codes", "int8_v1_scales")
    }
    assert mpjax.convert({"head": head}, "bf16/int8")[0]["head"].keys() == head.keys()


@pytest.mark.parametrize(
    ("storage", "shape", "budget"),
    [
        ("int8", (64, 16, 3, 3), 0.01),
        ("nf4", (64, 64, 3), 0.11),
        ("int8", (64, 64, 1, 1), 0.01),
        ("nf4", (64, 3, 16, 16), 0.11),
        ("nf4", (64, 3, 7, 7), 0.11),
    ],
)
def test_a_pytorch_convolution_keeps_its_outputs_apart(convert, storage, shape, budget):
    kernel = (normal(*shape).T * np.logspace(-3, 3, 64, dtype=np.float32)).T.copy()
    parts = load_file(convert({"conv.weight": kernel}, storage)[0])
    thawed = decode({name.split(".")[-1]: part for name, part in parts.items()})
    errors = np.linalg.norm((thawed - kernel) / kernel.std((*range(1, len(shape)),), keepdims=True))
    assert errors / np.sqrt(kernel.size) < budget


def test_a_kernel_that_nf4_cannot_pack_is_named(convert):
    path, said = convert({"skip.weight": normal(64, 64, 1, 1)}, "nf4")
    assert load_file(path)["skip.weight"].shape == (64, 64, 1, 1)
    assert "width 1 (int8 can): 'skip.weight'" in said


@pytest.mark.parametrize(
    ("kind", "tensors"),
    [
        ("fp8", {"weight": np.ones((2, 2), jnp.float8_e4m3fn), "weight_scale": normal(1)}),
        ("bitsandbytes", {"weight": np.ones((2, 2), np.int8), "SCB": normal(2)}),
        (
            "bitsandbytes",
            {"weight": normal(8, 1), "weight.absmax": normal(2), "weight.quant_map": normal(16)},
        ),
        ("GPTQ", {"qweight": np.ones((2, 2), np.int32), "scales": normal(2)}),
    ],
)
def test_another_tools_quantized_weights_are_called_that_and_kept(convert, kind, tensors):
    path, said = convert({f"up.{name}": x for name, x in tensors.items()}, "bf16")
    assert f"quantized already ({kind}" in said and "converted 0 of" in said
    assert all(x.tobytes() in path.read_bytes() for x in tensors.values())


def test_tables_and_counters_are_not_narrowed(convert):
    names = "embeddings.position_ids alphas_cumprod sqrt_one_minus_alphas_cumprod betas global_step"
    tensors = dict.fromkeys((*names.split(), "step.weight"), np.float32([1001]))
    for result in (load_file(convert(tensors, "bf16")[0]), mpjax.convert(tensors, "bf16/bf16")[0]):
        assert [name for name, x in result.items() if x != np.float32(1001)] == ["step.weight"]


@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_models_folder_comes_back_whole(tmp_path, capsys, is_sharded):
    source, tensors = tmp_path / "model", {"w": normal(2)}
    save_shards(tensors, source)
    if not is_sharded:
        (source / "model.safetensors.index.json").unlink()
    for name in ("pooling/config.json", ".git/HEAD"):
        (source / name).parent.mkdir()
        (source / name).write_text("{}")
    (tmp_path / "blob").write_text("tokens")
    (source / "tokenizer.json").symlink_to("../blob")
    expected = {path.relative_to(source) for path in source.rglob("*") if ".git" not in path.parts}
    for target in (tmp_path / "out", tmp_path / "out"):
        assert command(source, target, "bf16", "--force") == 0
        assert {path.relative_to(target) for path in target.rglob("*")} == expected
        assert (target / "tokenizer.json").read_text() == "tokens"
        assert load_file(target / "model-0.safetensors")["w"].dtype == jnp.bfloat16
    assert "copied unchanged: 'pooling/config.json', 'tokenizer.json'" in capsys.readouterr().out
    assert command(source, source, "bf16") == 1


@pytest.mark.parametrize("name", ["model-1.safetensors", "model.safetensors.index.json"])
@pytest.mark.parametrize("data", [LFS_POINTER, b"", b"\x40" + bytes(7) + b'{"b'])
def test_a_bad_shard_gets_the_message_of_a_lone_file(tmp_path, capsys, name, data):
    save_shards({"a": normal(2), "b": normal(2)}, tmp_path / "in")
    (bad := tmp_path / "in" / name).write_bytes(data)
    assert command(bad, tmp_path / "out", "bf16") == 1
    cause = capsys.readouterr().err.partition(name)[2]
    assert command(tmp_path / "in", tmp_path / "out", "bf16") == 1
    assert name + cause in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["in"]
