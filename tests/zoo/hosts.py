"""Modules whose whole call is a function that a test hands them."""

from collections.abc import Callable

import flax.linen as nn
from flax import nnx


class Model(nn.Module):
    """`fn(*args)`, which may make layers of its own."""

    fn: Callable

    @nn.compact
    def __call__(self, *args):
        return self.fn(*args)


class Scoped(nn.Module):
    """`fn(module, *args)`, which may also make parameters and variables."""

    fn: Callable

    @nn.compact
    def __call__(self, *args):
        return self.fn(self, *args)


def weighted(fn, shape):
    """A linen module that calls `fn(w, *args)` with its one parameter, `w`."""
    initializer = nn.initializers.normal()
    return Scoped(lambda module, *args: fn(module.param("w", initializer, shape), *args))


class NnxWeighted(nnx.Module):
    """`fn(w, *args)` with its one parameter."""

    def __init__(self, fn, w):
        self.fn, self.w = fn, nnx.Param(w)

    def __call__(self, *args):
        return self.fn(self.w[...], *args)
