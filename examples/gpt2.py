"""GPT-2 in plain Flax, with no dtype argument and no mpjax, and a reader for its checkpoints."""

import json
from pathlib import Path

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

FILES = ("config.json", "model.safetensors", "tokenizer.json")
WEIGHT_NAMES = {"wte": "embedding", "wpe": "embedding", "ln": "scale"}


class Attention(nn.Module):
    heads: int

    @nn.compact
    def __call__(self, x, mask):
        width = x.shape[-1]
        parts = jnp.split(nn.Dense(3 * width, name="c_attn")(x), 3, axis=-1)
        query, key, value = (part.reshape(*x.shape[:-1], self.heads, -1) for part in parts)
        mixed = nn.dot_product_attention(query, key, value, mask=mask)
        return nn.Dense(width, name="c_proj")(mixed.reshape(x.shape))


class Mlp(nn.Module):
    @nn.compact
    def __call__(self, x):
        hidden = nn.gelu(nn.Dense(4 * x.shape[-1], name="c_fc")(x))
        return nn.Dense(x.shape[-1], name="c_proj")(hidden)


class Block(nn.Module):
    heads: int
    epsilon: float

    @nn.compact
    def __call__(self, x, mask):
        x = x + Attention(self.heads, name="attn")(nn.LayerNorm(self.epsilon, name="ln_1")(x), mask)
        return x + Mlp(name="mlp")(nn.LayerNorm(self.epsilon, name="ln_2")(x))


class GPT2(nn.Module):
    """Fields and submodules have the names that Hugging Face's files give them."""

    vocab_size: int
    n_positions: int
    n_embd: int
    n_head: int
    n_layer: int
    layer_norm_epsilon: float

    @nn.compact
    def __call__(self, tokens):
        words = nn.Embed(self.vocab_size, self.n_embd, name="wte")
        positions = nn.Embed(self.n_positions, self.n_embd, name="wpe")
        x = words(tokens) + positions(jnp.arange(tokens.shape[-1]))
        mask = nn.make_causal_mask(tokens)
        for i in range(self.n_layer):
            x = Block(self.n_head, self.layer_norm_epsilon, name=f"h_{i}")(x, mask)
        return words.attend(nn.LayerNorm(self.layer_norm_epsilon, name="ln_f")(x))


def fetch(name):
    """The folder that holds `FILES`: `name` itself, or a download from Hugging Face."""
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import hf_hub_download

    paths = [Path(hf_hub_download(name, file)) for file in FILES]
    return paths[0].parent


def load(folder):
    """The model, and its parameters as NumPy arrays."""
    from safetensors.numpy import load_file

    config = json.loads((folder / "config.json").read_text())
    if config.get("model_type") != "gpt2":
        raise ValueError(f"{folder} holds a {config.get('model_type')} model, not a gpt2 one.")
    sizes = ("vocab_size", "n_positions", "n_embd", "n_head", "n_layer", "layer_norm_epsilon")
    params = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        *path, leaf = name.removeprefix("transformer.").replace("h.", "h_").split(".")
        if path[-1] == "attn":  # The causal mask, which is no parameter.
            continue
        if leaf == "weight":
            leaf = WEIGHT_NAMES.get(path[-1].partition("_")[0], "kernel")
        params[*path, leaf] = tensor
    return GPT2(**{size: config[size] for size in sizes}), traverse_util.unflatten_dict(params)


def load_tokenizer(folder):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # New in 1.0.


def continue_greedily(predict, prompt, count):
    """The `count` likeliest next tokens, one by one. `predict` maps tokens to logits."""
    tokens = np.array([[*prompt, *[0] * count]], np.int32)  # One shape, so one compilation.
    for position in range(len(prompt), tokens.shape[1]):
        tokens[0, position] = np.asarray(predict(tokens))[0, position - 1].argmax()
    return tokens[0, len(prompt) :].tolist()
