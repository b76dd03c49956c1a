"""The ways to put a program's layers under its policy.

Each gives the model, the weights as they are stored, and the state that it starts from.
"""

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
from flax import nnx

import mpjax
from tests.random_programs.containers import contain

FROZEN = ("bf16/nf4", "bf16/int8", "f16/nf4", "int8/int8")


def is_cache(path):
    return "cached" in str(path)


def as_function(layers):
    """A model maps its input and state, its weights and its other inputs to a result and state."""

    def model(carry, weights, inputs):
        h, state = carry[0], {}
        for name, layer in layers.items():
            h, state[name] = layer((h, carry[1][name]), weights[name], inputs[name])
        return h, state

    return model


def _stored(program, weights):
    return jax.tree.map(lambda w: w.astype(mpjax.get_policy(program.policy).param_dtype), weights)


def _with_narrow_caches(program, state):
    dtype = mpjax.get_policy(program.policy).compute_dtype
    return jax.tree.map_with_path(lambda p, x: x.astype(dtype) if is_cache(p) else x, state)


def _in_dtypes(state, made):
    dtypes = {name: dict(made.get(name, {})) for name in state}
    return jax.tree.map(lambda value, like: value.astype(like.dtype), state, dtypes)


def _by_autocast(program, weights, state):
    model = mpjax.autocast(as_function(program.functions(contain)), program.policy)
    return model, _stored(program, weights), _with_narrow_caches(program, state)


def _by_linen(program, weights, state):
    layers = program.functions(contain)

    class Layer(nn.Module):
        @nn.compact
        def __call__(self, h, inputs):
            own = {
                k: self.param(k, lambda _, w=w: jnp.asarray(w))
                for k, w in weights[self.name].items()
            }
            held = {k: self.variable("cache", k, jnp.array, v) for k, v in state[self.name].items()}
            h, new = layers[self.name]((h, {k: v.value for k, v in held.items()}), own, inputs)
            for name, value in () if self.is_initializing() else new.items():
                held[name].value = value
            return h

    class Model(nn.Module):
        @nn.compact
        def __call__(self, h, inputs):
            for name in layers:
                h = Layer(name=name)(h, inputs[name])
            return h

    wrapped = mpjax.wrap(Model(), program.policy)

    def model(carry, weights, inputs):
        variables = {"params": weights, "cache": carry[1]}
        h, new = wrapped.apply(variables, carry[0], inputs, mutable="cache")
        return h, new["cache"]

    is_frozen = program.policy.startswith(FROZEN)
    if not (is_frozen or jax.tree.leaves(state)):
        return model, _stored(program, weights), state
    made = jax.eval_shape(wrapped.init, jax.random.key(0), program.x, program.arrays("inputs"))
    if is_frozen:
        layered = {name: own for name, own in weights.items() if own}
        stored = weights | mpjax.convert(layered, made["params"])[0]
    else:
        stored = _stored(program, weights)
    return model, stored, _in_dtypes(state, made.get("cache", {}))


def _by_nnx(program, weights, state):
    layers, weights = program.functions(contain), _stored(program, weights)

    class Layer(nnx.Module):
        def __init__(self, name):
            self.name = name
            for kind, arrays in ((nnx.Param, weights), (nnx.Cache, state)):
                for key, value in arrays[name].items():
                    setattr(self, key, kind(jnp.asarray(value)))

        def __call__(self, h, inputs):
            own, held = ({k: getattr(self, k)[...] for k in t[self.name]} for t in (weights, state))
            h, new = layers[self.name]((h, held), own, inputs)
            for key, value in new.items():
                getattr(self, key).set_value(value)
            return h

    class Model(nnx.Module):
        def __init__(self):
            for name in layers:
                setattr(self, name, Layer(name))

        def __call__(self, h, inputs):
            for name in layers:
                h = getattr(self, name)(h, inputs[name])
            return h

    def state_of(module):
        return {n: {k: getattr(getattr(module, n), k)[...] for k in state[n]} for n in state}

    wrapped = mpjax.wrap(Model(), program.policy)

    def model(carry, weights, inputs):
        module = nnx.clone(wrapped)
        for name in layers:
            for key, value in (weights[name] | carry[1][name]).items():
                getattr(getattr(module, name), key).set_value(value)
        return module(carry[0], inputs), state_of(module)

    return model, weights, state_of(wrapped)


def _by_equinox(program, weights, state):
    run, stored = as_function(program.functions(contain)), _stored(program, weights)

    class Model(eqx.Module):
        weights: dict

        def __call__(self, carry, inputs):
            return run(carry, self.weights, inputs)

    wrapped = mpjax.wrap(Model(jax.tree.map(jnp.asarray, stored)), program.policy)

    def model(carry, weights, inputs):
        return eqx.tree_at(lambda module: module.weights, wrapped, weights)(carry, inputs)

    return model, stored, _with_narrow_caches(program, state)


def _by_haiku(program, weights, state):
    layers = program.functions(contain)

    class Layer(hk.Module):
        def __call__(self, h, inputs):
            own, held = (
                {k: get(k, v.shape, v.dtype, jnp.zeros) for k, v in arrays[self.name].items()}
                for get, arrays in ((hk.get_parameter, weights), (hk.get_state, state))
            )
            h, new = layers[self.name]((h, held), own, inputs)
            for name, value in new.items():
                hk.set_state(name, value)
            return h

    def forward(h, inputs):
        for name in layers:
            h = Layer(name)(h, inputs[name])
        return h

    wrapped = mpjax.wrap(hk.transform_with_state(forward), program.policy)

    def model(carry, weights, inputs):
        h, new = wrapped.apply(weights, carry[1], None, carry[0], inputs)
        return h, {name: dict(new.get(name, {})) for name in state}

    return model, _stored(program, weights), _with_narrow_caches(program, state)


ENTRIES = {
    "autocast": _by_autocast,
    "linen": _by_linen,
    "nnx": _by_nnx,
    "equinox": _by_equinox,
    "haiku": _by_haiku,
}
