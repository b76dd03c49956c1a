"""One network in four libraries, behind one interface.

It is `first`, a BatchNorm, a tanh, `second`, a tanh and `head`, and it starts from the same
weights in each. `reference` is that network in plain JAX.
"""

import dataclasses
from collections.abc import Callable

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import mpjax
from tests.autocast.checks import normal

WIDTH, MOMENTUM, EPSILON = 64, 0.9, 1e-5
LAYERS = ("first", "second", "head")
WEIGHTS = {name: normal(WIDTH, WIDTH, seed=i, scale=WIDTH**-0.5) for i, name in enumerate(LAYERS)}
X = normal(32, WIDTH, seed=3)
Y = np.tanh(X @ normal(WIDTH, WIDTH, seed=4, scale=WIDTH**-0.5))
KEY = jax.random.key(0)


def reference(weights, x):
    h = x @ weights["first"]
    h = jnp.tanh((h - h.mean(0)) / jnp.sqrt(h.var(0) + EPSILON))
    return jnp.tanh(h @ weights["second"]) @ weights["head"]


@dataclasses.dataclass
class Run:
    """A model, taken apart as a training loop holds it.

    Attributes:
        forward: `(params, state, x) -> (y, state)`, in training mode.
        matrices: The three layers' matrices in `params`, as `WEIGHTS` has them.
        model: What `inspect` and `tune` take.
        loss_fn: Their loss, which takes `(model, *variables, x)`.
    """

    params: object
    state: object
    forward: Callable
    matrices: Callable
    model: object
    variables: tuple
    loss_fn: Callable


def _wrapped(model, policy, rules):
    return model if policy is None else mpjax.wrap(model, policy, rules)


def _initial(name):
    return lambda *_: jnp.asarray(WEIGHTS[name])


def _error(y):
    return ((y - Y) ** 2).mean()


class LinenNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        first, second, head = (
            nn.Dense(WIDTH, use_bias=False, kernel_init=_initial(n), name=n) for n in LAYERS
        )
        h = nn.BatchNorm(False, momentum=MOMENTUM, epsilon=EPSILON, name="norm")(first(x))
        return head(jnp.tanh(second(jnp.tanh(h))))


def linen(policy, rules=None):
    model = _wrapped(LinenNet(), policy, rules)
    variables = jax.jit(model.init)(KEY, X)

    def forward(params, state, x):
        return model.apply({"params": params, **state}, x, mutable="batch_stats")

    return Run(
        variables["params"],
        {"batch_stats": variables["batch_stats"]},
        forward,
        lambda params: {name: params[name]["kernel"] for name in LAYERS},
        model,
        (variables,),
        lambda model, variables, x: _error(model.apply(variables, x, mutable="batch_stats")[0]),
    )


class NnxNet(nnx.Module):
    def __init__(self, rngs):
        for name in LAYERS:
            layer = nnx.Linear(WIDTH, WIDTH, use_bias=False, kernel_init=_initial(name), rngs=rngs)
            setattr(self, name, layer)
        self.norm = nnx.BatchNorm(WIDTH, momentum=MOMENTUM, epsilon=EPSILON, rngs=rngs)

    def __call__(self, x):
        return self.head(jnp.tanh(self.second(jnp.tanh(self.norm(self.first(x))))))


def nnx_(policy, rules=None):
    model = _wrapped(NnxNet(nnx.Rngs(0)), policy, rules)
    graph, *parts = nnx.split(model, nnx.Param, ...)

    def forward(params, state, x):
        copy = nnx.merge(graph, params, state)
        return copy(x), nnx.to_pure_dict(nnx.state(copy, nnx.BatchStat))

    return Run(
        *map(nnx.to_pure_dict, parts),
        forward,
        lambda params: {name: params[name]["kernel"] for name in LAYERS},
        model,
        (),
        lambda model, x: _error(model(x)),
    )


class EquinoxNet(eqx.Module):
    first: eqx.nn.Linear
    norm: eqx.nn.BatchNorm
    second: eqx.nn.Linear
    head: eqx.nn.Linear
    activation: Callable

    def __init__(self):
        blank = eqx.nn.Linear(WIDTH, WIDTH, use_bias=False, key=KEY)
        self.first, self.second, self.head = (
            eqx.tree_at(lambda layer: layer.weight, blank, jnp.asarray(WEIGHTS[name].T))
            for name in LAYERS
        )
        self.norm = eqx.nn.BatchNorm(WIDTH, "batch", EPSILON, momentum=MOMENTUM, mode="batch")
        self.activation = jnp.tanh

    def __call__(self, x, state):
        h, state = self.norm(self.first(x), state)
        return self.head(self.activation(self.second(self.activation(h)))), state


def on_batch(model, x, state):
    return jax.vmap(model, (0, None), (0, None), axis_name="batch")(x, state)


def equinox(policy, rules=None):
    model, state = eqx.nn.make_with_state(EquinoxNet)()
    model = _wrapped(model, policy, rules)
    params, static = eqx.partition(model, eqx.is_array)
    return Run(
        params,
        state,
        lambda params, state, x: on_batch(eqx.combine(params, static), x, _copy(state)),
        lambda params: {n: jax.tree.map(jnp.transpose, getattr(params, n).weight) for n in LAYERS},
        model,
        (state,),
        lambda model, state, x: _error(on_batch(model, x, state)[0]),
    )


def _copy(state):
    return jax.tree.map(lambda leaf: leaf, state)


def haiku_net(x):
    first, second, head = (hk.Linear(WIDTH, False, _initial(n), name=n) for n in LAYERS)
    h = hk.BatchNorm(True, True, MOMENTUM, EPSILON, name="norm")(first(x), is_training=True)
    return head(jnp.tanh(second(jnp.tanh(h))))


def haiku(policy, rules=None):
    model = _wrapped(hk.without_apply_rng(hk.transform_with_state(haiku_net)), policy, rules)
    variables = jax.jit(model.init)(KEY, X)
    return Run(
        *variables,
        model.apply,
        lambda params: {name: params[name]["w"] for name in LAYERS},
        model,
        variables,
        lambda model, params, state, x: _error(model.apply(params, state, x)[0]),
    )


FAMILIES = {"linen": linen, "nnx": nnx_, "equinox": equinox, "haiku": haiku}
