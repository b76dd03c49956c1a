"""Llama in plain Flax, with scan and remat and no mpjax, and a reader and writer of its files."""

import dataclasses
import functools
import json
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np


@dataclasses.dataclass(frozen=True)
class Config:
    """Fields and submodules have the names that Hugging Face's files give them."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    rms_norm_eps: float
    rope_theta: float


def rotate(x, theta):
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * theta ** (-jnp.arange(half) / half)
    a, b, cos, sin = x[..., :half], x[..., half:], jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)


class Layer(nn.Module):
    config: Config
    dense: Callable[..., nn.Module]

    @nn.compact
    def __call__(self, x, _):
        c, dense = self.config, functools.partial(self.dense, use_bias=False)
        size = c.hidden_size // c.num_attention_heads

        def heads(h, count, name):
            return dense(count * size, name=name)(h).reshape(*x.shape[:2], count, size)

        h = nn.RMSNorm(c.rms_norm_eps, name="input_layernorm")(x)
        query = rotate(heads(h, c.num_attention_heads, "q_proj"), c.rope_theta)
        key = rotate(heads(h, c.num_key_value_heads, "k_proj"), c.rope_theta)
        value = heads(h, c.num_key_value_heads, "v_proj")
        h = jax.nn.dot_product_attention(query, key, value, is_causal=True)
        x = x + dense(c.hidden_size, name="o_proj")(h.reshape(x.shape))

        h = nn.RMSNorm(c.rms_norm_eps, name="post_attention_layernorm")(x)
        gate = nn.silu(dense(c.intermediate_size, name="gate_proj")(h))
        h = gate * dense(c.intermediate_size, name="up_proj")(h)
        return x + dense(c.hidden_size, name="down_proj")(h), None


class Llama(nn.Module):
    config: Config
    dense: Callable[..., nn.Module] = nn.Dense

    @nn.compact
    def __call__(self, tokens):
        c = self.config
        layers = nn.scan(
            nn.remat(Layer, prevent_cse=False),
            variable_axes={"params": 0},
            split_rngs={"params": True},
            length=c.num_hidden_layers,
        )
        words = nn.Embed(c.vocab_size, c.hidden_size, name="embed_tokens")
        x, _ = layers(c, self.dense, name="layers")(words(tokens), None)
        return words.attend(nn.RMSNorm(c.rms_norm_eps, name="norm")(x))


def load(folder):
    """The model, and its parameters as NumPy arrays in the file's dtype."""
    from safetensors.numpy import load_file

    config = json.loads((folder / "config.json").read_text())
    if config.get("model_type") != "llama":
        raise ValueError(f"{folder} holds a {config.get('model_type')} model, not a llama one.")
    extras = any(config.get(key) for key in ("rope_scaling", "attention_bias", "mlp_bias"))
    if extras or not config.get("tie_word_embeddings"):
        raise ValueError("This Llama has a tied head, no biases and no rope_scaling, as SmolLM2.")
    sizes = Config(**{field.name: config[field.name] for field in dataclasses.fields(Config)})
    tensors = load_file(folder / "model.safetensors")

    layers = {}
    for first in [name for name in tensors if name.startswith("model.layers.0.")]:
        names = (first.replace(".0.", f".{i}.") for i in range(sizes.num_hidden_layers))
        stack = np.stack([tensors.pop(name).T for name in names])
        layers[first.split(".")[-2]] = {"kernel" if stack.ndim == 3 else "scale": stack}
    return Llama(sizes), {
        "embed_tokens": {"embedding": tensors["model.embed_tokens.weight"]},
        "layers": layers,
        "norm": {"scale": tensors["model.norm.weight"]},
    }


def save(params, folder):
    """Writes `model.safetensors`, with the names and layout that `load` read."""
    from safetensors.numpy import save_file

    tensors = {
        "model.embed_tokens.weight": params["embed_tokens"]["embedding"],
        "model.norm.weight": params["norm"]["scale"],
    }
    for name, layer in params["layers"].items():
        (stack,) = layer.values()
        block = "" if "norm" in name else "self_attn." if name[1:] == "_proj" else "mlp."
        for i, value in enumerate(stack):
            tensors[f"model.layers.{i}.{block}{name}.weight"] = np.ascontiguousarray(value.T)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
