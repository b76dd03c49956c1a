import json

import jax
import numpy as np
import pytest
import scipy.special
from safetensors.numpy import load_file, save_file

from benchmarks import pretrained
from examples import llama, smollm
from tests.examples.test_finetune import save_byte_tokenizer

WIDTH, SIZE, DEPTH, VOCABULARY, THETA = 128, 32, 2, 256, 100.0
CONFIG = {
    "model_type": "llama",
    "tie_word_embeddings": True,
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": 96,
    "num_hidden_layers": DEPTH,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-5,
    "rope_theta": THETA,
}


@pytest.fixture(scope="module")
def tensors():
    """A small Llama, named and laid out as in SmolLM2's file."""
    layer = {
        **dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (WIDTH,)),
        **dict.fromkeys(("self_attn.q_proj", "self_attn.o_proj"), (WIDTH, WIDTH)),
        **dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (2 * SIZE, WIDTH)),
        **dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (96, WIDTH)),
        "mlp.down_proj": (WIDTH, 96),
    }
    shapes = {f"layers.{i}.{name}": shape for i in range(DEPTH) for name, shape in layer.items()}
    shapes |= {"embed_tokens": (VOCABULARY, WIDTH), "norm": (WIDTH,)}
    rng = np.random.default_rng(0)
    return {name: rng.normal(len(shape) == 1, 0.1, shape) for name, shape in shapes.items()}


@pytest.fixture(scope="module")
def folder(tensors, tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    named = {f"model.{name}.weight": value.astype(np.float32) for name, value in tensors.items()}
    save_file(named, folder / "model.safetensors")
    save_byte_tokenizer(folder)
    return folder


def logits_in_numpy(tensors, tokens):
    turns = np.exp(1j * np.outer(range(len(tokens)), THETA ** -np.arange(0, 1, 2 / SIZE)))

    def norm(x, scale):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5) * scale

    def rotated(head):
        return (head[:, : SIZE // 2] + 1j * head[:, SIZE // 2 :]) * turns

    x = tensors["embed_tokens"][tokens]
    for i in range(DEPTH):
        w = {name.split(".")[-1]: a.T for name, a in tensors.items() if f"s.{i}." in name}
        h = norm(x, w["input_layernorm"])
        q, k, v = (np.hsplit(h @ w[f"{n}_proj"], 4 if n == "q" else 2) for n in "qkv")
        heads = []
        for head in range(4):
            scores = (rotated(q[head]) @ rotated(k[head // 2]).conj().T).real / np.sqrt(SIZE)
            scores = np.where(np.tri(len(x)), scores, -np.inf)
            heads.append(scipy.special.softmax(scores, axis=1) @ v[head // 2])
        x = x + np.hstack(heads) @ w["o_proj"]
        h = norm(x, w["post_attention_layernorm"])
        gate = h @ w["gate_proj"]
        x = x + (gate * scipy.special.expit(gate) * (h @ w["up_proj"])) @ w["down_proj"]
    return norm(x, tensors["norm"]) @ tensors["embed_tokens"].T


def test_a_loaded_checkpoint_computes_what_numpy_does(tensors, folder):
    (model, params), tokens = llama.load(folder), [5, 200, 17, 17, 90]
    with jax.default_matmul_precision("highest"):
        logits = jax.jit(model.apply)({"params": params}, np.array([tokens]))[0]
    np.testing.assert_allclose(logits, logits_in_numpy(tensors, tokens), atol=1e-4)


def test_what_is_saved_is_what_was_loaded(folder, tmp_path):
    llama.save(llama.load(folder)[1], tmp_path)
    np.testing.assert_equal(*(load_file(each / "model.safetensors") for each in (folder, tmp_path)))


@pytest.mark.parametrize(
    ("change", "message"),
    [({"model_type": "gpt2"}, "holds a gpt2 model"), ({"tie_word_embeddings": False}, "tied head")],
)
def test_another_architecture_is_refused(change, message, tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | change))
    with pytest.raises(SystemExit):
        smollm.main(["--model", str(tmp_path)])
    assert message in capsys.readouterr().err


def test_each_policy_is_judged_by_its_own_limit():
    losses = {"f32/f32": 2.0, "f32/f16": 2.01, "fp8/f32": 2.01, "bf16/nf4": 2.5}
    outcomes = {name: smollm.Outcome(3.0, loss, 0, 0) for name, loss in losses.items()}
    verdicts = [row[-1] for row in pretrained.rows(outcomes)]
    assert verdicts == ["", "0.3%: NOT MET", "1.0%: met", ""]


@pytest.mark.slow
def test_the_benchmark_trains_and_resumes(folder, tmp_path, quick_compiler):
    results = tmp_path / "results"
    flags = ["--model", str(folder), "--steps", "20", "--held-out", "2", "--results", str(results)]
    for policies in ("f32/f32", "f32/f32,bf16/f32,bf16/nf4"):
        pretrained.main([*flags, "--policies", policies])
    f32, bf16, adapters = (json.loads(line)["outcome"] for line in results.read_text().splitlines())
    assert bf16["after"] == pytest.approx(f32["after"], rel=0.003)
    for outcome in (f32, adapters):
        assert outcome["after"] < 0.97 * outcome["before"]
