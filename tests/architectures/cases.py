"""Each architecture as one loss of its parameters: in f32, under mpjax, or tuned by hand."""

import contextlib
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import mpjax
from tests.zoo import linen_architectures, nnx_architectures

_random = np.random.default_rng(0)
IMAGES = _random.random((8, 8, 8, 3), np.float32)
TOKENS = _random.integers(linen_architectures.VOCABULARY, size=(8, 12), dtype=np.int32)
POSITIONS = _random.standard_normal((8, 8, 3), np.float32)
SIGNALS = _random.standard_normal((8, 8, nnx_architectures.CHANNELS), np.float32)

INPUTS = {
    linen_architectures.ResNet: IMAGES,
    linen_architectures.VisionTransformer: IMAGES,
    linen_architectures.RotaryDecoder: TOKENS,
    linen_architectures.Translator: TOKENS,
    linen_architectures.LSTMTagger: TOKENS,
    linen_architectures.UNet: IMAGES,
    linen_architectures.VAE: IMAGES,
    linen_architectures.FourierOperator: SIGNALS[..., 1:],
    nnx_architectures.MixtureOfExperts: TOKENS,
    nnx_architectures.GraphNetwork: POSITIONS,
    nnx_architectures.GRUForecaster: SIGNALS,
    nnx_architectures.MobileNet: IMAGES,
    nnx_architectures.StackedGPT: TOKENS,
    nnx_architectures.StateSpaceModel: SIGNALS,
}


def run(traced, *args):
    """Skips only the tuning of machine code, which is most of a tiny model's cost."""
    return traced.lower().compile({"xla_backend_optimization_level": 0})(*args)


def _key():
    return jax.random.key(0, impl="unsafe_rbg")  # It compiles much faster than the default.


@functools.cache
def arguments(architecture):
    """The parameters, all other state and the inputs: what `loss_of` takes."""
    inputs = INPUTS[architecture]

    def initialise():
        if issubclass(architecture, nnx.Module):
            return nnx.state(architecture(nnx.Rngs(_key())), nnx.Param, ...)
        others = architecture().init(_key(), inputs)
        return others.pop("params"), others

    return *run(jax.jit(initialise).trace()), inputs


def loss_of(architecture, *, policy=None, dtype=None):
    """The loss under an mpjax `policy`, or with `dtype` given to every layer, or else in f32."""
    forward = _nnx_forward if issubclass(architecture, nnx.Module) else _linen_forward

    def loss(params, others, inputs):
        targets = np.random.default_rng(1)
        outputs = jax.tree.leaves(forward(architecture, policy, dtype, params, others, inputs))
        errors = [y - targets.standard_normal(y.shape, np.float32) for y in outputs]
        return sum(jnp.mean(error.astype(jnp.float32) ** 2) for error in errors)

    return loss


def _linen_forward(architecture, policy, dtype, params, others, inputs):
    def set_dtype(method, args, kwargs, context):
        if hasattr(context.module, "dtype"):
            object.__setattr__(context.module, "dtype", dtype)
        return method(*args, **kwargs)

    model = mpjax.wrap(architecture(), policy) if policy else architecture()
    with nn.intercept_methods(set_dtype) if dtype else contextlib.nullcontext():
        return model.apply({"params": params, **others}, inputs, rngs=_key(), mutable=[*others])[0]


def _nnx_forward(architecture, policy, dtype, params, others, inputs):
    graph = nnx.graphdef(nnx.eval_shape(lambda: architecture(nnx.Rngs(_key()))))
    model = nnx.merge(graph, params, others, copy=True)
    if dtype:
        model.set_attributes(dtype=dtype)
    return (mpjax.wrap(model, policy) if policy else model)(inputs)
