"""What a layer may be inside. Each maps a `fn(carry, weights, inputs)` that gives a new carry."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from tests.random_programs import effects
from tests.random_programs.drawing import BATCH

ROUNDS = 2


def _scan(fn):
    return lambda c, w, x: lax.scan(lambda c, _: (fn(c, w, x), None), c, length=ROUNDS)[0]


def _scan_over_weights(fn):
    return lambda c, w, x: lax.scan(lambda c, w: (fn(c, w, x), None), c, w, length=ROUNDS)[0]


def _while(fn):
    def run(carry, weights, inputs):
        def step(pair):
            return pair[0] + 1, fn(pair[1], weights, inputs)

        return lax.while_loop(lambda pair: pair[0] < ROUNDS, step, (0, carry))[1]

    return run


def _cond(fn):
    def run(carry, weights, inputs):
        is_so = ~jnp.isinf(jax.tree.leaves(weights)[0].ravel()[0])
        return lax.cond(is_so, fn, lambda carry, *_: carry, carry, weights, inputs)

    return run


def _map(fn):
    """A loop over batches of one example."""

    def run(carry, weights, inputs):
        batches = jax.tree.map(lambda x: x[:, None], (carry, inputs))
        results = lax.map(lambda each: fn(each[0], weights, each[1]), batches)
        return jax.tree.map(lambda x: x[:, 0], results)

    return run


def _mesh():
    return Mesh(np.array(jax.devices()[:BATCH]), ("batch",))


def _shard_map(fn):
    specs = P("batch"), P(), P("batch")
    return jax.shard_map(fn, mesh=_mesh(), in_specs=specs, out_specs=P("batch"))


def _sharded(fn):
    """The compiler partitions it."""

    def split(carry):
        return lax.with_sharding_constraint(carry, NamedSharding(_mesh(), P("batch")))

    return lambda carry, *arrays: fn(split(carry), *arrays)


def _checkpoint_of_names(fn):
    """It saves the layer's input and its result by name."""

    def run(carry, weights, inputs):
        h, state = fn((checkpoint_name(carry[0], "saved"), carry[1]), weights, inputs)
        return checkpoint_name(h, "saved"), state

    return jax.checkpoint(run, policy=jax.checkpoint_policies.save_only_these_names("saved"))


CONTAINERS = {
    "checkpoint of names": _checkpoint_of_names,
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "checkpoint of dots": lambda fn: jax.checkpoint(
        fn, policy=jax.checkpoint_policies.dots_saveable
    ),
    "scan": _scan,
    "scan over weights": _scan_over_weights,
    "while": _while,
    "cond": _cond,
    "vmap": lambda fn: jax.vmap(fn, (0, None, 0)),
    "map": _map,
    "shard_map": _shard_map,
    "a mesh": _sharded,
    **effects.CONTAINERS,
}
MAPS = {"vmap", "map", "shard_map"}
MESHES = {"shard_map", "a mesh"}
LOOPS = {"scan", "scan over weights", "while"}


def contain(name, fn):
    return CONTAINERS[name](fn)


def whole_on_each_device(names):
    """The sharding of an array that a program with these containers may close over."""
    return NamedSharding(_mesh(), P()) if MESHES & names else None


def written_out(name, fn):
    """What the container computes, in plain Python."""

    def run(carry, weights, inputs):
        for i in range(ROUNDS if name in LOOPS else 1):
            own = {k: w[i] for k, w in weights.items()} if name == "scan over weights" else weights
            carry = fn(carry, own, inputs)
        return carry

    return run
