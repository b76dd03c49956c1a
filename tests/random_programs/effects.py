"""Refs and callbacks around a layer. None changes a value, so the reference leaves them out.

What they see is compared with what they see in the plain program, compiled by JAX alone.
"""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# Rounding may move a sum of magnitudes far, but not by half of the loss scale's exponent.
FACTOR = 16

_logs = []


class Log:
    """How often each effect has run, and the sum of the magnitudes that it saw.

    Attributes:
        order: A hash of the order of the writes to `ref`.
        ref: A row for the forward pass, and one for the backward pass.
        calls: The same for the callbacks.
    """

    def __init__(self, sharding):
        self.order = jax.new_ref(jnp.zeros((), np.uint32, device=sharding))
        self.ref = jax.new_ref(jnp.zeros((2, 2), np.float32, device=sharding))
        self.calls = []

    def read(self):
        jax.effects_barrier()
        called = np.zeros((2, 2))
        for row, size in self.calls:
            called[row] += 1, size
        counts, sizes = np.concatenate([self.ref[...], called]).T
        return int(self.order[...]), counts, sizes


@contextlib.contextmanager
def logging(sharding):
    _logs.append(Log(sharding))
    try:
        yield _logs[-1]
    finally:
        _logs.pop()


def faults(log, plain):
    (order, counts, sizes), (plain_order, plain_counts, plain_sizes) = log.read(), plain.read()
    if (counts != plain_counts).any():
        return [f"the effects ran {counts} times, and not {plain_counts}"]
    if order != plain_order:
        return ["a ref was written in another order"]
    is_off = (sizes > FACTOR * plain_sizes + 1e-3) | (plain_sizes > FACTOR * sizes + 1e-3)
    return [f"the effects saw sizes of {sizes}, and not {plain_sizes}"] if is_off.any() else []


def _size(x):
    x = lax.stop_gradient(x).astype(np.float32)
    return jnp.where(jnp.isfinite(x), abs(x), 0).sum()


def _write(log, row, place, x):
    log.order[...] = 31 * log.order[...] + np.uint32(1 + 2 * row + place)
    log.ref[row] += jnp.stack([np.float32(1), _size(x)])


def _call(log, row, _, x):
    jax.debug.callback(lambda size: log.calls.append((row, float(size))), _size(x))


def _watching(effect, has_rule):
    def tap(place, h):
        see = functools.partial(effect, _logs[-1])
        see(0, place, h)
        if not has_rule:
            return h
        identity = jax.custom_vjp(lambda h: h)
        identity.defvjp(lambda h: (h, None), lambda _, g: (see(1, place, g), (g,))[1])
        return identity(h)

    return _around(tap)


def _through_a_ref(place, h):
    if place == 0:
        return jax.freeze(jax.new_ref(h))
    # From zeros, JAX itself fails under a checkpoint, and reads those zeros in a scan's gradient.
    ref = jax.new_ref(-h)
    ref[..., :5] = h[..., :5]
    ref[..., 5:] += 2 * h[..., 5:]
    return ref[...]


def _around(tap):
    """A container that applies `tap(place, h)` to the stream as it enters and as it leaves."""

    def contain(fn):
        def run(carry, *arrays):
            h, state = fn((tap(0, carry[0]), carry[1]), *arrays)
            return tap(1, h), state

        return run

    return contain


CONTAINERS = {
    "its own refs": _around(_through_a_ref),
    "callbacks": _watching(_call, False),
    "callbacks in a rule": _watching(_call, True),
    "an outer ref": _watching(_write, False),
    "an outer ref in a rule": _watching(_write, True),
}
LOGGED = CONTAINERS.keys() - {"its own refs"}

# With one of each set, JAX itself raises or loses a write.
_CLASHES = [
    ({"callbacks in a rule", "an outer ref in a rule"}, {"jvp"}),
    ({"an outer ref", "an outer ref in a rule"}, {"vmap", "shard_map", "a mesh"}),
    ({"an outer ref"}, {"cond"}, {"checkpoint", "checkpoint of dots", "checkpoint of names"}),
    (
        {"an outer ref in a rule"},
        {
            "cond",
            "scan",
            "scan over weights",
            "map",
            "checkpoint",
            "checkpoint of dots",
            "checkpoint of names",
        },
    ),
    *([({"its own refs"}, {"a gradient penalty"})] if jax.__version_info__ < (0, 12) else []),
]


def barred_beside(traits):
    """The traits that would complete a clash."""
    return set().union(
        *(
            last
            for clash in _CLASHES
            for last in clash
            if all(each & traits for each in clash if each is not last)
        )
    )
