"""One of two processes that tune together: `python -m tests.tools.tuner PORT RANK`."""

import json
import sys

import flax.linen as nn
import jax
import numpy as np

import mpjax
from tests.processes import join

MODEL = nn.Sequential([nn.Dense(32), nn.LayerNorm(), nn.Dense(16, dtype="float16")])


def loss_fn(model, variables, x):
    """So large that the first loss scale overflows the last layer's own f16."""
    return 1e4 * model.apply(variables, x).astype("float32").var()


def findings(place):
    """Those of `tune` and `inspect`, on arrays that `place` puts on devices."""
    x = np.random.default_rng(0).standard_normal((16, 32), np.float32)
    variables = jax.device_get(jax.jit(MODEL.init)(jax.random.key(0), x))
    first = variables["params"]["layers_0"]
    first["kernel"] = 1e6 * first["kernel"]  # Too large to store in f16.
    args = jax.tree.map(place, (variables, x))
    tuned = mpjax.tune(loss_fn, MODEL, *args, policy="f16/f16", progress=False)
    report = mpjax.inspect(loss_fn, mpjax.wrap(MODEL, "f16/f32"), *args)
    counts = [
        sum(row.gradients.histogram.values()) for row in report.modules.values() if row.gradients
    ]
    return [tuned.rules, report.loss_scale, counts, tuned.error]


def main(port, rank):
    join(port, rank)
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
    found = findings(lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__))
    print(json.dumps(found))
    jax.distributed.shutdown()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
