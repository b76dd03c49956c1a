import importlib.util
import json
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import scipy.special
from safetensors.numpy import save_file

from examples import finetune, gpt2

WIDTH, HEADS, VOCABULARY, POSITIONS = 16, 2, 256, 32


def save_byte_tokenizer(folder):
    # One token a byte. GPT-2 spells the 68 unprintable bytes with the characters from 256 up.
    alphabet = [*range(33, 127), *range(161, 173), *range(174, 256 + 68)]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    vocab = {chr(code): token for token, code in enumerate(alphabet)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


@pytest.fixture(scope="module")
def tensors():
    """A one-layer GPT-2, named and shaped as in distilgpt2's file."""
    shapes = {"wte.weight": (VOCABULARY, WIDTH), "wpe.weight": (POSITIONS, WIDTH)}
    for name in ("h.0.ln_1", "h.0.ln_2", "ln_f"):
        shapes |= {f"{name}.weight": (WIDTH,), f"{name}.bias": (WIDTH,)}
    layers = {
        "attn.c_attn": (1, 3),
        "attn.c_proj": (1, 1),
        "mlp.c_fc": (1, 4),
        "mlp.c_proj": (4, 1),
    }
    for name, (rows, columns) in layers.items():
        shapes[f"h.0.{name}.weight"] = (rows * WIDTH, columns * WIDTH)
        shapes[f"h.0.{name}.bias"] = (columns * WIDTH,)
    rng = np.random.default_rng(0)
    tensors = {name: rng.normal(0, 0.5, shape) for name, shape in shapes.items()}
    return tensors | {"h.0.attn.bias": np.tri(POSITIONS)[None, None]}


@pytest.fixture(scope="module")
def folder(tensors, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt2")
    sizes = {"vocab_size": VOCABULARY, "n_positions": POSITIONS, "n_embd": WIDTH, "n_head": HEADS}
    config = {"model_type": "gpt2", "n_layer": 1, "layer_norm_epsilon": 1e-5, **sizes}
    (folder / "config.json").write_text(json.dumps(config))
    named = {f"transformer.{name}": value.astype(np.float32) for name, value in tensors.items()}
    save_file(named, folder / "model.safetensors")
    save_byte_tokenizer(folder)
    return folder


def logits_in_numpy(tensors, tokens):
    def dense(name, x):
        return x @ tensors[f"h.0.{name}.weight"] + tensors[f"h.0.{name}.bias"]

    def norm(name, x):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * tensors[f"{name}.weight"] + tensors[f"{name}.bias"]

    x = tensors["wte.weight"][tokens] + tensors["wpe.weight"][: len(tokens)]
    parts = np.split(dense("attn.c_attn", norm("h.0.ln_1", x)), 3 * HEADS, axis=1)
    heads = []
    for q, k, v in (parts[head::HEADS] for head in range(HEADS)):
        scores = np.where(np.tri(len(x)), q @ k.T / np.sqrt(WIDTH / HEADS), -np.inf)
        heads.append(scipy.special.softmax(scores, axis=1) @ v)
    x = x + dense("attn.c_proj", np.hstack(heads))
    h = dense("mlp.c_fc", norm("h.0.ln_2", x))
    x = x + dense("mlp.c_proj", h / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3))))
    return norm("ln_f", x) @ tensors["wte.weight"].T


def test_a_loaded_checkpoint_computes_what_numpy_does(tensors, folder):
    model, params = gpt2.load(gpt2.fetch(folder))
    predict = jax.jit(lambda tokens: model.apply({"params": params}, tokens))
    tokens = [5, 200, 17, 17, 90]
    for _ in range(3):
        tokens.append(logits_in_numpy(tensors, tokens)[-1].argmax())
    assert gpt2.continue_greedily(predict, tokens[:5], 3) == tokens[5:]
    logits = predict(np.array([tokens], np.int32))[0]
    np.testing.assert_allclose(logits, logits_in_numpy(tensors, tokens), atol=1e-4)


@pytest.fixture
def tokenizer(folder, monkeypatch):
    """The folder's tokenizer, or plain bytes where the gpt2 extra is not installed."""
    if importlib.util.find_spec("tokenizers") is None:
        plain = SimpleNamespace(
            encode=lambda s: SimpleNamespace(ids=list(s.encode())), decode=bytes
        )
        monkeypatch.setattr(gpt2, "load_tokenizer", lambda _: plain)
    return gpt2.load_tokenizer(folder)


@pytest.mark.slow
def test_quick_mode_lowers_the_perplexity_from_f32s(tensors, folder, tokenizer, quick_compiler):
    flags = ["--quick", "--model", str(folder), "--precision", "f32/f16", "--steps", "30"]
    outcome = finetune.main(flags)["f32/f16"]

    passages = np.concatenate(finetune.load_batches(tokenizer, 32)[-2:])
    logits = np.array([logits_in_numpy(tensors, passage[:-1]) for passage in passages])
    likelihoods = np.take_along_axis(scipy.special.softmax(logits, -1), passages[:, 1:, None], -1)
    assert outcome.before == pytest.approx(np.exp(-np.log(likelihoods).mean()), rel=1e-3)
    assert outcome.after < 0.97 * outcome.before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--state", "int8"], "--state needs --precision"),
        (["--steps", "0"], "from 1 up"),
        ([], "config.json"),
    ],
)
def test_bad_flags_and_an_empty_folder_are_explained(flags, message, tmp_path, capsys):
    with pytest.raises(SystemExit):
        finetune.main(["--model", str(tmp_path), *flags])
    assert message in capsys.readouterr().err


def test_another_architecture_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(ValueError, match="holds a bert model"):
        gpt2.load(tmp_path)


@pytest.mark.slow
def test_distilgpt2_keeps_the_perplexity_of_f32():
    pytest.importorskip("huggingface_hub")
    pytest.importorskip("tokenizers")
    outcomes = finetune.main([])
    f32 = outcomes.pop("f32/f32")
    assert f32.before < 100  # Chance is 50257.
    assert f32.after < 0.95 * f32.before
    for name, outcome in outcomes.items():
        assert outcome[:2] == pytest.approx(f32[:2], rel=0.01), name
