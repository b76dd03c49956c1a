"""Running a program under mpjax."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax import nnx

import mpjax
from tests.random_programs.containers import CONTAINERS

LOSS_SCALE = 256.0


@functools.cache
def _compiler_options():
    """Most of a compile is spent on machine code. XLA's passes, which move roundings, all run."""
    options = {
        "xla_allow_excess_precision": False,
        "xla_backend_optimization_level": 0,
        "xla_cpu_parallel_codegen_split_count": 1,
    }
    faster = {**options, "xla_cpu_use_fusion_emitters": False}  # Five times, where JAX has it.
    try:
        jax.jit(jnp.negative, compiler_options=faster)(1.0)
    except jax.errors.JaxRuntimeError:
        return options
    return faster


def compiled(fn):
    return jax.jit(fn, compiler_options=_compiler_options())


def is_cache(path):
    return "cached" in str(path)


def contain(name, fn):
    return CONTAINERS[name](fn)


def as_function(layers):
    """A model maps its input and state, its weights and its other inputs to a result and state."""

    def model(carry, weights, inputs):
        h, state = carry[0], {}
        for name, layer in layers.items():
            h, state[name] = layer((h, carry[1][name]), weights[name], inputs[name])
        return h, state

    return model


def _by_autocast(program, weights, state):
    dtype = mpjax.get_policy(program.policy).compute_dtype
    state = jax.tree.map_with_path(lambda p, x: x.astype(dtype) if is_cache(p) else x, state)
    return mpjax.autocast(as_function(program.functions(contain)), program.policy), state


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

    if not jax.tree.leaves(state):
        return model, state
    made = jax.eval_shape(wrapped.init, jax.random.key(0), program.x, program.arrays("inputs"))
    dtypes = {name: made["cache"].get(name, {}) for name in state}
    return model, jax.tree.map(lambda value, like: value.astype(like.dtype), state, dtypes)


def _by_nnx(program, weights, state):
    layers = program.functions(contain)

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

    return model, state_of(wrapped)


_ENTRIES = {"autocast": _by_autocast, "linen": _by_linen, "nnx": _by_nnx}


@functools.cache
def _optimizer_state(policy):
    scale = LOSS_SCALE if mpjax.get_policy(policy).needs_loss_scaling else None
    return mpjax.optimizer(optax.sgd(1.0), policy, loss_scale=scale).init(jnp.zeros(1))


def loss_function(program, model, around=None):
    def terms(carry, weights, inputs):
        result, state = model(carry, weights, inputs)
        wide = result.astype(jnp.promote_types(result.dtype, jnp.float32))
        return program.ending.terms(wide, inputs[max(inputs)]), state

    def zeros(*args):
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(terms, *args))

    def loss(weights, x, state, inputs):
        args = (x, state), weights, inputs
        if around == "cond":
            result, state = jax.lax.cond(x.sum() < jnp.inf, terms, zeros, *args)
        else:
            result, state = (contain(around, terms) if around else terms)(*args)
        return program.ending.total(result, inputs[max(inputs)]), {"result": result, "state": state}

    return loss


def tangents(weights, x):
    return jax.tree.map(lambda w: w[::-1], (weights, x))


def _step(program, model, value_and_grad):
    loss = loss_function(program, model, program.around)

    def step(weights, x, state, inputs):
        fn = functools.partial(loss, state=state, inputs=inputs)
        if program.derivative == "none":
            (value, aux), derivatives = fn(weights, x), ()
        elif program.derivative == "jvp":
            (value, aux), (_, moved) = jax.jvp(fn, (weights, x), tangents(weights, x))
            derivatives = moved["result"]
        else:
            (value, aux), derivatives = value_and_grad(fn, argnums=(0, 1), has_aux=True)(weights, x)
        return {"loss": value, **aux, "derivatives": derivatives}

    return compiled(step)


def under_mpjax(program, weights):
    """The compiled step, and the state that it starts from."""
    model, state = _ENTRIES[program.entry](program, weights, program.arrays("state"))
    value_and_grad = jax.value_and_grad
    if program.derivative == "mpjax.value_and_grad":
        opt_state = _optimizer_state(program.policy)
        value_and_grad = functools.partial(mpjax.value_and_grad, opt_state=opt_state)
    return _step(program, model, value_and_grad), state


def without_mpjax(program):
    """Traced first, as mpjax traces it. Otherwise JAX sums some cotangents in another order."""
    model = as_function(program.functions(contain))

    def traced_first(*args):
        jaxpr, shapes = jax.make_jaxpr(model, return_shape=True)(*args)
        results = jax.extend.core.jaxpr_as_fun(jaxpr)(*jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return _step(program, traced_first, jax.value_and_grad)
