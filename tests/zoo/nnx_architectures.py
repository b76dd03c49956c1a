"""NNX models as people write them, with no thought for precision."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from tests.zoo.linen_architectures import VOCABULARY, WIDTH

CHANNELS = 16  # A layer that reads fewer stays wide.


class MixtureOfExperts(nnx.Module):
    """Each token goes to its best two of four experts. The router stays wide."""

    def __init__(self, rngs):
        self.embed = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.norm = nnx.RMSNorm(WIDTH, rngs=rngs)
        self.router = nnx.Linear(WIDTH, 4, rngs=rngs)
        self.up = nnx.Param(rngs.normal((4, WIDTH, 4 * WIDTH)) / np.sqrt(WIDTH))
        self.down = nnx.Param(rngs.normal((4, 4 * WIDTH, WIDTH)) / np.sqrt(4 * WIDTH))

    def __call__(self, tokens):
        x = self.norm(self.embed(tokens.ravel()))
        probabilities = nnx.softmax(self.router(x))
        gates, chosen = jax.lax.top_k(probabilities, 2)
        dispatch = jax.nn.one_hot(chosen, 4)
        hidden = nnx.gelu(jnp.einsum("tke,td,edh->eth", dispatch, x, self.up[...]))
        outputs = jnp.einsum("eth,ehd->etd", hidden, self.down[...])
        combine = (dispatch * gates[..., None]).sum(axis=1)
        balance = 4 * jnp.sum(dispatch.mean(axis=(0, 1)) * probabilities.mean(axis=0))
        return x + jnp.einsum("te,etd->td", combine, outputs), balance


class GraphNetwork(nnx.Module):
    """A force field: messages between atoms give an energy, and its gradient the forces."""

    def __init__(self, rngs):
        self.species = nnx.Embed(4, WIDTH, rngs=rngs)
        self.filter = nnx.Linear(16, WIDTH, rngs=rngs)
        self.update = nnx.Linear(WIDTH, WIDTH, rngs=rngs)
        self.readout = nnx.Linear(WIDTH, 2, rngs=rngs)

    def energy(self, positions):
        atoms = len(positions)
        senders, receivers = np.nonzero(1 - np.eye(atoms))
        distances = jnp.linalg.norm(positions[senders] - positions[receivers], axis=-1)
        basis = jnp.exp(-4 * (distances[:, None] - np.linspace(0, 5, 16)) ** 2)
        x = self.species(jnp.arange(atoms) % 4)
        messages = jax.ops.segment_sum(x[senders] * self.filter(basis), receivers, atoms)
        return self.readout(x + nnx.silu(self.update(messages))).sum()

    def __call__(self, signals):
        return jax.value_and_grad(self.energy)(signals[0] + 100.0)


class GRUForecaster(nnx.Module):
    def __init__(self, rngs):
        self.cell = nnx.GRUCell(CHANNELS, WIDTH, rngs=rngs)
        self.head = nnx.Linear(WIDTH, CHANNELS, rngs=rngs)

    def __call__(self, signals):
        start = jnp.zeros((len(signals), WIDTH))
        _, states = jax.lax.scan(self.cell, start, signals.swapaxes(0, 1))
        return self.head(states)


class MobileNet(nnx.Module):
    """Depthwise convolutions, BatchNorm, squeeze-and-excitation and dropout."""

    def __init__(self, rngs):
        self.expand = nnx.Conv(3, 16, (3, 3), rngs=rngs)
        self.depthwise = nnx.Conv(16, 16, (3, 3), feature_group_count=16, rngs=rngs)
        self.norm = nnx.BatchNorm(16, rngs=rngs)
        self.excite = nnx.Linear(16, 16, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.project = nnx.Conv(16, 10, (1, 1), rngs=rngs)

    def __call__(self, images):
        x = nnx.hard_swish(self.norm(self.depthwise(nnx.silu(self.expand(images)))))
        x = x * nnx.sigmoid(self.excite(x.mean(axis=(1, 2), keepdims=True)))
        return nnx.avg_pool(self.project(self.dropout(x)), (4, 4), (4, 4))


class AlibiBlock(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.qkv = nnx.LinearGeneral(WIDTH, (6, WIDTH // 2), rngs=rngs)
        self.out = nnx.LinearGeneral((2, WIDTH // 2), WIDTH, axis=(-2, -1), rngs=rngs)

    def __call__(self, x):
        distance = np.subtract.outer(np.arange(x.shape[1]), np.arange(x.shape[1]))
        bias = -np.array([0.5, 0.25])[None, :, None, None] * distance
        q, k, v = jnp.split(self.qkv(self.norm(x)), 3, axis=2)
        return x + self.out(jax.nn.dot_product_attention(q, k, v, bias, is_causal=True))


class StackedGPT(nnx.Module):
    """Layers made by `nnx.vmap` and run by `nnx.scan`, around JAX's own attention."""

    def __init__(self, rngs):
        self.embed = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        keys = jax.random.split(rngs.params(), 2)
        self.blocks = nnx.vmap(lambda key: AlibiBlock(nnx.Rngs(key)))(keys)

    def __call__(self, tokens):
        run = nnx.scan(lambda x, block: block(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return self.embed.attend(run(self.embed(tokens), self.blocks))


class StateSpaceModel(nnx.Module):
    """A gated linear recurrence whose slowest decay is too near 1 for 16 bits."""

    def __init__(self, rngs):
        self.project = nnx.Linear(CHANNELS, 3 * WIDTH, rngs=rngs)
        self.log_rate = nnx.Param(jnp.linspace(-9.0, 0.0, WIDTH))
        self.head = nnx.Linear(WIDTH, CHANNELS, rngs=rngs)

    def __call__(self, signals):
        x, step, gate = jnp.split(self.project(signals), 3, axis=-1)
        step = nnx.softplus(step)
        decay = jnp.exp(-step * jnp.exp(self.log_rate[...]))
        _, states = jax.lax.associative_scan(
            lambda a, b: (a[0] * b[0], b[0] * a[1] + b[1]), (decay, step * x), axis=1
        )
        return self.head(states * nnx.silu(gate))
