"""Running a program under mpjax."""

import functools

import jax
import jax.numpy as jnp
import optax

import mpjax
from tests.random_programs.containers import contain
from tests.random_programs.entries import ENTRIES, as_function

LOSS_SCALE = 256.0


@functools.cache
def _compiler_options():
    """Most of a compile is spent on machine code. XLA's passes, which move roundings, all run."""
    options = {
        "xla_allow_excess_precision": False,
        # At level 0, two copies of a step may round apart, and a max's gradient is then 0 / 0.
        "xla_backend_optimization_level": 1,
        "xla_cpu_parallel_codegen_split_count": 1,
    }
    faster = {**options, "xla_cpu_use_fusion_emitters": False}  # Where JAX has it.
    try:
        jax.jit(jnp.negative, compiler_options=faster)(1.0)
    except jax.errors.JaxRuntimeError:
        return options
    return faster


def compiled(fn):
    return jax.jit(fn, compiler_options=_compiler_options())


@functools.cache
def _optimizer_state(policy):
    scale = LOSS_SCALE if mpjax.get_policy(policy).needs_loss_scaling else None
    return mpjax.optimizer(optax.sgd(1.0), policy, loss_scale=scale).init(jnp.zeros(1))


def loss_function(program, model, around=None, mark=lambda x: x, saved=lambda x: x):
    """The reference may `mark` the terms, and what is `saved` for an inner gradient."""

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
        elif around == "autocast":
            result, state = mpjax.autocast(terms, program.policy)(*args)
            result = result.astype(jnp.promote_types(result.dtype, jnp.float32))
        else:
            result, state = (contain(around, terms) if around else terms)(*args)
        result = mark(result)
        return program.ending.total(result, inputs[max(inputs)]), {"result": result, "state": state}

    def with_penalty(weights, x, state, inputs):
        value, pullback, aux = jax.vjp(lambda x: loss(weights, x, state, inputs), x, has_aux=True)
        (slope,) = saved(pullback)(jnp.ones_like(value))
        return value + 4 * (slope * slope).sum(), aux

    return with_penalty if program.derivative == "a gradient penalty" else loss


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


def under_mpjax(program):
    """The compiled step, the weights as they are stored, and the state that it starts from."""
    arrays = map(program.arrays, ("weights", "state"))
    model, weights, state = ENTRIES[program.entry](program, *arrays)
    value_and_grad = jax.value_and_grad
    if program.derivative in ("mpjax.value_and_grad", "a gradient penalty"):
        opt_state = _optimizer_state(program.policy)
        value_and_grad = functools.partial(mpjax.value_and_grad, opt_state=opt_state)
    return _step(program, model, value_and_grad), weights, state


def without_mpjax(program):
    """Traced first, as mpjax traces it. Otherwise JAX sums some cotangents in another order."""
    model = as_function(program.functions(contain))

    def traced_first(*args):
        jaxpr, shapes = jax.make_jaxpr(model, return_shape=True)(*args)
        results = jax.extend.core.jaxpr_as_fun(jaxpr)(*jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return _step(program, traced_first, jax.value_and_grad)
