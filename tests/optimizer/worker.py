"""One of two processes that train together: `python -m tests.optimizer.worker PORT RANK`."""

import sys
import zlib

import jax
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding

import mpjax
from tests.processes import join


def main(port, rank):
    join(port, rank)
    mesh = jax.make_mesh((2,), ("x",), axis_types=(AxisType.Auto,))

    def spread(value, *spec):
        sharding = NamedSharding(mesh, jax.P(*spec))
        return jax.make_array_from_callback(value.shape, sharding, lambda index: value[index])

    ones = np.ones((64, 64), np.float16)
    params = {"replicated": spread(ones), "sharded": spread(ones, "x")}
    tx = mpjax.optimizer(optax.adam(1e-4), "f16/f16", state="int8", rounding="stochastic")
    state = tx.init(params)

    @jax.jit
    def step(params, state, x):
        def loss(params):
            return params["replicated"].mean() + (params["sharded"] * x).mean()

        updates, state = tx.update(mpjax.grad(loss, state)(params), state, params)
        return optax.apply_updates(params, updates), state

    for index in range(10):
        x = np.ones((64, 64), np.float32)
        if index == 4 and rank == 1:
            x[-1, -1] = np.inf
        params, state = jax.block_until_ready(step(params, state, spread(x, "x")))

    stats = mpjax.stats(state)
    replica = np.asarray(params["replicated"].addressable_data(0))
    sharded_mean = jax.jit(lambda w: w.astype("float32").mean())(params["sharded"])
    means = replica.astype(np.float64).mean(), float(sharded_mean)
    print(float(stats.scale), int(stats.skipped_total), *means, zlib.crc32(replica.tobytes()))
    jax.distributed.shutdown()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
