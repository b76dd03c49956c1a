"""Small models of each layout, and what a step keeps of them."""

import flax.linen as nn
import jax
import jax.numpy as jnp

import mpjax
from tests.autocast.checks import normal, strict

KEY = jax.random.key(0)


class Block(nn.Module):
    norm: type = nn.LayerNorm

    @nn.compact
    def __call__(self, x, _=None):
        hidden = nn.Dense(128)(self.norm()(x))
        return x + nn.Dense(x.shape[-1])(nn.gelu(hidden)), None


class Gated(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        y = nn.RMSNorm()(x)
        return x + nn.Dense(x.shape[-1])(nn.silu(nn.Dense(128)(y)) * nn.Dense(128)(y)), None


class Attending(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        return Block()(x + nn.MultiHeadAttention(2)(nn.LayerNorm()(x)))


class Rectified(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        return nn.relu(nn.Dense(x.shape[-1])(x)), None


class Convolving(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        y = nn.BatchNorm(use_running_average=False)(nn.Conv(x.shape[-1], (3,), use_bias=False)(x))
        return x + nn.Conv(x.shape[-1], (3,))(nn.relu(y)), None


class Stack(nn.Module):
    block: type
    is_scanned: bool = False

    @nn.compact
    def __call__(self, x):
        x = nn.Dense(64)(x)
        if self.is_scanned:
            axes = {"variable_axes": {True: 0}, "split_rngs": {"params": True}}
            x, _ = nn.scan(self.block, length=3, **axes)()(x, None)
        else:
            for _ in range(2):
                x, _ = self.block()(x, None)
        return nn.Dense(16)(x)


MODELS = {
    "gelu": Stack(Block),
    "gated": Stack(Gated),
    "attention": Stack(Attending),
    "relu": Stack(Rectified),
    "conv": Stack(Convolving),
    "scanned": Stack(Block, True),
    "checkpointed": Stack(nn.remat(Block)),
    "scanned and checkpointed": Stack(nn.remat(Gated), True),
}
X = normal(8, 128, 64, seed=1)
TARGET = normal(8, 128, 16, seed=2)


def loss_of(model, policy, variables):
    wrapped = mpjax.wrap(model, policy) if policy else model

    def loss(params, x):
        result, _ = wrapped.apply({**variables, "params": params}, x, mutable="batch_stats")
        return jnp.mean((result - TARGET) ** 2)

    return loss


def step(model, policy, variables, x=X):
    return strict(jax.value_and_grad(loss_of(model, policy, variables)))(variables["params"], x)


def saved_bytes(model, policy, variables):
    """Of what grows with the batch. The input is held anyway."""
    loss = loss_of(model, policy, variables)
    kept = jax.eval_shape(lambda p: jax.vjp(lambda p: loss(p, X), p)[1], variables["params"])
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(kept) if X.shape[0] in x.shape)
