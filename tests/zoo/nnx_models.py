"""Tiny NNX models with named parts, for tests of paths, rules and methods."""

from flax import nnx


def linear(rngs, features=16):
    return nnx.Linear(16, features, rngs=rngs)


class Block(nnx.Module):
    def __init__(self, rngs):
        self.router = linear(rngs)
        self.mlp = linear(rngs)

    def __call__(self, x):
        return x + self.mlp(x * nnx.softmax(self.router(x)))


class Stack(nnx.Module):
    def __init__(self, rngs, block=Block):
        self.blocks = nnx.List([block(rngs), block(rngs)])
        self.head = linear(rngs, 3)

    def features(self, x):
        for block in self.blocks:
            x = block(x)
        return x

    def get_head(self):
        return self.head

    def __call__(self, x):
        return self.features(x) @ self.head.kernel[...] + self.head.bias[...]


class Noisy(nnx.Module):
    def __init__(self, rngs):
        self.linear = linear(rngs)
        self.norm = nnx.BatchNorm(16, momentum=0.99, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x, rngs=None):
        return self.dropout(self.norm(self.linear(x)), rngs=rngs)


def abstract(build):
    """Builds a model without computing its weights."""
    return nnx.eval_shape(lambda: build(nnx.Rngs(0)))


def concrete(build):
    return build(nnx.Rngs(0))
