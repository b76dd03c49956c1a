"""Tiny linen models with named parts, for tests of paths, rules and methods."""

import flax.linen as nn


class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        gate = nn.softmax(nn.Dense(16, name="router")(x))
        return x + nn.Dense(16, name="mlp")(x * gate)


class Stack(nn.Module):
    block: type = Block

    @nn.compact
    def __call__(self, x):
        for index in range(2):
            x = self.block(name=f"blocks_{index}")(x)
        return nn.Dense(3, name="head")(x)


class Autoencoder(nn.Module):
    """Has a matmul of its own in each method, beside its submodules'."""

    def setup(self):
        self.encoder = Block()
        self.decoders = [nn.Dense(16), nn.Dense(16)]
        self.basis = self.param("basis", nn.initializers.orthogonal(), (16, 16))

    def encode(self, x):
        return self.encoder(x) @ self.basis

    def decode(self, z):
        return self.decoders[1](self.decoders[0](z @ self.basis.T))

    def get_encoder(self):
        return self.encoder

    def __call__(self, x):
        return self.decode(self.encode(x))


class Noisy(nn.Module):
    @nn.compact
    def __call__(self, x, train=True):
        x = nn.BatchNorm(use_running_average=not train, momentum=0.99)(nn.Dense(16)(x))
        self.sow("intermediates", "normalised", x)
        return nn.Dense(16)(nn.Dropout(0.5, deterministic=not train)(x))


class Step(nn.Module):
    @nn.compact
    def __call__(self, carry, _):
        return nn.tanh(nn.Dense(16)(carry)), None
