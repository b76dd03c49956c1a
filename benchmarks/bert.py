"""A BERT encoder in plain Flax, and a reader for its Hugging Face checkpoints."""

import json
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util
from safetensors.numpy import load_file


class Layer(nn.Module):
    heads: int
    hidden: int
    epsilon: float

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        width = x.shape[-1]
        query, key, value = (
            nn.Dense(width, name=f"attention_self_{name}")(x).reshape(*x.shape[:-1], self.heads, -1)
            for name in ("query", "key", "value")
        )
        mixed = nn.dot_product_attention(query, key, value).reshape(x.shape)
        x += nn.Dense(width, name="attention_output_dense")(mixed)
        x = nn.LayerNorm(self.epsilon, name="attention_output_LayerNorm")(x)
        hidden = nn.gelu(nn.Dense(self.hidden, name="intermediate_dense")(x), approximate=False)
        x += nn.Dense(width, name="output_dense")(hidden)
        return nn.LayerNorm(self.epsilon, name="output_LayerNorm")(x)


class Bert(nn.Module):
    """Gives each token's features, for passages of one segment and with no padding."""

    vocab_size: int
    max_position_embeddings: int
    type_vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_hidden_layers: int
    layer_norm_eps: float

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        tables = {
            "word": (self.vocab_size, tokens),
            "position": (self.max_position_embeddings, jnp.arange(tokens.shape[-1])),
            "token_type": (self.type_vocab_size, jnp.zeros_like(tokens)),
        }
        x = sum(
            nn.Embed(rows, self.hidden_size, name=f"{name}_embeddings")(indices)
            for name, (rows, indices) in tables.items()
        )
        x = nn.LayerNorm(self.layer_norm_eps, name="LayerNorm")(x)
        sizes = self.num_attention_heads, self.intermediate_size, self.layer_norm_eps
        for i in range(self.num_hidden_layers):
            x = Layer(*sizes, name=f"layer_{i}")(x)
        return x


def load(folder: Path) -> tuple[Bert, Any]:
    """The model, and its parameters as NumPy arrays."""
    config = json.loads((folder / "config.json").read_text())
    if (config.get("model_type"), config.get("hidden_act")) != ("bert", "gelu"):
        raise ValueError(f"{folder} holds no BERT with GELU. Try all-MiniLM-L6-v2.")
    params = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        part, *path, leaf = name.split(".")
        if part not in ("embeddings", "encoder") or not path:  # The pooler, and position ids.
            continue
        if part == "encoder":
            path = ["_".join(path[:2]), "_".join(path[2:])]
        if leaf == "weight" and part == "encoder" and tensor.ndim == 2:
            leaf, tensor = "kernel", tensor.T
        elif leaf == "weight":
            leaf = "embedding" if tensor.ndim == 2 else "scale"
        params[*path, leaf] = tensor
    model = Bert(**{size: config[size] for size in Bert.__annotations__ if size in config})
    return model, traverse_util.unflatten_dict(params)
