"""Linear attention and state space blocks, which multiply activations with no softmax."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np


def segsum(x):
    """`result[i, j]` is the sum of `x[j + 1 : i + 1]`, and minus infinity above the diagonal."""
    count = x.shape[-1]
    below = jnp.where(np.tri(count, k=-1, dtype=bool), x[..., None], 0)
    return jnp.where(np.tri(count, dtype=bool), jnp.cumsum(below, axis=-2), -jnp.inf)


def in_chunks(x, size):
    return x.reshape(len(x), -1, size, *x.shape[2:])


class Mamba2(nn.Module):
    """A block in the chunked form of Dao and Gu, "Transformers are SSMs" (2024), listing 1."""

    heads: int = 8
    state: int = 64
    chunk: int = 64

    @nn.compact
    def __call__(self, u):
        inner = 2 * u.shape[-1]
        mixed = inner + 2 * self.state
        projected = nn.Dense(inner + mixed + self.heads, use_bias=False, name="project")(u)
        gate, xbc, step = jnp.split(projected, [inner, inner + mixed], axis=-1)
        xbc = nn.silu(nn.Conv(mixed, (4,), padding="CAUSAL", feature_group_count=mixed)(xbc))
        x, b, c = jnp.split(xbc, [inner, inner + self.state], axis=-1)
        x = x.reshape(*u.shape[:2], self.heads, -1)
        step = nn.softplus(step + self.param("step_bias", nn.initializers.constant(-3), self.heads))
        rate = -jnp.exp(self.param("log_rate", nn.initializers.normal(1.0), self.heads))
        y = self.scan(x * step[..., None], rate * step, b, c).reshape(x.shape)
        y = y + x * self.param("skip", nn.initializers.ones, (self.heads, 1))
        y = nn.RMSNorm()(y.reshape(gate.shape) * nn.silu(gate))
        return u + nn.Dense(u.shape[-1], use_bias=False, name="out")(y)

    @nn.nowrap
    def scan(self, *sequences):
        x, a, b, c = (in_chunks(sequence, self.chunk) for sequence in sequences)
        a = a.transpose(0, 3, 1, 2)
        total = jnp.cumsum(a, axis=-1)
        within = jnp.einsum("bcln,bcsn,bhcls,bcshp->bclhp", c, b, jnp.exp(segsum(a)), x)
        states = jnp.einsum("bcln,bhcl,bclhp->bchpn", b, jnp.exp(total[..., -1:] - total), x)
        states = jnp.concatenate([jnp.zeros_like(states[:, :1]), states], axis=1)
        decays = jnp.exp(segsum(jnp.pad(total[..., -1], ((0, 0), (0, 0), (1, 0)))))
        states = jnp.einsum("bhzc,bchpn->bzhpn", decays, states)[:, :-1]
        return within + jnp.einsum("bcln,bchpn,bhcl->bclhp", c, states, jnp.exp(total))


class LinearAttention(nn.Module):
    """Katharopoulos et al. (2020): features `elu + 1`, and a normalizer. It attends both ways."""

    heads: int = 4
    chunk: int = 64

    @nn.compact
    def __call__(self, x):
        y = nn.LayerNorm()(x)
        shape = self.heads, x.shape[-1] // self.heads
        q, k, v = (nn.DenseGeneral(shape, use_bias=False, name=name)(y) for name in "qkv")
        return x + nn.Dense(x.shape[-1], name="out")(self.mix(y, q, k, v).reshape(x.shape))

    @nn.nowrap
    def mix(self, y, q, k, v):
        q, k = nn.elu(q) + 1, nn.elu(k) + 1
        summary = jnp.einsum("bshd,bshe->bhde", k, v)
        normalizer = jnp.einsum("bthd,bhd->bth", q, k.sum(axis=1)) + 1e-6
        return jnp.einsum("bthd,bhde->bthe", q, summary) / normalizer[..., None]


class CausalLinearAttention(LinearAttention):
    """Masked scores within a chunk, and a running sum of the earlier chunks' states."""

    @nn.nowrap
    def mix(self, y, q, k, v):
        q, k, v = (in_chunks(z, self.chunk) for z in (nn.elu(q) + 1, nn.elu(k) + 1, v))
        scores = jnp.tril(jnp.einsum("bcthd,bcshd->bchts", q, k))
        states = jnp.einsum("bcshd,bcshe->bchde", k, v)
        earlier = jnp.cumsum(states, axis=1) - states
        mixed = jnp.einsum("bchts,bcshe->bcthe", scores, v)
        mixed = mixed + jnp.einsum("bcthd,bchde->bcthe", q, earlier)
        keys = jnp.cumsum(k.reshape(len(k), -1, *k.shape[3:]), axis=1).reshape(k.shape)
        return mixed / ((q * keys).sum(axis=-1, keepdims=True) + 1e-6)


class Retention(LinearAttention):
    """RetNet's parallel form (Sun et al., 2023): scores under a fixed decay for each head."""

    @nn.nowrap
    def mix(self, y, q, k, v):
        distance = jnp.arange(y.shape[1])[:, None] - jnp.arange(y.shape[1])
        log_decay = jnp.log1p(-(2.0 ** (-5.0 - jnp.arange(self.heads))))[:, None, None]
        decay = jnp.exp(jnp.where(distance >= 0, distance * log_decay, -jnp.inf))
        scores = jnp.einsum("bthd,bshd->bhts", q, k * k.shape[-1] ** -0.5) * decay
        scores = scores / jnp.maximum(jnp.abs(jax.lax.stop_gradient(scores)).sum(-1)[..., None], 1)
        return nn.RMSNorm()(jnp.einsum("bhts,bshe->bthe", scores, v))


class GatedLinearAttention(LinearAttention):
    """Yang et al. (2024): a learnt decay for each feature, and a scan over chunks."""

    @nn.nowrap
    def mix(self, y, q, k, v):
        def advance(state, chunk):
            q, k, v, log_gate = chunk
            total = jnp.cumsum(log_gate, axis=1)
            q = q * jnp.exp(total) * q.shape[-1] ** -0.5
            scores = jnp.tril(jnp.einsum("bthd,bshd->bhts", q, k * jnp.exp(-total)))
            mixed = jnp.einsum("bhts,bshe->bthe", scores, v)
            mixed = mixed + jnp.einsum("bthd,bhde->bthe", q, state)
            added = jnp.einsum("bshd,bshe->bhde", k * jnp.exp(total[:, -1:] - total), v)
            return state * jnp.exp(total[:, -1])[..., None] + added, mixed

        gate = nn.DenseGeneral(k.shape[2:], name="gate_up")(nn.Dense(16, name="gate_down")(y))
        sequences = q, k, v, nn.log_sigmoid(gate) / 16
        chunks = [in_chunks(sequence, self.chunk).swapaxes(0, 1) for sequence in sequences]
        start = jnp.zeros((len(y), self.heads, k.shape[-1], v.shape[-1]))
        return nn.RMSNorm()(jax.lax.scan(advance, start, chunks)[1].swapaxes(0, 1))


MIXERS = Mamba2, LinearAttention, CausalLinearAttention, Retention, GatedLinearAttention
