"""What each release's fixture holds. The fixtures name these classes, so they must not move.

To add a release's, unpack its `mpjax/` into a folder, and run with the oldest JAX from there:

    PYTHONPATH=.:<this repository> python -m tests.pickles.objects <commit>
"""

import gzip
import pickle
import sys
from pathlib import Path

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import mpjax

FOLDER = Path(__file__).parent
X = np.cos(np.arange(4 * 64, dtype=np.float32)).reshape(4, 64)
POLICY = "bf16/bf16,fuse=off,state=int8"
RULES = {"sec*": "bf16/nf4", "**/last": "f32/f32"}


def matrix(seed, shape):
    """Of few distinct values, so that a fixture packs small."""
    return jnp.asarray(np.random.default_rng(seed).integers(-1, 2, shape) * 0.1234, jnp.float32)


class LinenLayer(nn.Module):
    seed: int
    width: int

    @nn.compact
    def __call__(self, x):
        return jnp.tanh(x @ self.param("kernel", lambda _: matrix(self.seed, (64, self.width))))


class LinenModel(nn.Module):
    first: nn.Module

    @nn.compact
    def __call__(self, x):
        return LinenLayer(2, 8, name="last")(LinenLayer(1, 64, name="second")(self.first(x)))


class NnxLayer(nnx.Module):
    def __init__(self, seed, width):
        self.kernel = nnx.Param(matrix(seed, (64, width)))

    def __call__(self, x):
        return jnp.tanh(x @ self.kernel[...])


class NnxModel(nnx.Module):
    def __init__(self):
        self.first, self.second, self.last = NnxLayer(0, 64), NnxLayer(1, 64), NnxLayer(2, 8)

    def __call__(self, x):
        return self.last(self.second(self.first(x)))


class EquinoxLayer(eqx.Module):
    kernel: jax.Array

    def __call__(self, x):
        return jnp.tanh(x @ self.kernel)


class EquinoxModel(eqx.Module):
    first: EquinoxLayer
    second: EquinoxLayer
    last: EquinoxLayer

    def __call__(self, x):
        return self.last(self.second(self.first(x)))


def wrapped(library):
    """A model whose layers are frozen in int8, frozen in nf4 and wide, and what it is called on."""
    policy = "bf16/int8,fuse=off"
    if library == "linen":
        model = mpjax.wrap(LinenModel(LinenLayer(0, 64)), policy, RULES | {LinenLayer: policy})
        return model, (model.init(jax.random.key(0), X), X)
    if library == "nnx":
        return mpjax.wrap(NnxModel(), policy, RULES | {NnxLayer: policy}), (X,)
    layers = (EquinoxLayer(matrix(seed, (64, width))) for seed, width in enumerate((64, 64, 8)))
    return mpjax.wrap(EquinoxModel(*layers), policy, RULES | {EquinoxLayer: policy}), (X,)


def unfrozen(library):
    """The same for 3efea8b, which had no frozen matrices, no options and no Equinox."""
    rules = {"**/last": "f32/f32"}
    if library == "nnx":
        return mpjax.wrap(NnxModel(), "bf16/bf16", rules), (X,)
    model = mpjax.wrap(LinenModel(LinenLayer(0, 64)), "bf16/bf16", rules)
    return model, (model.init(jax.random.key(0), X), X)


def call(model, args):
    return (model.apply if isinstance(model, nn.Module) else model)(*args)


def settings():
    return {
        "policies": [mpjax.get_policy(text) for text in (POLICY, "off", "fp8/f32/bf16")],
        "precisions": [mpjax.Precision.BF16, mpjax.Precision.NF4],
        "formats": [mpjax.Format.E4M3, mpjax.get_format("e4m3ieee")],
        "fields": mpjax.fields.ATOMISTIC.register("day", whole=True),
        "loss_scale": mpjax.LossScale(initial=4, minimum=1),
    }


def optimizer():
    return mpjax.optimizer(optax.adam(1e-2), POLICY, loss_scale=True)


@jax.jit
def step(params, opt_state):
    updates, opt_state = optimizer().update({"w": matrix(4, (32, 64))}, opt_state, params)
    return optax.apply_updates(params, updates), opt_state


def models_of(release):
    """What makes each of the models in a release's fixture."""
    if release == "3efea8b":
        return dict.fromkeys(("linen", "nnx"), unfrozen)
    return dict.fromkeys(("linen", "nnx", "equinox"), wrapped)


def record(release):
    """Each entry is pickled by itself, so that one that fails to load hides no other."""
    entries = {}
    for library, make in models_of(release).items():
        model, args = make(library)
        entries[library] = model, args, np.asarray(call(model, args))
    if release != "3efea8b":
        params = {"w": matrix(3, (32, 64)).astype(jnp.bfloat16)}
        before = step(params, optimizer().init(params))
        entries["optimizer"] = before, np.asarray(mpjax.master_weights(*step(*before))["w"])
        entries["settings"] = settings()
    return {name: pickle.dumps(entry) for name, entry in entries.items()}


if __name__ == "__main__":
    from tests.pickles import objects  # Or the pickles would name `__main__`.

    data = gzip.compress(pickle.dumps(objects.record(sys.argv[1])), mtime=0)
    (FOLDER / f"{sys.argv[1]}.pkl.gz").write_bytes(data)
