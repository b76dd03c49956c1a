"""`saved=int8`."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import P
from jax.sharding import AxisType

import mpjax
from benchmarks.models import Transformer, Workload
from benchmarks.variants import build
from tests.autocast.checks import error, normal, strict
from tests.devices import make_mesh
from tests.marks import slow_but
from tests.zoo.layouts import KEY, MODELS, TARGET, Gated, Stack, X, loss_of, saved_bytes, step

LEAN = "bf16/f32,saved=int8"


@functools.cache
def variables_of(name):
    return jax.jit(MODELS[name].init)(KEY, X)


@pytest.mark.thorough
@pytest.mark.parametrize("name", slow_but(["attention", "relu"], MODELS))
def test_the_loss_is_the_same_and_the_gradients_nearly_as_good_in_less_memory(name):
    model, variables = MODELS[name], variables_of(name)
    (_, exact), (loss, plain), (same, lean) = (
        step(model, policy, variables) for policy in (None, "bf16/f32", LEAN)
    )
    assert same == loss
    assert error(lean, exact) < min(1.5 * error(plain, exact), 0.015)
    assert saved_bytes(model, LEAN, variables) < 0.6 * saved_bytes(model, "bf16/f32", variables)


@pytest.mark.parametrize(("window", "padding"), [((3, 3), "SAME"), ((2, 2), "VALID")])
def test_max_pooling_saves_its_choices_and_keeps_its_gradient(window, padding):
    def pooled(x, w):
        return nn.max_pool(x @ w, window, (2, 2), padding) @ w

    # Small whole numbers are exact in bf16, and tie often.
    x, w = np.rint(X[:, :81].reshape(8, 9, 9, 64)), np.eye(64, dtype=np.float32)[::-1]
    lean = mpjax.autocast(pooled, LEAN)
    result, pullback = jax.eval_shape(lambda x: jax.vjp(lambda x: lean(x, w), x), x)
    assert {a.dtype.name for a in jax.tree.leaves(pullback) if a.size >= result.size} == {"int8"}
    g = np.rint(normal(*result.shape))
    ours, exact = (strict(jax.grad(lambda x, f=f: (f(x, w) * g).sum()))(x) for f in (lean, pooled))
    np.testing.assert_array_equal(ours, exact)


def test_the_other_options_save_no_more():
    model = Stack(Gated, is_scanned=True)
    variables = jax.eval_shape(model.init, KEY, X)
    alone, joined = (
        saved_bytes(model, LEAN + others, variables) for others in ("", ",grads=bf16,stream=bf16")
    )
    assert joined <= alone


@pytest.mark.slow
@pytest.mark.cpu
def test_a_cpu_decodes_late_enough_to_need_less_memory():
    def temporary_bytes(policy):
        training = build(Workload(Transformer(64, 2, 4, 64), (32, 16)), policy)
        compiled = training.step.lower(*training.abstract_arguments()).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(LEAN) < temporary_bytes("bf16/f32")


@pytest.mark.thorough
def test_outlier_channels_and_zero_rows_keep_the_other_gradients():
    model, variables, x = MODELS["gated"], variables_of("gated"), X.copy()
    x[..., 3] *= 1000
    x[:, ::4] = 0
    exact, lean = (step(model, p, variables, x)[1]["Dense_0"]["kernel"] for p in (None, LEAN))
    assert error(lean[4:], exact[4:]) < 0.05


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["gelu", "relu"])
def test_an_overflow_in_f16_reaches_the_loss_scale(name):
    policy, params = "f16/f32,saved=int8", variables_of(name)["params"]
    tx, loss = mpjax.optimizer(optax.sgd(0.1), policy), loss_of(MODELS[name], policy, {})

    @strict
    def train(state, x):
        _, grads = mpjax.value_and_grad(loss, state)(params, x)
        return mpjax.stats(tx.update(grads, state, params)[1])

    x = X.copy()
    x[0, 0, 0] = np.inf
    calm, overflowed = train(tx.init(params), X), train(tx.init(params), x)
    assert not calm.skipped
    assert overflowed.skipped and overflowed.scale == calm.scale / 2


@pytest.mark.thorough
def test_nnx_and_a_plain_function_get_it_too():
    def gradient(policy):
        rngs = nnx.Rngs(0)
        layers = nnx.Linear(64, 64, rngs=rngs), nnx.gelu, nnx.Linear(64, 16, rngs=rngs)
        graph, params = nnx.split(mpjax.wrap(nnx.Sequential(*layers), policy))
        return jax.jit(lambda p: jax.vjp(lambda p: nnx.merge(graph, p)(X), p)[1])(params)

    def of_function(policy):
        fn = mpjax.autocast(lambda w: jax.nn.gelu(X @ w) @ w[:, :16], policy)
        return jax.jit(lambda w: jax.vjp(fn, w)[1])(X[0, :64] / 8)

    for pullback in (gradient, of_function):
        lean, exact = pullback(LEAN), pullback("f32/f32")
        assert any(x.dtype == jnp.int8 for x in jax.tree.leaves(lean))
        assert error(lean(TARGET), exact(TARGET)) < 0.015


@pytest.mark.thorough
@pytest.mark.parametrize(
    "axis_type", slow_but([AxisType.Explicit], [AxisType.Auto, AxisType.Explicit])
)
def test_a_sharded_batch_is_not_gathered(axis_type):
    model, variables = MODELS["gelu"], variables_of("gelu")
    expected = step(model, LEAN, variables)
    with jax.set_mesh(make_mesh((4,), ("data",), axis_types=(axis_type,))):
        args = jax.device_put(variables["params"], P()), jax.device_put(X, P("data"))
        compiled = strict(jax.value_and_grad(loss_of(model, LEAN, {}))).lower(*args).compile()
        assert error(compiled(*args), expected) < 2e-3
    assert "all-gather" not in compiled.as_text()


@pytest.mark.thorough
def test_under_vmap_each_example_gets_its_own_gradient():
    gradient = jax.grad(loss_of(MODELS["relu"], LEAN, {}))
    params, batches = variables_of("relu")["params"], np.stack([X, 100 * X[::-1]])
    mapped = strict(jax.vmap(gradient, (None, 0)))(params, batches)
    assert error(jax.tree.map(lambda g: g[0], mapped), strict(gradient)(params, X)) < 1e-5


def test_a_second_derivative_is_refused():
    loss, params = loss_of(MODELS["gelu"], LEAN, {}), variables_of("gelu")["params"]
    penalty = jax.grad(lambda p: (jax.grad(loss, 1)(p, jnp.asarray(X)) ** 2).sum())
    with pytest.raises(NotImplementedError, match="Remove saved=int8"):
        jax.eval_shape(penalty, params)


@pytest.mark.thorough
def test_a_small_model_is_left_as_it_is():
    model, x = nn.Sequential([nn.Dense(8), nn.gelu, nn.Dense(2)]), X[0, :4]
    variables = model.init(KEY, x)

    def gradient(policy):
        return jax.jit(jax.grad(lambda v: mpjax.wrap(model, policy).apply(v, x).sum()))(variables)

    assert error(gradient(LEAN), gradient("bf16/f32")) == 0
