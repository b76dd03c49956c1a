"""The benchmarks' linen models, and the sizes at which they run.

With no `dtype` each is a plain f32 model. With one it is the hand-tuned version: the dtype goes
to every layer, and parameters stay f32.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp


class Model(nn.Module):
    """The two settings by which a model is tuned by hand."""

    _: dataclasses.KW_ONLY
    dtype: Any = None
    dot_general_cls: Any = None  # `nn.Fp8DirectDotGeneralOp` gives Flax's fp8 layers.

    def dense(self, features: int, **options: Any) -> nn.Dense:
        return nn.Dense(features, dtype=self.dtype, dot_general_cls=self.dot_general_cls, **options)


class MLP(Model):
    width: int
    depth: int
    classes: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for _ in range(self.depth):
            x = nn.relu(self.dense(self.width)(x))
        return self.dense(self.classes)(x)


class CNN(Model):
    channels: Sequence[int]
    classes: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for channels in self.channels:
            x = nn.relu(nn.Conv(channels, (3, 3), dtype=self.dtype)(x))
            x = nn.avg_pool(x, (2, 2), strides=(2, 2))
        x = nn.relu(self.dense(256)(x.reshape(len(x), -1)))
        return self.dense(self.classes)(x)


class ResNet(Model):
    """Bottleneck blocks with BatchNorm: `stages=(3, 4, 6, 3)` at width 64 is ResNet-50."""

    width: int
    stages: Sequence[int]
    classes: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.relu(self.conv_and_norm(x, self.width, size=7, stride=2))
        x = nn.max_pool(x, (3, 3), strides=(2, 2), padding="SAME")
        for stage, blocks in enumerate(self.stages):
            for block in range(blocks):
                stride = 2 if stage > 0 and block == 0 else 1
                x = self.bottleneck(x, self.width * 2**stage, stride)
        return self.dense(self.classes)(x.mean(axis=(1, 2)))

    def bottleneck(self, x: jax.Array, width: int, stride: int) -> jax.Array:
        y = nn.relu(self.conv_and_norm(x, width))
        y = nn.relu(self.conv_and_norm(y, width, size=3, stride=stride))
        y = self.conv_and_norm(y, 4 * width)
        if x.shape != y.shape:
            x = self.conv_and_norm(x, 4 * width, stride=stride)
        return nn.relu(x + y)

    def conv_and_norm(self, x: jax.Array, width: int, size: int = 1, stride: int = 1) -> jax.Array:
        x = nn.Conv(width, (size, size), stride, use_bias=False, dtype=self.dtype)(x)
        return nn.BatchNorm(use_running_average=False, momentum=0.9, dtype=self.dtype)(x)


class AttentionModel(Model):
    width: int
    heads: int
    depth: int
    classes: int
    kernel: str | None = None  # The expert's: an `implementation` of JAX's own attention.
    returns_head: bool = False  # For the expert's chunked loss: the head's input and weights.
    is_causal = True

    def head(self, x: jax.Array, **options: Any) -> Any:
        layer = self.dense(self.classes, **options)
        if not self.returns_head or self.is_initializing():
            return layer(x)
        return x, layer.variables["params"]

    def block(self, x: jax.Array, mask: jax.Array | None) -> jax.Array:
        """A pre-norm layer of a transformer, from stock layers."""
        norm = functools.partial(nn.LayerNorm, dtype=self.dtype)
        attention = nn.MultiHeadDotProductAttention(
            self.heads,
            dtype=self.dtype,
            attention_fn=functools.partial(fused_attention, self.kernel, self.is_causal)
            if self.kernel
            else nn.dot_product_attention,
            qkv_dot_general_cls=self.dot_general_cls,
            out_dot_general_cls=self.dot_general_cls,
        )
        x = x + attention(norm()(x), mask=mask)
        hidden = nn.gelu(self.dense(4 * self.width)(norm()(x)))
        return x + self.dense(self.width)(hidden)


def fused_attention(
    kernel: Any,
    is_causal: bool,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    mask: Any = None,
) -> jax.Array:
    """The expert's call. It says that a mask is causal, and pads to cuDNN's even lengths."""
    options = {"is_causal": is_causal, "mask": None if is_causal or mask is None else mask > 0}
    length, arrays = query.shape[1], [query, key, value]
    if length % 2:
        arrays = [jnp.pad(x, ((0, 0), (0, 1), (0, 0), (0, 0))) for x in arrays]
        options["key_value_seq_lengths"] = jnp.full(len(key), length, jnp.int32)
    return jax.nn.dot_product_attention(*arrays, **options, implementation=kernel)[:, :length]


class Transformer(AttentionModel):
    """A pre-norm causal language model from stock layers."""

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        mask = nn.make_causal_mask(tokens)
        x = nn.Embed(self.classes, self.width, dtype=self.dtype)(tokens)
        for _ in range(self.depth):
            x = self.block(x, mask)
        return self.head(nn.LayerNorm(dtype=self.dtype)(x))


class Encoder(AttentionModel):
    """In the style of BERT: it attends both ways, and token 0 is padding."""

    is_causal = False

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        mask = nn.make_attention_mask(tokens > 0, tokens > 0)
        x = nn.Embed(self.classes, self.width, dtype=self.dtype)(tokens)
        for _ in range(self.depth):
            x = self.block(x, mask)
        return self.head(nn.LayerNorm(dtype=self.dtype)(x))


class ViT(AttentionModel):
    """Patches of 16 x 16, and a class token."""

    is_causal = False

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        x = nn.Conv(self.width, (16, 16), 16, dtype=self.dtype)(images)
        x = jnp.pad(x.reshape(len(x), -1, self.width), ((0, 0), (1, 0), (0, 0)))
        x = x + self.param("positions", nn.initializers.normal(), x.shape[1:]).astype(x.dtype)
        for _ in range(self.depth):
            x = self.block(x, None)
        return self.dense(self.classes)(nn.LayerNorm(dtype=self.dtype)(x[:, 0]))


class Mixture(Model):
    """Gated MLPs, of which a router sends each token to two."""

    experts: int
    hidden: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        rows = x.reshape(-1, x.shape[-1])
        shares, picks = jax.lax.top_k(nn.softmax(nn.Dense(self.experts, use_bias=False)(rows)), 2)
        by_expert = jnp.argsort(picks, axis=None)
        counts = jnp.zeros(self.experts, jnp.int32).at[picks].add(1)
        initializer = nn.initializers.lecun_normal(batch_axis=0)

        def dense(name: str, y: jax.Array, features: int) -> jax.Array:
            stack = self.param(name, initializer, (self.experts, y.shape[1], features))
            return jax.lax.ragged_dot(y, stack.astype(y.dtype), counts)

        y = rows[by_expert // 2]
        y = nn.silu(dense("gate", y, self.hidden)) * dense("up", y, self.hidden)
        y = dense("down", y, x.shape[-1])[jnp.argsort(by_expert)].reshape(*shares.shape, -1)
        return (shares[..., None] * y).sum(1).astype(x.dtype).reshape(x.shape)


class Decoder(AttentionModel):
    """A language model with rotary positions, RMSNorm and a gated MLP."""

    key_heads: int | None = None  # For grouped queries, through JAX's own attention.
    hidden: int | None = None
    experts: int = 0
    sharding: Any = None  # That of the activations.

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.placed(nn.Embed(self.classes, self.width, dtype=self.dtype)(tokens))
        x = self.layers(x, nn.make_causal_mask(tokens))
        return self.head(self.placed(nn.RMSNorm(dtype=self.dtype)(x)), use_bias=False)

    @nn.nowrap
    def placed(self, x: jax.Array) -> jax.Array:
        return jax.lax.with_sharding_constraint(x, self.sharding) if self.sharding else x

    @nn.nowrap
    def layers(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        for _ in range(self.depth):
            x = self.layer(x, mask)
        return x

    @nn.nowrap
    def layer(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        def dense(features: int, y: jax.Array) -> jax.Array:
            return self.placed(self.dense(features, use_bias=False)(self.placed(y)))

        norm = functools.partial(nn.RMSNorm, dtype=self.dtype)
        size, hidden = self.width // self.heads, self.hidden or 3 * self.width
        y = norm()(x)
        q, k, v = (
            dense(heads * size, y).reshape(*x.shape[:2], heads, size)
            for heads in (self.heads, *[self.key_heads or self.heads] * 2)
        )
        if self.kernel or self.key_heads:
            y = fused_attention(self.kernel, True, rotate(q), rotate(k), v)
        else:
            y = nn.dot_product_attention(rotate(q), rotate(k), v, mask=mask, dtype=self.dtype)
        x = x + dense(self.width, y.reshape(x.shape))
        y = norm()(x)
        if self.experts:
            return x + Mixture(self.experts, hidden, dtype=self.dtype)(y)
        return x + dense(self.width, nn.silu(dense(hidden, y)) * dense(hidden, y))


class DecoderLayer(Decoder):
    @nn.compact
    def __call__(self, x: jax.Array, mask: jax.Array) -> tuple[jax.Array, None]:
        return self.layer(x, mask), None


class ScannedDecoder(Decoder):
    """The decoder as large models are written: one checkpointed layer, scanned over a stack."""

    is_checkpointed: bool = True
    policy: Any = None  # The checkpoint's.

    @nn.nowrap
    def layers(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        checkpointed = nn.remat(DecoderLayer, prevent_cse=False, policy=self.policy)
        stack = nn.scan(
            checkpointed if self.is_checkpointed else DecoderLayer,
            variable_axes={True: 0},
            split_rngs={"params": True},
            in_axes=nn.broadcast,
            length=self.depth,
        )
        names = {field.name for field in dataclasses.fields(DecoderLayer)} - {"parent", "name"}
        return stack(**{name: getattr(self, name) for name in names})(x, mask)[0]


def rotate(x: jax.Array) -> jax.Array:
    """Rotary positions on (batch, length, heads, size): computed in f32, then cast back."""
    length, half = x.shape[1], x.shape[-1] // 2
    angles = jnp.arange(length)[:, None, None] * 10_000.0 ** (-jnp.arange(half) / half)
    sin, cos = jnp.sin(angles), jnp.cos(angles)
    a, b = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)


@dataclasses.dataclass(frozen=True)
class Workload:
    """An f32 model and the shape of its batch."""

    model: Any
    shape: tuple[int, ...]
    clips: bool = False  # Whether the optimizer first clips the gradients' global norm.

    def batch(self, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Random inputs and labels."""
        input_key, label_key = jax.random.split(key)
        classes = functools.partial(jax.random.randint, minval=0, maxval=self.model.classes)
        if isinstance(self.model, Transformer | Decoder | Encoder):
            return classes(input_key, self.shape), classes(label_key, self.shape)
        return jax.random.normal(input_key, self.shape), classes(label_key, self.shape[:1])


WORKLOADS = {
    "tiny": {
        "transformer": Workload(Transformer(64, 2, 1, 64), (2, 32)),
        "decoder": Workload(Decoder(64, 2, 1, 64), (2, 32)),
        "scanned": Workload(ScannedDecoder(64, 2, 2, 64), (2, 32)),
        "experts": Workload(Decoder(64, 2, 1, 64, experts=4), (2, 32)),
        "long": Workload(Transformer(64, 2, 1, 64), (1, 256)),
        "encoder": Workload(Encoder(64, 2, 1, 64), (2, 32)),
        "vit": Workload(ViT(64, 2, 1, 10), (2, 96, 96, 3)),
        "mlp": Workload(MLP(64, 1, 64), (64, 64)),
        "cnn": Workload(CNN((8,), 10), (4, 8, 8, 3)),
        "resnet": Workload(ResNet(8, (1,), 10), (4, 16, 16, 3)),
    },
    "cpu": {
        "transformer": Workload(Transformer(512, 8, 2, 2048), (8, 128)),
        "decoder": Workload(Decoder(512, 8, 2, 2048), (8, 128)),
        "scanned": Workload(ScannedDecoder(512, 8, 4, 2048), (8, 128)),
        "experts": Workload(Decoder(256, 4, 2, 2048, hidden=512, experts=32), (8, 256)),
        "long": Workload(Transformer(256, 4, 2, 2048), (2, 2048)),
        "encoder": Workload(Encoder(256, 4, 2, 2048), (4, 512)),
        "vit": Workload(ViT(384, 6, 2, 1000), (8, 224, 224, 3)),
        "mlp": Workload(MLP(1024, 4, 1024), (1024, 1024)),
        "cnn": Workload(CNN((32, 64, 128), 10), (64, 32, 32, 3)),
        "resnet": Workload(ResNet(16, (1, 1, 1), 10), (16, 64, 64, 3)),
    },
    "accelerator": {
        "transformer": Workload(Transformer(1024, 16, 4, 8192), (8, 1024)),
        "decoder": Workload(Decoder(1024, 16, 4, 8192), (8, 1024)),
        "scanned": Workload(ScannedDecoder(1024, 16, 12, 8192), (8, 1024)),
        "experts": Workload(Decoder(1024, 16, 4, 8192, hidden=512, experts=32), (8, 1024)),
        "long": Workload(Transformer(768, 12, 4, 50304), (4, 2048)),
        "encoder": Workload(Encoder(768, 12, 4, 8192), (16, 512)),
        "vit": Workload(ViT(768, 12, 4, 1000), (64, 224, 224, 3)),
        "mlp": Workload(MLP(4096, 4, 4096), (8192, 4096)),
        "cnn": Workload(CNN((64, 128, 256), 1000), (256, 64, 64, 3)),
        "resnet": Workload(ResNet(64, (2, 2, 2, 2), 1000), (128, 224, 224, 3)),
    },
}
SHARDED = Workload(Transformer(512, 8, 2, 4096), (32, 512))
