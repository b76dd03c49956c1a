"""Linen models as people write them: NumPy tables and scalars, f32 masks, norms by hand."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

WIDTH = 32
VOCABULARY = 50


def sinusoids(positions, width=WIDTH):
    angles = positions[:, None] * np.exp(-np.log(10_000) * np.arange(0, width, 2) / width)
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)


class ResNet(nn.Module):
    @nn.compact
    def __call__(self, images):
        def conv_and_norm(x, stride=1):
            x = nn.Conv(16, (3, 3), stride, use_bias=False)(x)
            return nn.BatchNorm(use_running_average=False)(x)

        x = (images - np.array([0.485, 0.456, 0.406])) / np.array([0.229, 0.224, 0.225])
        x = nn.max_pool(nn.relu(conv_and_norm(x)), (2, 2), (2, 2))
        x = nn.relu(x + conv_and_norm(nn.relu(conv_and_norm(x))))
        return nn.Dense(10)(x.mean(axis=(1, 2)))


class VisionTransformer(nn.Module):
    @nn.compact
    def __call__(self, images):
        x = nn.Conv(WIDTH, (4, 4), strides=4)(images).reshape(len(images), -1, WIDTH)
        summary = self.param("summary", nn.initializers.normal(1.0), (1, 1, WIDTH))
        x = jnp.concatenate([jnp.tile(summary, (len(x), 1, 1)), x], axis=1)
        x = nn.Dropout(0.1, deterministic=False)(x + sinusoids(np.arange(x.shape[1])))
        q, k, v = jnp.split(nn.Dense(3 * WIDTH)(nn.LayerNorm()(x)), 3, axis=-1)
        x = x + nn.Dense(WIDTH)(nn.softmax(q @ k.mT / np.sqrt(WIDTH)) @ v)
        x = x + nn.Dense(WIDTH)(nn.gelu(nn.Dense(2 * WIDTH)(nn.LayerNorm()(x)), approximate=False))
        return nn.Dense(10)(x[:, 0])


class RMSNorm(nn.Module):
    @nn.compact
    def __call__(self, x):
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])
        return scale * x / jnp.sqrt(jnp.mean(x**2, axis=-1, keepdims=True) + 1e-8)


class RotaryBlock(nn.Module):
    @nn.compact
    def __call__(self, x, angles):
        def rotate(y):
            halves = jnp.concatenate([-y[..., WIDTH // 2 :], y[..., : WIDTH // 2]], axis=-1)
            return y * jnp.cos(angles) + halves * jnp.sin(angles)

        q, k, v = jnp.split(nn.Dense(3 * WIDTH, use_bias=False)(RMSNorm()(x)), 3, axis=-1)
        scores = jnp.einsum("bqd,bkd->bqk", rotate(q), rotate(k)) * np.float32(WIDTH**-0.5)
        scores = jnp.where(np.tri(x.shape[1], dtype=bool), scores, jnp.finfo(jnp.float32).min)
        x = x + nn.Dense(WIDTH, use_bias=False)(nn.softmax(scores) @ v)
        gate, value = jnp.split(nn.Dense(4 * WIDTH, use_bias=False)(RMSNorm()(x)), 2, axis=-1)
        return x + nn.Dense(WIDTH, use_bias=False)(nn.silu(gate) * value), None


class RotaryDecoder(nn.Module):
    """Scanned, rematerialised layers and tied embeddings, far into a long document."""

    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(VOCABULARY, WIDTH)
        frequencies = 10_000.0 ** -(jnp.arange(0, WIDTH, 2) / WIDTH)
        angles = jnp.einsum("t,f->tf", 8000.0 + jnp.arange(tokens.shape[1]), frequencies)
        layers = nn.scan(
            nn.remat(RotaryBlock),
            variable_axes={"params": 0},
            split_rngs={"params": True},
            in_axes=nn.broadcast,
            length=2,
        )
        x, _ = layers()(embed(tokens) * np.sqrt(WIDTH), jnp.tile(angles, 2))
        return embed.attend(RMSNorm()(x))


class MaskedAttention(nn.Module):
    @nn.compact
    def __call__(self, x, memory, mask):
        keys, values = jnp.split(nn.Dense(2 * WIDTH)(memory), 2, axis=-1)
        scores = nn.Dense(WIDTH)(x) @ keys.mT / np.sqrt(WIDTH) + (1 - mask[:, None]) * -1e9
        weights = jnp.exp(scores - scores.max(axis=-1, keepdims=True))
        return weights / weights.sum(axis=-1, keepdims=True) @ values


class Translator(nn.Module):
    """An encoder, and a decoder that takes one token at a time through its cache."""

    def setup(self):
        self.embed = nn.Embed(VOCABULARY, WIDTH)
        self.encoder = MaskedAttention()
        self.cached = nn.MultiHeadDotProductAttention(2, decode=True)
        self.cross = MaskedAttention()
        self.head = nn.Dense(VOCABULARY)

    def __call__(self, tokens):
        lengths = jnp.arange(len(tokens))[:, None] * 2  # The first sentence is all padding.
        mask = (jnp.arange(tokens.shape[1]) < lengths).astype(jnp.float32)
        x = self.embed(tokens) + sinusoids(jnp.arange(tokens.shape[1]))
        memory = x + self.encoder(x, x, mask)
        if self.is_initializing():
            return self.decode(x[:, :2], memory, mask)  # Sizes the cache.
        return [self.decode(x[:, t : t + 1], memory, mask) for t in range(2)]

    def decode(self, y, memory, mask):
        y = y + self.cached(y)
        return self.head(y + self.cross(y, memory, mask))


class LSTMTagger(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(VOCABULARY, WIDTH)(tokens)
        return nn.Dense(10)(nn.RNN(nn.OptimizedLSTMCell(WIDTH))(x))


class UNet(nn.Module):
    """A diffusion model's denoiser."""

    @nn.compact
    def __call__(self, images):
        time = nn.Dense(16)(sinusoids(jnp.linspace(1, 999, len(images))))
        skip = nn.Conv(16, (3, 3))(images)
        x = nn.Conv(16, (3, 3), strides=2)(nn.silu(nn.GroupNorm(4)(skip))) + time[:, None, None]
        learnt = nn.ConvTranspose(16, (2, 2), strides=(2, 2))(nn.silu(x))
        resized = jax.image.resize(x, skip.shape, "bilinear")
        return nn.Conv(3, (3, 3))(jnp.concatenate([learnt + resized, skip / np.sqrt(2)], axis=-1))


class VAE(nn.Module):
    @nn.compact
    def __call__(self, images):
        pixels = images.reshape(len(images), -1)
        mean, log_variance = jnp.split(nn.Dense(32)(nn.softplus(nn.Dense(WIDTH)(pixels))), 2, -1)
        z = mean + jnp.exp(0.5 * log_variance) * jax.random.normal(self.make_rng(), mean.shape)
        divergence = -0.5 * jnp.sum(1 + log_variance - mean**2 - jnp.exp(log_variance), axis=-1)
        return nn.sigmoid(nn.Dense(pixels.shape[1])(nn.tanh(nn.Dense(WIDTH)(z)))), divergence


class FourierOperator(nn.Module):
    @nn.compact
    def __call__(self, signals):
        grid = np.linspace(0, 1, signals.shape[1])[:, None] * np.ones((len(signals), 1, 1))
        x = nn.Dense(WIDTH)(jnp.concatenate([signals, grid], axis=-1))
        real, imaginary = self.param("modes", nn.initializers.normal(0.1), (2, 4, WIDTH, WIDTH))
        modes = jnp.einsum("bmi,mio->bmo", jnp.fft.rfft(x, axis=1)[:, :4], real + 1j * imaginary)
        x = nn.gelu(jnp.fft.irfft(modes, x.shape[1], axis=1) + nn.Dense(WIDTH)(x))
        return nn.Dense(2)(x)


class SpectralCritic(nn.Module):
    """A GAN's critic, whose weights are divided by their largest singular value."""

    @nn.compact
    def __call__(self, images):
        x = images
        for features in (64, 128):
            x = nn.SpectralNorm(nn.Conv(features, (4, 4), 2))(x, update_stats=True)
            x = nn.leaky_relu(x, 0.2)
        x = nn.SpectralNorm(nn.Dense(256))(x.reshape(len(x), -1), update_stats=True)
        return nn.SpectralNorm(nn.Dense(1))(nn.leaky_relu(x, 0.2), update_stats=True)
