"""Running statistics are neither narrowed nor poisoned."""

import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import mpjax
from tests.modules.helpers import KEY, X, assert_close, dtypes, init
from tests.zoo import linen_models, nnx_models


def linen_trainer(module, policy):
    model = mpjax.wrap(module, policy)
    variables = init(model, X)

    def step(statistics, x):
        both = {**variables, "batch_stats": statistics}
        y, state = model.apply(both, x, rngs={"dropout": KEY}, mutable="batch_stats")
        return state["batch_stats"], y

    return step, variables["batch_stats"]


def nnx_trainer(module, policy):
    graph, statistics, rest = nnx.split(mpjax.wrap(module, policy), nnx.BatchStat, ...)

    def step(statistics, x):
        model = nnx.merge(graph, statistics, rest, copy=True)
        y = model(x)
        return nnx.state(model, nnx.BatchStat), y

    return step, statistics


NORMS = {
    "linen": lambda policy: linen_trainer(nn.BatchNorm(use_running_average=False), policy),
    "nnx": lambda policy: nnx_trainer(nnx.BatchNorm(16, rngs=nnx.Rngs(0)), policy),
}
NETWORKS = {
    "linen": lambda policy: linen_trainer(linen_models.Noisy(), policy),
    "nnx": lambda policy: nnx_trainer(nnx_models.concrete(nnx_models.Noisy), policy),
}


@pytest.mark.parametrize("family", NORMS)
def test_a_running_mean_reaches_10_under_bf16_storage(family):
    step, statistics = NORMS[family]("bf16/bf16")
    statistics, _ = jax.lax.scan(step, statistics, np.full((1500, 4, 16), 10, np.float32))
    mean, _ = jax.tree.leaves(statistics)
    assert dtypes(statistics) == {"float32"}
    np.testing.assert_allclose(mean, 10, atol=1e-3)


@pytest.mark.parametrize("family", NETWORKS)
def test_an_overflowing_batch_leaves_the_statistics_unchanged(family):
    step, initial = NETWORKS[family]("f16/f32")
    step = jax.jit(step)
    trained, _ = step(initial, X)
    after, y = step(trained, X * np.inf)
    assert not np.isfinite(y).all(), "the overflow must still reach the loss, to skip the step"
    assert not np.array_equal(jax.tree.leaves(trained), jax.tree.leaves(initial))
    assert_close(after, trained, 0)


def test_only_statistics_are_guarded():
    class Remembers(nn.Module):
        @nn.compact
        def __call__(self, x):
            for collection in ("batch_stats", "vq_ema", "cache"):
                self.variable(collection, "last", jnp.zeros, 2).value = x

    model = mpjax.wrap(Remembers(), "bf16/bf16")
    variables = init(model, np.ones(2, np.float32))
    _, state = jax.jit(lambda x: model.apply(variables, x, mutable=True))(np.array([2, -np.inf]))
    assert {name: list(v["last"]) for name, v in state.items()} == {
        "batch_stats": [2, 1],
        "vq_ema": [2, 1],
        "cache": [2, -np.inf],
    }


def test_a_table_that_is_a_parameter_stays_wide_unless_a_rule_names_it():
    names, ones = ("inv_freq", "gain"), jnp.ones(4)

    class Linen(nn.Module):
        @nn.compact
        def __call__(self):
            return [self.param(name, lambda _: ones) for name in names]

    in_haiku = hk.transform(lambda: [hk.get_parameter(n, (4,), init=jnp.ones) for n in names])
    in_nnx = nnx.Dict({name: nnx.Param(ones) for name in names})
    for rules, dtype in ((None, "float32"), ({"inv_freq": "bf16/bf16"}, "bfloat16")):
        stored = [mpjax.wrap(m, "bf16/bf16", rules) for m in (Linen(), in_haiku, in_nnx)]
        for tree in (*(m.init(jax.random.key(0)) for m in stored[:2]), nnx.state(stored[2])):
            assert [x.dtype.name for x in jax.tree.leaves(tree)] == ["bfloat16", dtype]
